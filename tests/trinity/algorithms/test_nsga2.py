"""NSGA-II, its front, and playing the points of that."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import forge
from forge import embyr
from forge.cli import main
from tests.helpers import assert_same_run, resume

NAMES = ["first", "second"]


def zdt1(rows, shift=0.0):
    """Its front has a hypervolume of 2/3, from (-1, -1)."""
    g = 1 + 9 * rows[:, 1:].mean(1)
    return {"first": shift - rows[:, 0], "second": -g * (1 - np.sqrt(rows[:, 0] / g))}


def search(folder, function=zdt1, updates=5, own=(), **options):
    options = {"size": 6, "bounds": (0, 1), "members": 40, "progress": False} | options
    settings = {"nsga2": {"objectives": NAMES, **dict(own)}}
    options |= {"algo": "nsga2", "settings": settings, "updates": updates}
    return forge.optimise(function, run=folder, **options)


def assert_front_is_of(run, function):
    front, results = run.front, function(forge.load_front(run))
    for name in front.columns[1:-2]:
        np.testing.assert_allclose(front[name], results[name], rtol=1e-12)
    assert len(front) == run.updates.front_size.iloc[-1] > 0


def test_it_finds_the_front_of_zdt1(tmp_path):
    run = search(tmp_path, updates=80, own={"reference": -1})
    assert_front_is_of(run, zdt1)
    front = run.front
    assert list(front) == ["point", *NAMES, "times", "update"] and len(front) == 40
    assert (np.diff(front["first"]) > 0).all() and (np.diff(front.second) < 0).all()
    area = np.diff(front["first"], prepend=-1) @ (front.second + 1).clip(0)
    assert 0.64 < run.updates.hypervolume.iloc[-1] == pytest.approx(area) and area < 2 / 3


def test_without_bounds_it_finds_the_line_between_two_peaks(tmp_path):
    def peaks(x):
        return {"fitness": -np.sum((x - 3) ** 2), "second": -np.sum((x - 5) ** 2)}

    own = {"objectives": ["fitness", "second"]}
    rows = forge.load_front(search(tmp_path, peaks, 100, own, bounds=None, size=3, members=20))
    assert np.median(np.ptp(rows, axis=1)) < 0.4
    np.testing.assert_allclose(rows.mean(1)[[0, -1]], [5, 3], atol=0.1)


def test_the_default_reference_keeps_below_the_front_and_a_given_one_stays(tmp_path):
    def notes(name, own):
        run = search(tmp_path / name, updates=30, own=own, start=np.full(6, 0.5))
        return run.updates.hypervolume, embyr.plot_hypervolume(run).notes

    volumes, (_,) = notes("default", {})
    assert volumes.iloc[-1] > 10 * volumes[0] > 0
    _, (origin, uncounted) = notes("given", {"reference": [-0.6, -9]})
    assert "first = -0.6, second = -9" in origin and "not counted" in uncounted


def test_rows_without_a_result_never_join_the_front_and_are_never_the_best(tmp_path, caplog):
    def partial(rows):
        return zdt1(rows) | {"second": np.where(rows[:, 0] < 0.5, np.nan, -rows.sum(1))}

    run = search(tmp_path, partial, 30, start=np.full(6, 0.4))
    assert run.updates.front_size[0] == run.updates.hypervolume[0] == 0
    assert_front_is_of(run, partial)
    assert run.front["first"].max() <= -0.5
    assert run.best_fitness == -run.best_row[0] == run.front["first"].max()
    assert caplog.text.count("no front yet") == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: zdt1(rows) | {"second": np.inf + rows[:, 0]}, r"\+inf as its second"),
        (lambda rows: rows[:, :2], "as a mapping"),
    ],
)
def test_objectives_that_cannot_be_ranked_are_refused(tmp_path, function, message):
    with pytest.raises(forge.InputError, match=message):
        search(tmp_path, function)


def test_the_front_moves_into_bounds_that_a_resume_narrows(tmp_path):
    run = resume(search(tmp_path), env=zdt1, updates=6, settings={"env.high": 0.3})
    assert forge.load_front(run).max() <= 0.3
    assert_front_is_of(run, zdt1)


def test_survivors_are_measured_again_and_that_resumes_exactly(tmp_path):
    def noisy(rows, rng):
        return {name: own + rng.normal(0, 0.2, len(own)) for name, own in zdt1(rows).items()}

    def luck(run):
        return (run.front["first"] + forge.load_front(run)[:, 0]).mean()

    own = {"remeasure": 1}
    whole = search(tmp_path / "whole", noisy, 40, own)
    cut = resume(search(tmp_path / "cut", noisy, 7, own), env=noisy, updates=40)
    assert_same_run(cut, whole)
    pd.testing.assert_frame_equal(cut.front, whole.front, check_exact=True)
    assert whole.front.times.min() > 1 and (whole.front["update"] == 40).all()
    assert luck(whole) < 0.6 * luck(search(tmp_path / "once", noisy, 40))


def test_the_front_is_of_the_present_task_and_objectives(tmp_path):
    def lower(training):
        training.set("env.kwargs.shift", -float(min(training.update, 4)))
        assert len(forge.load_run(tmp_path).front) == training.row["front_size"]

    def other(rows, shift=0):
        return zdt1(rows, -9) | {"third": rows[:, 1]}

    run = search(tmp_path, callbacks=lower)
    assert_front_is_of(run, lambda rows: zdt1(rows, -4))
    run = resume(run, env=other, updates=6, settings={"nsga2.objectives": ["first", "third"]})
    assert "third" in run.front and run.updates.agent_steps.iloc[-1] == 6 * 40
    assert_front_is_of(run, other)
    assert resume(run, env=other, algo="ga", updates=7).front.equals(run.front)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"objectives": []}, "needs two or more objectives"),
        ({"objectives": ["first"]}, "needs 2 to 16 names"),
        ({"objectives": ["first", "first"]}, "given once"),
        ({"objectives": ["first", "secnd"]}, "nsga2.objectives asks for 'secnd'"),
        ({"objectives": ["frist", "second"]}, "and no 'frist'"),
        ({"reference": [0, 0, 0]}, "3 values, for 2 objectives"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(tmp_path, own, message):
    with pytest.raises(forge.InputError, match=message):
        search(tmp_path, own=own)
    assert not list(tmp_path.rglob("*.pth"))


class Throttle(gymnasium.Env):
    """Speed pays, and costs its square in fuel. The observations need standardising."""

    observation_space = gymnasium.spaces.Box(0, 200, (1,))
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        self.tick, self.fuel = 0, 0.0
        return np.float32([100]), {}

    def step(self, action):
        self.tick, self.fuel = self.tick + 1, self.fuel + float(action[0]) ** 2
        observation = np.float32([100 + self.tick])
        return observation, float(action[0]), self.tick == 3, False, {"fuel": self.fuel}


def thrift(lives):
    return {"thrift": -lives["info_fuel"]}


@pytest.fixture(scope="module")
def driven(tmp_path_factory):
    settings = {"nsga2.objectives": ["reward", "thrift"], "nsga2.sigma": 0.3}
    options = {"algo": "nsga2", "members": 8, "updates": 7, "workers": 1, "progress": False}
    folder = tmp_path_factory.mktemp("driven")
    return forge.train(env=Throttle, measures=thrift, settings=settings, run=folder, **options)


def test_each_point_plays_and_exports_as_it_was_measured(driven):
    rewards = driven.front.reward.to_numpy()
    assert len(rewards) > 3 and np.ptp(rewards) > 1 and driven.front.times.max() == 2
    played = forge.evaluate(driven.point(), env=Throttle, episodes=1, progress=False)
    np.testing.assert_allclose(played["members"], rewards, atol=1e-5)
    observations = torch.tensor([[100.0], [101], [102]])
    for address, reward in (driven.point(1), rewards[1]), (driven, rewards.max()):
        actions = forge.export(address)(observations)
        assert float(actions.sum()) == pytest.approx(reward, abs=1e-5)
    assert forge.status(driven)["champion"] == f"point {len(rewards) - 1}"


def test_the_command_lists_the_front_and_a_wrong_address_is_explained(driven):
    listed = CliRunner().invoke(main, ["front", str(driven.path)]).output.splitlines()
    assert listed[0] == "point,reward,thrift,times,update" and len(listed) == len(driven.front) + 1
    with pytest.raises(forge.InputError, match="has no point 99. `forge front`"):
        forge.load_policy(driven.point(99))
    with pytest.raises(forge.InputError, match="@front:POINT"):
        forge.load_policy(driven.elite(0))


def test_the_report_draws_the_front_and_its_hypervolume(driven, tmp_path):
    (axes,) = embyr.plot_front(driven).panels
    drawn = axes.collections[0].get_offsets()
    np.testing.assert_array_equal(drawn, driven.front[["reward", "thrift"]])
    assert all(tuple(drawn[int(label.get_text())]) == tuple(label.xy) for label in axes.texts)
    curve = embyr.plot_hypervolume(driven).panels[0].lines[0].get_ydata()
    assert list(curve) == driven.updates.hypervolume.tolist()
    page = forge.report(driven, out=tmp_path / "report.html", play=False).read_text()
    assert "The Pareto front" in page and "is measured from reward = " in page
    with pytest.raises(forge.InputError, match="thrift"):
        embyr.plot_front(driven, ["reward", "thrifty"])
