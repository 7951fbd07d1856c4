"""CMA-ES, PGPE and ARS. `tests/ethyr/search` holds CMA's own update to the package `cma`."""

import numpy as np
import pytest
import torch

import forge
from forge import InputError
from forge.trinity import Strategy
from tests.helpers import assert_same_run, resume, saved
from tests.toys import Cue, Noise, train_toy
from tests.trinity.algorithms.test_fitness import Lottery

ALL = ["cmaes", "pgpe", "ars"]
START = np.array([0.5, -1.0, 2.0, 0.0])


def bowl(rows):
    return -np.square(rows - 1) @ np.arange(1.0, rows.shape[1] + 1)


def flat(rows):
    return np.zeros(len(rows))


def optimise(folder, function, algo, updates, **options):
    options = {"start": START, "progress": False} | options
    return forge.optimise(function, run=folder, algo=algo, updates=updates, **options)


def generations(folder, function, algo, updates, **options):
    """The rows that were played in each, and the centre at the end."""
    played = []

    def watched(rows):
        played.append(rows.copy())
        return function(rows)

    run = optimise(folder, watched, algo, updates, **options)
    return played, saved(run)["params"][0].numpy()


def test_cmaes_moves_its_mean_as_cma_does_on_the_same_samples(tmp_path):
    cma = pytest.importorskip("cma")
    (rows,), centre = generations(tmp_path, bowl, "cmaes", 1, settings={"cmaes.sigma": 0.3})
    theirs = cma.CMAEvolutionStrategy(START, 0.3, {"verbose": -9})
    assert len(theirs.ask()) == len(rows)
    theirs.tell(list(rows), list(-bowl(rows)), check_points=False)
    np.testing.assert_allclose(centre, theirs.mean, atol=1e-12)


def test_cmaes_has_all_the_precision_of_a_function(tmp_path):
    run = optimise(tmp_path, lambda rows: bowl(rows - 1000), "cmaes", 170, start=START + 1000)
    assert run.best_fitness > -1e-14


@pytest.mark.parametrize(("doublings", "restarts"), [(9, [25, 59, 111]), (0, [25, 50, 75, 100])])
def test_flat_fitness_restarts_cmaes_in_place_with_twice_the_population(
    tmp_path, doublings, restarts
):
    """It waits for 10 + 30 D / population generations: 25 of 8 rows, 17 of 16, and 13 of 32."""
    settings = {"cmaes.doublings": doublings, "cmaes.sigma": 0.1}
    run = optimise(tmp_path, flat, "cmaes", 112, settings=settings)
    log = run.updates
    assert log["update"][log.restarts.diff() > 0].tolist() == restarts
    assert log.sigma[23] == pytest.approx(0.1 * 1.25**24) and log.sigma[24] == 0.1
    np.testing.assert_array_equal(saved(run)["params"][0], START)


def test_a_generation_of_several_updates_has_one_set_of_seeds_and_resumes(tmp_path):
    settings = {"network.linear": True, "network.critic": False, "algo.common_seeds": True}
    settings |= {"NPOP": 30, "run.worlds": 30}
    whole = train_toy(tmp_path / "whole", Lottery, 0, settings, algo="cmaes")
    parts = train_toy(tmp_path / "parts", Lottery, 0, settings, algo="cmaes")

    def restarted(training):
        training._algorithm.restarts = 1

    whole = resume(whole, updates=5, env=Lottery, callbacks=restarted)
    for updates in (2, 5):
        parts = resume(parts, updates=updates, env=Lottery, callbacks=restarted)
    assert_same_run(parts, whole)
    assert whole.updates.score.diff().eq(0).tolist() == [False, False, True, False, True]


@pytest.mark.parametrize(
    ("size", "covariance", "dimensions"),
    [(4, "auto", 2), (4, "separable", 1), (1000, "auto", 2), (1001, "auto", 1)],
)
def test_the_covariance_is_full_where_it_fits(tmp_path, size, covariance, dimensions):
    found = []
    options = {"start": np.zeros(size), "settings": {"cmaes.covariance": covariance}}
    options["callbacks"] = lambda training: found.append(training._algorithm.cma.covariance.ndim)
    optimise(tmp_path, flat, "cmaes", 1, **options)
    assert found == [dimensions]


def test_a_covariance_that_is_too_large_is_refused_with_an_estimate(tmp_path):
    options = {"start": np.zeros(500_000), "members": 2, "settings": {"cmaes.covariance": "full"}}
    with pytest.raises(InputError, match=r"500,000 weights needs about 18,626.5 GiB.*separable"):
        optimise(tmp_path / "run", bowl, "cmaes", 1, **options)
    assert not (tmp_path / "run").exists()


