"""Comparing methods: each one's defaults, an equal budget, comparable curves, and the metric."""

import time

import numpy as np
import pytest

import forge
from forge.blade.lib import sweep_files
from forge.core import training_time
from forge.core.errors import InputError
from forge.embyr.figures.variants import draw_variants
from forge.embyr.tables.sweep_results import results
from forge.ethyr.workers import BACKENDS
from forge.trinity.config.training import ALGORITHMS
from forge.trinity.learners import PPO
from forge.trinity.runs.stopwatch import Stopwatch
from forge.trinity.sweeps import metric
from tests.helpers import assert_same_run, forking
from tests.toys import Teams

ENV, METHODS = "compiled:Pendulum-v1", ["ppo", "cmaes"]


def sweep(folder, methods=METHODS, **options):
    options = {"updates": 4, "jobs": 1, "progress": False} | options
    with forking():
        return forge.sweep(env=ENV, run=folder, vary={"algo.name": methods}, **options)


def train(folder, **options):
    return forge.train(run=folder, progress=False, **{"env": ENV, "updates": 0} | options)


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    assert not sweep(folder)["failed"]
    return folder


@pytest.mark.parametrize("name", METHODS)
def test_a_sweeps_run_is_the_one_that_train_makes(methods, tmp_path, name):
    train(tmp_path, algo=name, updates=4, workers=1)
    assert_same_run(methods / f"algo.name={name},seed=0", tmp_path)


def test_what_the_user_gives_wins_over_an_algorithms_defaults(tmp_path):
    def chosen(name, **options):
        config = train(tmp_path / name, **options).config
        return config["NPOP"], config["run"]["worlds"], config["optim"]["lr"]

    assert chosen("bare", algo="sac") == (1, 4, 1e-3)
    assert chosen("set", algo="sac", members=6, settings={"optim.lr": 2e-3}) == (6, 6, 2e-3)
    one = {"settings": {"run.workers": 1}}
    assert chosen("recipe", recipe="general", algo="sac", **one) == (4, 32, 2e-3)
    assert chosen("no algorithm", **one) == (4, 32, 2e-3)
    assert chosen("several agents", env=Teams, algo="ppo")[0] == 4


def test_only_a_comparison_and_the_off_policy_learners_get_one_worker(tmp_path):
    def workers(run):
        return forge.load_run(run).config["run"]["workers"]

    inline = {"backend": "inline"}
    found = [workers(train(tmp_path / n, algo=n, **inline)) for n in ("cmaes", "sac", "cem-rl")]
    assert found == [2, 1, 1]
    (run,) = sweep(tmp_path / "given", ["ppo"], updates=1, workers=2, **inline)["runs"]
    assert workers(run["run"]) == 2


def test_a_class_is_varied_as_it_is_given_to_train(tmp_path):
    class Cautious(PPO):
        defaults = PPO.defaults | {"optim.lr": 1e-5}

    runs = sweep(tmp_path / "sweep", ["ppo", Cautious], updates=4)["runs"]
    assert [run["state"] for run in runs] == ["trained"] * 2
    ours = train(tmp_path / "alone", algo=Cautious, updates=4, workers=1)
    assert ours.config["optim"]["lr"] == 1e-5
    assert_same_run(runs[1]["run"], ours)


def test_a_setting_of_one_method_goes_to_that_method_alone(tmp_path):
    for updates, state in [(1, "trained"), (2, "resumed")]:
        options = {"updates": updates, "settings": {"own.batch_size": 7}}
        runs = sweep(tmp_path / "sweep", ["ppo", "sac"], **options)["runs"]
        assert [run["state"] for run in runs] == [state] * 2
    ppo, sac = (forge.load_run(run["run"]).config.get("own", {}) for run in runs)
    assert not ppo and sac["batch_size"] == 7
    with pytest.raises(InputError, match="own.batch_sise"):
        sweep(tmp_path / "typo", ["ppo", "sac"], settings={"own.batch_sise": 7})


def test_longer_steps_are_for_the_default_network_and_follow_a_given_sigma(tmp_path):
    def ars(name, **settings):
        return train(tmp_path / name, algo="ars", settings=settings).config.get("ars", {})

    assert ars("given", ars={"sigma": 0.01})["step"] == 0.02
    assert ars("linear", network={"linear": True}).get("step") is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["es", "pgpe", "ars"])
def test_a_strategys_defaults_swing_the_pendulum_up(tmp_path, name):
    run = train(tmp_path, algo=name, updates=None, steps=30_000_000)
    assert run.updates.score.tail(20).mean() > -500  # Spinning round for ever scores about -900.


