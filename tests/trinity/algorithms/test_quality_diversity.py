"""MAP-Elites, CMA-MAE, and the archive as a part of a run."""

import itertools

import gymnasium
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import forge
from forge import InputError, embyr
from forge.cli import main
from forge.embyr.figures.archive import plot_numbered_archive
from forge.trinity import Pantheon, QualityDiversity, Trinity
from tests.helpers import assert_same_run, contents, resume, saved, train_small
from tests.toys import train_toy
from tests.trinity.scores.test_training_scores import Cohort


def square(measures, reach, cells):
    settings = {"measures": measures, "low": [-reach], "high": [reach], "cells": [cells]}
    return {f"archive.{name}": value for name, value in settings.items()}


PLANE = square(["x", "y"], 2, 8)
WALK = {"NPOP": 8, "run.worlds": 8, "network.greedy": True, "map_elites.sigma": 0.3}
WALK |= square(["info_x", "info_y"], 3, 6) | {"archive.offset": -6}
SHORT_LIVES = {"recipe": "combat-qd", "algo.episodes": 6, "map_elites.learning_updates": 2}


def bowl(rows):
    return {"fitness": 100 - np.square(rows - 1).sum(1), "x": rows[:, 0], "y": rows[:, 1]}


def search(folder, algo, updates, settings=None, function=bowl, members=40, size=6, **options):
    options |= {"algo": algo, "members": members, "updates": updates, "progress": False}
    settings = PLANE | (settings or {})
    return forge.optimise(function, start=np.zeros(size), settings=settings, run=folder, **options)


def asked(folder, algo, updates, settings, function=bowl, **options):
    """`[updates, members, size]`."""
    seen = []

    def watched(rows):
        seen.append(rows.copy())
        return function(rows)

    search(folder, algo, updates, settings, watched, **options)
    return np.array(seen)


class Walk(gymnasium.Env):
    """Three steps on a plane. Each costs its square, and the last says where it ended."""

    observation_space = gymnasium.spaces.Box(-9, 9, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.state = np.array([0, 0, 3], np.float32)
        return self.state.copy(), {}

    def step(self, action):
        self.state += [*action, -1]
        x, y, left = self.state
        return self.state.copy(), -float(action @ action), left == 0, False, {"x": x, "y": y}


def played(policy, env, seed=None):
    (seen, _), total, over = env.reset(seed=seed), 0, False
    while not over:
        seen, reward, *ends, info = env.step(policy(seen))
        total, over = total + reward, any(ends)
    return total, info


def assert_same_archive(run, reference):
    assert_same_run(run, reference)
    pd.testing.assert_frame_equal(run.archive, reference.archive, check_exact=True)
    ours, theirs = (list(forge.load_elites(each).values()) for each in (run, reference))
    assert len(ours) > 1 and np.array_equal(ours, theirs) and run.events.empty


@pytest.fixture(scope="module")
def walkers(tmp_path_factory):
    return train_toy(tmp_path_factory.mktemp("walk"), Walk, 6, WALK, algo="map-elites")


@pytest.fixture(scope="module")
def fighters(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("combat"), 9, **SHORT_LIVES)


@pytest.mark.parametrize("algo", ["map-elites", "cma-mae", "ga", "es"])
def test_the_archive_holds_the_best_life_of_each_cell_under_any_search(tmp_path, algo):
    run = search(tmp_path, algo, 6, {"archive.offset": 80, "es.sigma": 0.5})
    lives, archive = run.lives, run.archive
    x, y = (((lives[name] + 2) * 2).astype(int).clip(0, 7) for name in "xy")
    best = lives.groupby(8 * x + y).reward.max()
    assert archive.cell.tolist() == best.index.tolist() and len(best) > 3
    assert archive.fitness.tolist() == best.tolist()
    again = bowl(np.array(list(forge.load_elites(run).values())))
    assert all(archive[name].tolist() == again[name].tolist() for name in again)
    last = run.updates.iloc[-1]
    assert (last.elites, last.coverage) == (len(best), len(best) / 64)
    assert (last.qd_score, last.best_fitness) == pytest.approx(((best - 80).sum(), best.max()))


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("map-elites", {"map_elites.sigma": 0.3}),
        ("map-elites", {"map_elites.variation": "iso-line", "archive.kind": "cvt"}),
        ("cma-mae", {"cma_mae": {"batch": 10, "rate": 0.1}}),
        ("cma-mae", {"cma_mae": {"batch": 10, "rate": 0.1, "covariance": "separable"}}),
    ],
)
def test_it_fills_the_plane_with_rows_near_the_best_of_their_cells(tmp_path, algo, settings):
    settings = settings | {"archive.centroids": 64, "archive.offset": 75}
    archive = search(tmp_path, algo, 150, settings).archive
    shortfall = 100 - (archive.x - 1) ** 2 - (archive.y - 1) ** 2 - archive.fitness  # 4 at first
    assert len(archive) == 64 and shortfall.mean() < 0.5