def test_a_new_sigma_on_a_resume_begins_cmaes_anew(tmp_path):
    run = optimise(tmp_path, bowl, "cmaes", 3)
    run = resume(run, updates=4, env=bowl, settings={"cmaes.sigma": 1e-4})
    assert run.updates.diversity[2] > 0.1 and run.updates.diversity[3] < 3e-4


def test_ars_steps_by_the_best_directions_over_the_deviation_of_their_returns(tmp_path):
    """By hand: the pairs (1, 9) and (7, 3) are kept, and those returns deviate by √10."""
    returns, settings = (
        np.array([1, 9, 6, 6.5, 7, 3, -50, 0, 99]),
        {"ars.sigma": 0.1, "ars.step": 3},
    )
    (rows,), centre = generations(
        tmp_path, lambda _: returns, "ars", 1, members=9, settings=settings
    )
    np.testing.assert_allclose(rows[0:8:2] + rows[1:8:2], [2 * rows[8]] * 4, atol=1e-12)
    directions = (rows - START) / 0.1
    step = 3 / (2 * 10**0.5) * (-8 * directions[0] + 4 * directions[4])
    np.testing.assert_allclose(centre, START + step)


def test_pgpe_follows_the_formulas_of_its_papers(tmp_path):
    states = []

    def note(training):
        states.append(0.5 * training._algorithm.scales)

    settings = {"pgpe.sigma": 0.5, "pgpe.sigma_lr": 1.0}
    options = {"members": 6, "settings": settings, "callbacks": note}
    played, last = generations(tmp_path, bowl, "pgpe", 6, **options)
    centre, sigma, velocity, limit = START, np.full(4, 0.5), 0, 1 / 15
    clipped = []
    for rows, deviations in zip(played, states, strict=True):
        np.testing.assert_allclose(rows.mean(0), centre)
        ranks, offsets = bowl(rows).argsort().argsort() / 5 - 0.5, rows - centre
        gradient = ranks @ offsets
        velocity = 0.9 * velocity + limit / 2 * gradient / np.linalg.norm(gradient)
        velocity *= min(1, limit / np.linalg.norm(velocity))
        wanted = sigma + ranks @ ((offsets**2 - sigma**2) / sigma) / 6
        centre, sigma = centre + velocity, wanted.clip(0.8 * sigma, 1.2 * sigma)
        clipped += list(sigma != wanted)
        np.testing.assert_allclose(deviations, sigma)
    np.testing.assert_allclose(last, centre)
    assert any(clipped) and np.linalg.norm(velocity) == pytest.approx(limit)


@pytest.mark.slow
def test_pgpe_is_evotorchs_on_the_same_samples(tmp_path):
    pytest.importorskip("evotorch")
    from evotorch.distributions import SymmetricSeparableGaussian
    from evotorch.optimizers import ClipUp

    played, last = generations(tmp_path, bowl, "pgpe", 8, settings={"pgpe.sigma": 0.5})
    by_pairs = dict.fromkeys(("divide_mu_grad_by", "divide_sigma_grad_by"), "num_directions")
    first = {"mu": torch.tensor(START), "sigma": torch.full((4,), 0.5, dtype=torch.float64)}
    theirs = SymmetricSeparableGaussian(first | by_pairs)
    clip_up = ClipUp(solution_length=4, dtype=torch.float64, stepsize=1 / 30, max_speed=1 / 15)
    for rows in played:
        scored = torch.tensor(rows), torch.tensor(bowl(rows))
        slopes = theirs.compute_gradients(*scored, objective_sense="max", ranking_method="centered")
        rates = {"learning_rates": {"sigma": 0.1}, "optimizers": {"mu": clip_up}}
        theirs = theirs.update_parameters(slopes, **rates)
    np.testing.assert_allclose(last, theirs.mu, atol=1e-6)


@pytest.mark.parametrize(("algo", "radius"), [("cmaes", 4.5), ("pgpe", 4.5), ("ars", 1.5)])
def test_samples_lie_at_a_radius_that_does_not_grow_with_the_weights(tmp_path, algo, radius):
    (rows,), _ = generations(tmp_path, flat, algo, 1, start=np.zeros(5000))
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), radius, rtol=0.05)