def test_a_sweep_goes_on_with_the_defaults_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.setattr(PPO, "defaults", {"NPOP": 2, "optim.lr": 5e-3})
    sweep(tmp_path, ["ppo"], updates=1)
    monkeypatch.undo()
    runs = sweep(tmp_path, ["cmaes", "ppo"], updates=2, seeds=2)["runs"]
    assert [run["state"] for run in runs] == ["trained", "resumed", "trained", "trained"]
    assert [forge.load_run(run["run"]).config["optim"]["lr"] for run in runs[1::2]] == [5e-3] * 2
    with pytest.raises(InputError, match="different sweep: optim.lr"):
        sweep(tmp_path, ["ppo"], updates=2, settings={"optim.lr": 7e-3})


def test_the_curves_are_the_champions_scores_and_end_at_the_ranked_one(methods, tmp_path):
    found = results(methods)
    for run in found.runs.itertuples():
        assert (
            run.curve["update"].tolist() == [1, 2, 3, 4] and run.curve.score.iloc[-1] == run.score
        )
        assert run.cpu_seconds == forge.status(run.path)["train_cpu_seconds"]
    sweep(tmp_path, ["cmaes"], updates=2)
    shorter = sweep_files.finish_of(tmp_path / "algo.name=cmaes,seed=0").champion.score
    assert sweep_files.curve_of(methods / "algo.name=cmaes,seed=0")[1].score == shorter
    by_steps, by_time = draw_variants(found.runs, list(found.means)).panels
    assert "steps" in by_steps.get_xlabel() and "CPU-seconds" in by_time.get_xlabel()
    labels = {text.get_text() for text in by_steps.get_legend().get_texts()}
    assert labels == {"algo.name = ppo", "algo.name = cmaes"}


def test_the_metric_chooses_what_is_ranked(methods, tmp_path):
    most, fewest = (list(results(methods, metric=own).means) for own in ("lives", "-lives"))
    assert most == fewest[::-1] == ["algo.name = cmaes", "algo.name = ppo"]
    assert "have not logged sigma: algo.name=ppo" in results(methods, metric="sigma").notes[0]
    with pytest.raises(InputError, match="Unknown metric 'scroe'. Did you mean 'score'"):
        forge.report(methods, out=tmp_path / "report.html", metric="scroe")
    with pytest.raises(InputError, match="give a sweep"):
        forge.report(methods / "algo.name=ppo,seed=0", out=tmp_path / "report.html", metric="score")


def test_a_sweep_keeps_its_metric_for_the_report(tmp_path):
    archive = {"measures": ["reward"], "low": [-2000], "high": [0], "cells": [10]}
    sweep(tmp_path, ["map-elites"], metric="qd_score", members=8, settings={"archive": archive})
    found = results(tmp_path)
    assert found.runs.score[0] == forge.load_run(found.runs.path[0]).updates.qd_score.iloc[-1]
    assert found.measure == "qd_score" and "Set archive.offset" in " ".join(found.notes)
    assert "champion" in results(tmp_path, metric="champion").measure


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ("qd_score", "keeps no archive"),
        ("scroe", "Did you mean 'score'"),
        ("value_loss", "cmaes,seed=0 will not log"),
        ("", "logged column's name"),
    ],
)
def test_a_metric_that_will_not_be_logged_is_refused_before_training(tmp_path, column, cause):
    with pytest.raises(InputError, match=cause):
        sweep(tmp_path / "sweep", metric=column)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", [own for own in ALGORITHMS if own not in ("selection", "league")])
def test_every_algorithm_runs_on_its_defaults_and_declares_its_columns(tmp_path, name):
    settings = {"own.warm_up": 0} if name in ("sac", "td3", "dqn") else {}
    if name in ("map-elites", "cma-mae", "novelty"):
        settings["archive"] = {"measures": ["reward"], "low": [-2000], "high": [0]}
    if name == "nsga2":
        settings["nsga2.objectives"] = ["reward", "lifetime"]
    env = "compiled:CartPole-v1" if name == "dqn" else ENV
    run = train(tmp_path, env=env, algo=name, updates=1, settings=settings)
    config = forge.trinity.runs.folder.open_config(tmp_path)
    for column in run.updates.columns[np.isfinite(run.updates.astype(float)).any()]:
        if not column.rpartition("_")[2].isdigit():
            assert column in (metric._columns(config, column) or [column])


class Compiler:
    def __init__(self, index):
        pass

    def compile(self):
        with training_time.paused():
            time.sleep(0.2)


def test_the_time_that_a_workers_process_compiles_for_is_not_training():
    with BACKENDS["process"](Compiler, 1, 60) as workers:
        (watch := Stopwatch()).start(workers)
        began = time.perf_counter()
        workers.call(Compiler.compile)
        assert 0 < watch.lap() < time.perf_counter() - began - 0.19
