"""CMA-ES against the package `cma`, on the same samples."""

import copy

import numpy as np
import pytest

from forge.ethyr.search.cma import CMA, default_population, rates

cma = pytest.importorskip("cma")

SIZE = 20


def oracle(start, sigma, **options):
    quiet = {"seed": 1, "verbose": -9, "CMA_mirrors": 0, "updatecovwait": 0}
    theirs = cma.CMAEvolutionStrategy(start, sigma, quiet | options)
    if np.ndim(theirs.sm.C) == 2:  # It starts a hair away from the identity.
        theirs.sm.C[:], theirs.sm.D[:] = np.eye(len(start)), 1
    # Its rates for sigma are newer. These are the tutorial's, for 20 numbers and 12 samples.
    theirs.adapt_sigma.initialize(theirs)
    theirs.adapt_sigma.cs, theirs.adapt_sigma.damps = 5.729459 / 28.729459, 1.199428
    return theirs


def diagonal_oracle(start, sigma):
    """Its own separable mode adapts a scaling apart from the covariance, by another rule."""
    theirs = oracle(start, sigma, CMA_sampler=cma.sampler.GaussDiagonalSampler)
    theirs.sp.cc = theirs.sp.cc_sep
    theirs.sm.parameters = lambda **_: {"c1": theirs.sp.c1_sep, "cmu": theirs.sp.cmu_sep}
    theirs.sp.weights = cma.recombination_weights.RecombinationWeights(theirs.popsize)
    theirs.sp.weights.finalize_negative_weights(SIZE, theirs.sp.c1_sep, theirs.sp.cmu_sep)
    return theirs


@pytest.mark.parametrize("kind", ["active", "passive", "separable"])
def test_every_generation_is_that_of_cma(kind):
    start, separable = np.linspace(-0.1, 0.1, SIZE), kind == "separable"
    ours = CMA.around(start, 0.3, separable=separable, active=kind != "passive")
    theirs = (
        diagonal_oracle(start, 0.3) if separable else oracle(start, 0.3, CMA_active=ours.active)
    )
    assert theirs.popsize == default_population(SIZE)
    for _ in range(25):
        samples = theirs.ask()
        costs = [cma.ff.rosen(sample) for sample in samples]
        if separable:  # It would measure the steps after it has begun to change the diagonal.
            theirs.sm.norm = lambda step, old=theirs.sm.C**0.5: np.linalg.norm(step / old)
        theirs.tell(samples, costs)
        ours.update(np.array(samples)[np.argsort(costs)])
        ours.decompose()

        np.testing.assert_allclose(ours.mean, theirs.mean, atol=1e-12)
        np.testing.assert_allclose(ours.covariance, theirs.sm.C, atol=1e-7)
        np.testing.assert_allclose(ours.covariance_path, theirs.pc, atol=1e-7)
        np.testing.assert_allclose(ours.sigma_path, theirs.adapt_sigma.ps, atol=1e-7)
        # The two have slightly different series for the length of a normal vector.
        assert ours.sigma == pytest.approx(theirs.sigma, rel=2e-5)
        ours.sigma = theirs.sigma


@pytest.mark.parametrize(("size", "population"), [(2, 6), (5, 9), (10, 100), (100, 36), (3, 400)])
def test_the_rates_are_those_of_cma(size, population):
    ours, theirs = rates(size, population, False, True), oracle([0] * size, 1, popsize=population)
    np.testing.assert_allclose(ours.weights, theirs.sp.weights, atol=1e-12)
    assert (ours.c_c, ours.c_1, ours.c_mu) == pytest.approx(
        (theirs.sp.cc, theirs.sp.c1, theirs.sp.cmu)
    )


def test_a_large_population_damps_sigma_as_in_the_tutorial():
    """`cma` has since left the tutorial here. By hand, from a `mu_eff` of 26.9667."""
    ours = rates(10, 100, False, True)
    assert (ours.c_sigma, ours.d_sigma) == pytest.approx((0.69023, 2.76308), abs=1e-5)