@pytest.mark.parametrize("algo", ALL)
def test_nan_is_the_worst_and_a_tie_says_nothing(tmp_path, algo):
    def walled(rows):
        return np.where(rows[:, 0] > START[0], np.nan, -1000 + 1e-9 * rows[:, 1])

    assert generations(tmp_path / "wall", walled, algo, 1, members=200)[1][0] < START[0] - 0.01
    for name, fitness in {"flat": flat, "none": lambda rows: flat(rows) * np.nan}.items():
        np.testing.assert_array_equal(generations(tmp_path / name, fitness, algo, 2)[1], START)


@pytest.mark.parametrize("algo", ALL)
def test_it_learns_untuned_and_the_run_plays_its_centre_greedily(tmp_path, algo):
    run = forge.train(env=Cue, algo=algo, run=tmp_path, updates=16, workers=1, progress=False)
    params = saved(run)["params"]
    crowd = {"cmaes": 2, "pgpe": 8, "ars": 4}[algo]
    assert params.shape == (crowd * (4 + 17), 354) and (params == params[0]).all()
    assert run.config["algo"]["common_seeds"] and len(run.lineage) < 2 * len(params)
    assert forge.evaluate(run, env=Cue)["members"] == [1] * len(params)
    policy = forge.load_policy(run)
    assert {policy(np.array([0, 255], np.uint8)) for _ in range(30)} == {1}


def test_what_is_given_holds_over_the_defaults(tmp_path):
    def config(name, recipe=None, **options):
        options |= {"algo": "ars", "updates": 0, "workers": 1, "progress": False}
        run = forge.train(recipe, env=Cue, run=tmp_path / name, **options).config
        return run["NPOP"], run["run"]["worlds"], run["network"]["hidden"]

    (file := tmp_path / "own.toml").write_text("npop = 6\n[network]\nhidden = 4")
    assert config("members", members=10) == (10, 10, 16)
    assert config("worlds", settings={"run": {"Worlds": 12}}) == (12, 12, 16)
    assert config("file", file) == (6, 6, 4)
    assert config("recipe", "general") == (4, 32, 64)
    assert config("weights", weights=tmp_path / "recipe", members=4) == (4, 4, 64)


@pytest.mark.slow
def test_a_sweep_gives_each_algorithm_its_own_defaults(tmp_path):
    vary, settings = {"algo.name": ["ga", "cmaes"]}, {"env.dimensions": 20}
    options = {"env": bowl, "updates": 1, "jobs": 1, "progress": False}
    runs = forge.sweep(run=tmp_path, vary=vary, settings=settings, **options)["runs"]
    assert [forge.load_run(own["run"]).config["NPOP"] for own in runs] == [64, 12]


@pytest.mark.parametrize("algo", ALL)
def test_it_goes_on_from_the_best_centre(tmp_path, algo):
    def fading(rows):
        played.append(rows.mean(0))
        return bowl(rows) - 1e6 * len(played)

    played, settings = [], {f"{algo}.sigma": 0.5}
    run = optimise(tmp_path, fading, algo, 6, members=2000, settings=settings)
    resume(run, best=True, updates=7, env=fading)
    assert abs(played[6] - START).max() < 0.05 < abs(played[5] - START).max()


def test_a_strategy_of_your_own_gets_the_same_and_a_bad_centre_is_named(tmp_path):
    class Climb(Strategy):
        def ask(self):
            return self.mirrored(self.rng.normal(size=(self.config.NPOP // 2, len(self.centre))))

        def tell(self, rows, fitness):
            self.centre = rows[fitness.argmax()] * (1 if self.pantheon.tick < 3 else np.nan)

    played, centre = generations(tmp_path / "good", bowl, Climb, 2)
    assert len(played[1]) == 8 and (centre == played[1][bowl(played[1]).argmax()]).all()
    with pytest.raises(InputError, match=r"Climb\.centre must be finite"):
        optimise(tmp_path / "bad", bowl, Climb, 3)


def test_a_greedy_network_cannot_learn_by_gradients(tmp_path):
    with pytest.raises(InputError, match=r"network\.greedy=false"):
        train_toy(tmp_path, Noise, settings={"network.greedy": True})


@pytest.mark.parametrize(("factor", "constant"), [(1e-200, 0), (1e200, 0), (1, 1e10)])
@pytest.mark.parametrize(("algo", "updates"), [("cmaes", 55), ("ars", 3)])
def test_the_unit_of_fitness_and_a_constant_in_it_change_nothing(
    tmp_path, algo, updates, factor, constant
):
    def changed(rows):
        return factor * bowl(rows) + constant

    plain = generations(tmp_path / "plain", bowl, algo, updates)[1]
    assert generations(tmp_path / "other", changed, algo, updates)[1] == pytest.approx(plain, 0.01)
    assert not any(forge.load_run(tmp_path / "other").updates.get("restarts", []))