def two_cells(rows):
    return {"fitness": np.zeros(len(rows)), "x": np.sign(rows[:, 0]), "y": np.zeros(len(rows))}


@pytest.mark.parametrize(("variation", "along"), [("gaussian", 0), ("iso-line", 0.05)])
def test_variations_have_the_deviations_that_were_set(tmp_path, variation, along):
    settings = {"map_elites": {"variation": variation, "sigma": 0.01, "line_sigma": 0.05}}
    start = np.tile([[-1.0, 0], [1, 0]], (2000, 1))
    options = {"algo": "map-elites", "updates": 2, "members": 4000, "progress": False}
    run = forge.optimise(two_cells, start=start, settings=PLANE | settings, run=tmp_path, **options)
    rows, elites = saved(run)["params"].numpy(), np.array([*forge.load_elites(run).values()])
    steps = rows - elites[(rows[:, 0] > 0).astype(int)]
    # Half of the second elites are the first, and the others are 2 away.
    assert steps.std(0) == pytest.approx([(0.01**2 + 2 * along**2) ** 0.5, 0.01], rel=0.06)
    assert np.abs(steps.mean(0)).max() < 0.004 and (rows[:, 0] > 0).mean() == pytest.approx(
        0.5, 0.1
    )


@pytest.mark.parametrize(("rate", "parents"), [(0.05, "half"), (1, "half"), (1, "improving")])
def test_an_emitter_moves_as_that_of_pyribs_does_on_the_same_samples(tmp_path, rate, parents, ribs):
    means = []

    def note(training):
        means.append(training._algorithm.emitters[0].mean.copy())

    settings = {"cma_mae": {"rate": rate, "parents": parents}, "archive.offset": 85}
    samples = asked(tmp_path, "cma-mae", 6, settings, members=20, callbacks=note)
    grid = {"solution_dim": 6, "dims": [8, 8], "ranges": [(-2, 2)] * 2}
    soft = ribs.archives.GridArchive(**grid, learning_rate=rate, threshold_min=85)
    rules = {"ranker": "imp", "restart_rule": "basic", "batch_size": 20}
    rules["selection_rule"] = {"half": "mu", "improving": "filter"}[parents]
    emitter = ribs.emitters.EvolutionStrategyEmitter(soft, x0=np.zeros(6), sigma0=0.5, **rules)
    emitter._opt._calc_cov_update = emitter._opt._calc_cov_update.py_func  # Spares a compilation.
    for rows, mean in zip(samples, means, strict=True):
        fitness, *measures = bowl(rows).values()
        told = rows, fitness, np.stack(measures, 1)
        emitter._opt._solutions = rows
        emitter.tell(*told, soft.add(*told))
        assert mean == pytest.approx(emitter._opt.mean)