@pytest.mark.parametrize(("length", "steady"), [(1.48, True), (1.51, False)])
def test_a_long_first_step_stalls_the_path(length, steady):
    """The bound is 1.4 + 2 / 21 expected lengths, and one of those is 4.4168."""
    search, r = CMA.around(np.zeros(SIZE), 1.0, active=False), rates(SIZE, 12, False, False)
    search.update(np.tile(np.eye(SIZE)[0] * length * 4.4168 / r.mu_eff**0.5, (12, 1)))
    assert search.covariance_path.any() == steady
    returned = 0 if steady else r.c_1 * r.c_c * (2 - r.c_c)
    assert search.covariance[1, 1] == pytest.approx(1 - r.c_1 - r.c_mu + returned, abs=1e-12)


@pytest.mark.parametrize("covariance", [[[4, 1, 0], [1, 2, -1], [0, -1, 3]], [4, 0.25, 1]])
def test_samples_have_its_mean_and_covariance(covariance):
    search = CMA.around(np.arange(3), 0.5, separable=np.ndim(covariance) == 1)
    search.covariance = np.array(covariance, float)
    search.decompose()
    samples = search.sample(100_000, np.random.default_rng(0))
    full = np.diag(covariance) if search.axes is None else search.covariance
    np.testing.assert_allclose(samples.mean(0), np.arange(3), atol=0.02)
    np.testing.assert_allclose(np.cov(samples.T), full / 4, atol=0.02)


def minimise(search, function, generations, rng):
    for _ in range(generations):
        samples = search.sample(10, rng)
        search.update(samples[np.argsort(function(samples))])
        if search.exhausted:
            break
    return search


def test_it_learns_a_rotated_ellipsoid_and_then_stops():
    rng = np.random.default_rng(0)
    matrix = np.linalg.qr(rng.normal(size=(8, 8)))[0] * np.logspace(0, 3, 8)
    search = CMA.around(np.zeros(8), 0.5)
    minimise(search, lambda rows: np.square((rows - 1) @ matrix).sum(1), 2000, rng)
    assert 200 < search.generation < 500
    np.testing.assert_allclose(search.mean, 1, atol=1e-6)


def test_it_stops_on_a_slope_without_end():
    search = CMA.around(np.zeros(4), 1.0)
    minimise(search, lambda rows: rows[:, 0], 1000, np.random.default_rng(0))
    assert search.exhausted and np.isfinite(search.mean).all()


def test_its_attributes_are_all_its_state():
    def cost(rows):
        return np.square(rows).sum(1)

    first = minimise(CMA.around(np.ones(30), 0.5), cost, 7, np.random.default_rng(0))
    assert first.drift > 0
    second = CMA(**copy.deepcopy(vars(first)))
    for search in (first, second):
        minimise(search, cost, 9, np.random.default_rng(1))
    np.testing.assert_equal(vars(first), vars(second))


def generations_to_solve(search, cost, seed, most=3000):
    """It must never be exhausted on the way, and its covariance must stay positive definite."""
    rng, count = np.random.default_rng(seed), default_population(len(search.mean))
    while search.generation < most:
        costs = cost(samples := search.sample(count, rng))
        search.update(samples[np.argsort(costs)])
        assert not search.exhausted
        assert search.axes is None or np.linalg.eigvalsh(search.covariance).min() > 0
        if costs.min() < 1e-8:
            break
    return search.generation


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_in_few_dimensions_it_needs_about_as_many_generations_as_cma(size):
    def cost(rows):
        return np.square(np.cumsum(rows - 1, -1)) @ np.logspace(0, 4, size)

    def theirs(seed):
        options = {"seed": seed + 1, "verbose": -9, "ftarget": 1e-8}
        return cma.fmin2(cost, np.zeros(size), 0.5, options)[1].countiter

    ours = [generations_to_solve(CMA.around(np.zeros(size), 0.5), cost, n) for n in range(9)]
    assert np.median(ours) < 1.4 * np.median([theirs(seed) for seed in range(3)])


@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.parametrize("target", [[1e9, 1e4, 1, 0.1], [1e-14, 1, 1e-7], [1e15]])
def test_it_finds_numbers_of_any_size_without_a_restart(target, separable):
    search = CMA.around(np.zeros(len(target)), 1.0, separable=separable, dtype=float)
    assert generations_to_solve(search, lambda rows: np.square(rows / target - 1).sum(1), 0) < 1000