@pytest.mark.parametrize(("parents", "restarts"), [("half", 0), ("improving", 2)])
def test_an_emitter_that_beats_no_threshold_restarts_if_asked(tmp_path, parents, restarts):
    calls = itertools.count()

    def falling(rows):
        return bowl(rows) | {"fitness": bowl(rows)["fitness"] - 1000 * next(calls)}

    settings = {"cma_mae.parents": parents, "archive.offset": 50}
    assert search(tmp_path, "cma-mae", 3, settings, falling).updates.restarts.iloc[-1] == restarts


def test_measuring_again_takes_luck_out_of_the_archive(tmp_path):
    def lucky(rows, rng):
        return bowl(rows) | {"fitness": rng.standard_normal(len(rows))}

    settings = {"archive.cells": [2], "map_elites.sigma": 1}
    once = search(tmp_path / "once", "map-elites", 20, settings, lucky).archive
    again = search(tmp_path / "b", "map-elites", 20, settings | {"archive.remeasure": 1}, lucky)
    assert once.fitness.mean() > 2 and set(once.times) == {1}
    assert abs(again.archive.fitness.mean()) < 0.6 and again.archive.times.min() > 10


def test_a_search_goes_on_from_its_own_rows_after_elites_have_played(tmp_path):
    plain = asked(tmp_path / "a", "ga", 4, {})
    between = asked(tmp_path / "b", "ga", 5, {"archive.remeasure": 2})
    assert np.array_equal(between[[0, 1, 3, 4]], plain)
    assert {row.tobytes() for row in between[2]} < {
        row.tobytes() for row in plain[:2].reshape(-1, 6)
    }


@pytest.mark.parametrize("algo", ["map-elites", "cma-mae"])
def test_a_nan_never_enters(tmp_path, caplog, algo):
    calls = itertools.count()

    def holed(rows):
        result = bowl(rows)
        result["fitness"][(rows[:, 2] > 0) | (next(calls) < 2)] = np.nan
        return result | {"y": np.where(rows[:, 3] > 0, np.nan, rows[:, 1])}

    run = search(tmp_path, algo, 12, {"map_elites.sigma": 0.5}, holed)
    rows = np.array([*forge.load_elites(run).values()])
    assert len(rows) > 3 and (rows[:, 2:4] <= 0).all() and run.archive.notna().all(axis=None)
    assert run.updates.elites[:2].tolist() == [0, 0] and "passed them over" in caplog.text


def test_an_info_that_a_generation_lacks_is_no_mistake(tmp_path):
    class Tiring(Walk):
        steps = 0

        def step(self, action):
            *outcome, info = super().step(action)
            self.steps += 1
            return *outcome, info if self.steps <= 3 else {}

    run = train_toy(
        tmp_path, Tiring, 2, WALK | {"env.normalize_observations": False}, algo="map-elites"
    )
    assert set(run.archive["update"]) == {1} and len(run.updates) == 2


def test_measures_are_the_means_of_the_users_columns_over_a_members_lives(tmp_path):
    def far(lives):
        return {"far": np.hypot(lives["info_x"], lives.pop("info_y"))}

    settings = WALK | {"run.worlds": 24, "network.greedy": False, "archive.measures": ["far"]}
    run = train_toy(tmp_path, Walk, 1, settings, algo="map-elites", measures=far)
    lives = run.lives.assign(far=np.hypot(run.lives.info_x, run.lives.info_y))
    means = lives.groupby("member")[["far", "reward"]].mean()
    best = means.loc[means.groupby(means.far // 1).reward.idxmax()]
    assert run.archive[["far", "fitness"]].to_numpy() == pytest.approx(best.to_numpy())
    with pytest.raises(InputError, match="measures"):
        resume(run, updates=2, env=Walk)
    assert len(resume(run, updates=2, env=Walk, measures=far).updates) == 2


def test_gradients_improve_elites(tmp_path):
    class Uphill(Walk):
        def step(self, action):
            seen, _, *rest = super().step(action)
            return seen, float(action[0]), *rest

    settings = WALK | {"NPOP": 2, "run.worlds": 16, "algo.horizon": 6, "optim.lr": 0.02}
    settings |= {"map_elites.sigma": 0.001, "map_elites": {"learner": "ppo", "learning_updates": 8}}
    settings |= {"network.greedy": False, "algo.greedy": True}
    run = train_toy(tmp_path, Uphill, 11, settings, algo="map-elites")
    best = run.updates.best_fitness
    assert best[8] < 0.1 and best[9] > 1.5
    assert run.updates.policy_loss.notna().tolist() == [False, *[True] * 8, False, False]
    policy = forge.load_policy(run.elite(), greedy=True)
    assert played(policy, Uphill())[0] == pytest.approx(best[10], abs=1e-4)


def test_learning_and_measuring_again_resume_exactly(tmp_path):
    settings = WALK | {"network.greedy": False, "archive.remeasure": 2}
    settings |= {"map_elites": {"learner": "ppo", "learning_updates": 2, "variation": "iso-line"}}
    whole = train_toy(tmp_path / "whole", Walk, 8, settings, algo="map-elites")
    parts = train_toy(tmp_path / "parts", Walk, 2, settings, algo="map-elites")
    for updates in (3, 4, 5, 8):
        parts = resume(parts, updates=updates, env=Walk)
    assert_same_archive(parts, whole)


@pytest.mark.parametrize("kind", ["grid", "cvt"])
def test_cma_mae_resumes_exactly(tmp_path, kind):
    settings = {"archive": {"kind": kind, "centroids": 30, "remeasure": 3}}
    settings |= {"cma_mae": {"batch": 9, "rate": 1, "parents": "improving"}}
    whole = search(tmp_path / "whole", "cma-mae", 30, settings)
    parts = search(tmp_path / "parts", "cma-mae", 11, settings)
    assert_same_archive(resume(parts, updates=30, env=bowl), whole)
    assert whole.updates.restarts.max() > 0


def test_only_lives_that_began_in_a_generation_measure_it(tmp_path):
    changes = {"archive.cells": [99], "map_elites.learner": "none", "archive.remeasure": 0}
    run = train_small(tmp_path, 2, **SHORT_LIVES | changes)
    lives, elites = run.lives.query("update == 2"), run.archive.query("update == 2")
    whole = lives[lives.birth >= 48]
    attacks = (whole.melee + whole.ranged + whole.mage) / whole.lifetime
    assert len(whole) < len(lives) and len(elites)
    assert set(elites.aggression.round(9)) <= set(attacks.groupby(whole.member).mean().round(9))
    scores = run.updates.filter(regex=r"score_\d").iloc[-1]
    assert set(elites.fitness.round(9)) <= set(scores.round(9))


def test_another_search_goes_on_with_the_archive_but_its_cells_cannot_change(tmp_path):
    class Mirror(QualityDiversity):
        def ask(self):
            return -self.archive.sample(self.config.NPOP, self.rng)

        def tell(self, rows, fitness):
            self.pantheon.quill.row["entered"] = self.archive.offered.entered.sum()

    first = search(tmp_path, "ga", 8)
    elites, before = len(first.archive), contents(tmp_path)
    for name, value in {"cells": [9], "measures": [], "low": [-1], "kind": "cvt"}.items():
        with pytest.raises(InputError, match=f"archive.{name} cannot change"):
            resume(tmp_path, updates=9, env=bowl, settings={f"archive.{name}": value})
    assert contents(tmp_path) == before
    run = resume(tmp_path, updates=9, env=bowl, algo=Mirror)
    assert 0 < len(run.archive) - elites <= run.updates.entered.iloc[-1]
    for updates, batch in [(10, 20), (11, 10)]:
        run = resume(
            run, updates=updates, env=bowl, algo="cma-mae", settings={"cma_mae.batch": batch}
        )
    assert run.updates.qd_score.is_monotonic_increasing


def test_a_damaged_table_is_named_and_a_resume_writes_it_anew(tmp_path):
    archive = search(tmp_path, "map-elites", 2).archive
    (tmp_path / "archive.h5").write_bytes(b"")
    with pytest.raises(forge.ForgeError, match="archive.h5 is damaged.*Resuming the run"):
        _ = forge.load_run(tmp_path).archive
    pd.testing.assert_frame_equal(resume(tmp_path, updates=2, env=bowl).archive, archive)


def test_a_pantheon_may_have_an_archive_of_its_own(tmp_path):
    class Novel(Pantheon):
        def state_dict(self):
            self.archive = [1]
            return super().state_dict() | {"archive": self.archive}

    run = train_small(tmp_path, 1, Trinity(pantheon=Novel))
    run = resume(run, updates=2, trinity=Trinity(pantheon=Novel))
    assert run.archive.empty and "coverage" not in run.updates


def test_every_elite_plays_as_it_was_measured(walkers):
    assert len(walkers.archive) > 5
    for elite in walkers.archive.itertuples():
        total, info = played(forge.load_policy(walkers.elite(elite.cell)), Walk())
        expected = elite.fitness, elite.info_x, elite.info_y
        assert (total, info["x"], info["y"]) == pytest.approx(expected, abs=1e-4)


def test_elites_are_evaluated_ranked_and_built_on(walkers, tmp_path):
    ranked = walkers.archive.sort_values("fitness")
    cells, fitness = (ranked[name].iloc[[0, -1]].tolist() for name in ("cell", "fitness"))
    result = forge.evaluate(walkers.elite(*cells), episodes=2, env=Walk)
    assert result["members"] == pytest.approx(fitness, abs=1e-4)
    result = forge.tournament(walkers.elite(cells[0]), walkers.elite(), worlds=2, env=Walk)
    assert [entry["score"] for entry in result["entries"]] == pytest.approx(fitness, abs=1e-4)
    options = {"env": Walk, "updates": 0, "progress": False}
    for index, given in enumerate([{"start": walkers.elite()}, {"weights": walkers.elite()}]):
        settings = {"network.hidden": 16, "run.workers": 1}
        run = forge.train(run=tmp_path / str(index), settings=settings, **given, **options)
        assert (saved(run)["params"].numpy() == forge.load_elites(walkers)[cells[1]]).all()


def test_commands_list_elites_and_play_them_together(fighters, tmp_path):
    def command(*words):
        result = CliRunner().invoke(main, [*map(str, words)])
        assert result.exit_code == 0, result.output
        return result.stdout

    before, (a, b) = contents(fighters), fighters.archive.cell[:2]
    assert command("archive", fighters.path) == fighters.archive.to_csv(index=False)
    assert "best member" in command("eval", f"{fighters.path}@{a},{b}", "--ticks", 20)
    entries = [f"{fighters.path}@best", "scripted:forager"]
    assert "@best" in command("tournament", *entries, "--ticks", 20, "--worlds", 2)
    command("replay", fighters.elite(a, b), "--out", tmp_path / "r.html", "--ticks", 5)
    assert "Elites on" in (tmp_path / "r.html").read_text() and contents(fighters) == before
    assert f'"numbers": [{a}, {b}]' in (tmp_path / "r.html").read_text()


def test_a_report_gives_the_archives_numbers_and_leads_to_its_elites(walkers, tmp_path):
    figure, numbered = plot_numbered_archive(walkers)
    (axes,), best = figure.panels, walkers.archive.cell[walkers.archive.fitness.idxmax()]
    assert [text.get_text() for text in axes.texts] == [f"@{cell}" for cell in numbered.cell]
    image = axes.images[0].get_array()
    for text, fitness in zip(axes.texts, numbered.fitness, strict=True):
        assert image[tuple((np.array(text.xy[::-1]) * image.shape).astype(int))] == fitness
    page = forge.report(walkers, out=tmp_path / "page.html", play=False).read_text()
    assert numbered.cell.iloc[0] == best and page.count(f">{walkers.elite(best)}<") == 2
    assert f"<td>{walkers.updates.coverage.iloc[-1]:.1%}</td>" in page and "QD score" in page


@pytest.mark.parametrize(
    ("ending", "options", "cause"),
    [
        ("@99", {}, r"no elite in cell 99. `forge archive`"),
        ("@first", {}, "An elite is RUN@CELL"),
        ("@best", {"best": True}, "Elites are of the latest"),
        ("/bests.pth@best", {}, "holds no elites. They are in the latest"),
    ],
)
def test_a_wrong_address_is_named(walkers, ending, options, cause):
    with pytest.raises(InputError, match=cause):
        forge.load_policy(f"{walkers.path}{ending}", **options)


def test_the_heat_map_shows_each_elite_where_its_measures_are(walkers):
    axes = embyr.plot_archive(walkers).axes[0]
    image, elites = axes.images[0].get_array(), walkers.archive
    across, up = ((elites[name] + 3).astype(int).clip(0, 5) for name in ("info_x", "info_y"))
    assert image[up, across].tolist() == elites.fitness.tolist() and image.count() == len(elites)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("info_x", "info_y")
    along_y = embyr.plot_archive(walkers, "info_y").axes[0].images[0].get_array()
    assert along_y.compressed().tolist() == elites.groupby(up).fitness.max().tolist()
    with pytest.raises(InputError, match="Unknown measure 'x'"):
        embyr.plot_archive(walkers, ["x"])


def test_the_heat_map_of_a_tessellation(tmp_path):
    run = search(tmp_path, "cma-mae", 3, {"archive.kind": "cvt", "archive.centroids": 20})
    image, elites = embyr.plot_archive(run).axes[0].images[0].get_array(), run.archive
    across, up = (((elites[name] + 2) * 150).astype(int).clip(0, 599) for name in "xy")
    assert (image[up, across] == elites.fitness).mean() > 0.8  # A pixel may span a border.


@pytest.mark.slow
def test_the_report_has_the_heat_map(walkers, tmp_path):
    page = forge.report(walkers, out=tmp_path / "r.html", play=False).read_text()
    assert "Each cell holds the fittest" in page and "Coverage is the share" in page


@pytest.mark.slow
def test_the_landers_elites_land_as_they_were_measured(tmp_path):
    pytest.importorskip("Box2D")
    from forge.trinity.recipes.lander import lander

    run = forge.train("lunarlander-qd", run=tmp_path, updates=1, progress=False)
    for elite in run.archive.nlargest(3, "fitness").itertuples():
        total, info = played(forge.load_policy(run.elite(elite.cell)), lander(), seed=52)
        expected = elite.fitness, elite.info_impact_x, elite.info_impact_speed
        assert (total, info["impact_x"], info["impact_speed"]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"archive.measures": []}, {}, "map-elites needs an archive"),
        ({"archive.measures": ["info_z"]}, {}, "'info_z'.* The lives have .*info_x, info_y"),
        ({"archive.measures": ["fitness"]}, {}, "cannot hold 'fitness'"),
        ({"archive.low": [1, 2, 3]}, {}, "archive.low has 3 values, for 2 measures"),
        ({"archive.low": [0, 3]}, {}, "under archive.high, and for info_y"),
        ({"archive.cells": [10**6]}, {}, r"needs about [\d,.]+ GiB.*for the archive"),
        ({"network.hidden": 1024, "cma_mae.covariance": "full"}, {"algo": "cma-mae"}, "GiB.*separ"),
        ({}, {"measures": lambda lives: lives["z"]}, "function asks for 'z'.*lifetime"),
        ({}, {"measures": lambda lives: lives["reward"]}, "must return a mapping"),
        ({}, {"measures": lambda lives: {"z": [1]}}, "'z' must have a number for each of the 8"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(tmp_path, settings, options, cause):
    with pytest.raises(InputError, match=cause):
        train_toy(tmp_path, Walk, 2, WALK | settings, **{"algo": "map-elites"} | options)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


AGAIN = {"archive": {"measures": ["lifetime"], "high": [500], "cells": [1], "remeasure": 1}}


def test_elites_that_play_again_are_not_a_strategys_best_and_count_once_a_seed(tmp_path):
    settings = AGAIN | {"network.linear": True}
    options = {"env": "gym:CartPole-v1", "algo": "ars", "workers": 1, "progress": False}
    run = forge.train(run=tmp_path, updates=2, settings=settings | {"env.vector": False}, **options)
    assert run.updates.remeasured.notna().tolist() == [False, True]
    assert run.updates.score[1] > run.updates.score[0] and forge.status(run)["best_update"] == 1
    assert run.config["algo"]["common_seeds"] and run.archive.times.tolist() == [2]


def test_the_batches_of_a_generation_of_cmaes_share_seeds_that_elites_do_not(tmp_path):
    seeds = []

    class Flat(Walk):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    def restart(training):
        seeds.clear() if training.update == 2 else None
        vars(training._algorithm)["restarts"] = 1

    settings = AGAIN | {"algo.common_seeds": True, "run.worlds": 2}
    train_toy(tmp_path, Flat, 5, settings, algo="cmaes", callbacks=restart)
    first, again, second = seeds[::2]
    assert first == second != again


def test_an_elite_starts_a_function_and_its_measures_keep_their_meaning(tmp_path):
    def bowl(rows):
        return {"fitness": -(rows**2).sum(1), "x": rows[:, 0]}

    def doubled(lives):
        return {"x": 2 * lives["x"]}

    options = {"algo": "map-elites", "settings": {"archive.measures": ["x"]}, "progress": False}
    run = forge.optimise(bowl, size=3, run=tmp_path / "first", updates=2, **options)
    with pytest.raises(forge.InputError, match=r"archive\.function cannot change"):
        forge.resume(run, env=bowl, measures=doubled, updates=3, progress=False)
    options = {"start": run.elite(), "algo": "ga", "updates": 1, "progress": False}
    assert (
        forge.optimise(bowl, run=tmp_path / "next", **options).best_fitness
        >= run.archive.fitness.max()
    )


@pytest.mark.parametrize("settings", [{}, {"cma_mae": {"rate": 1, "parents": "improving"}}])
def test_emitters_do_not_depend_on_the_sign_or_the_unit_of_fitness(tmp_path, settings):
    def rows_under(name, factor, constant):
        def changed(rows):
            return bowl(rows) | {"fitness": factor * bowl(rows)["fitness"] + constant}

        return asked(tmp_path / name, "cma-mae", 8, settings, changed)

    plain = rows_under("plain", 1, 0)
    for name, change in {"tiny": (1e-30, 0), "negative": (1, -1e6), "huge": (1e30, -1e33)}.items():
        np.testing.assert_allclose(rows_under(name, *change), plain)
        updates = forge.load_run(tmp_path / name).updates
        assert updates.restarts.max() == 0 and updates.qd_score.is_monotonic_increasing


@pytest.mark.parametrize("fitness", [-1, 0])
def test_emitters_explore_where_all_fitness_is_the_same(tmp_path, fitness):
    def level(rows):
        return bowl(rows) | {"fitness": np.full(len(rows), fitness)}

    updates = search(tmp_path, "cma-mae", 60, function=level).updates
    assert updates.restarts.iloc[-1] < 5 and updates.coverage.iloc[-1] > 0.9


def test_no_elite_has_a_lifetime_that_nobody_could_live(tmp_path):
    """All live 40 ticks, and a generation of 56 ends one life and part of a second in each seat."""
    settings = {"archive": {"measures": ["lifetime"], "high": [99], "fitness": "score"}}
    settings |= {"run.worlds": 2, "algo.horizon": 56, "network.compiled": False}
    options = {"algo": "map-elites", "members": 2, "workers": 1, "progress": False}
    run = forge.train(env=Cohort, settings=settings, run=tmp_path, updates=4, **options)
    assert run.updates.best_fitness.tolist() == pytest.approx([40] * 4, abs=0.5)
