"""The archive, its cells and CMA-MAE's thresholds, with pyribs as the oracle."""

import numpy as np
import pytest

from forge import InputError
from forge.ethyr.search.archive import NO_CELL, Archive
from forge.ethyr.search.cells import Grid, Voronoi
from forge.ethyr.search.thresholds import Thresholds

LOW, HIGH, SHAPE = [-1.0, 0.0, 2.0], [1.0, 2.0, 4.0], [3, 4, 5]
RANGES = list(zip(LOW, HIGH, strict=True))


def batches():
    """Several rows fall in one cell, and some outside the bounds."""
    rng = np.random.default_rng(0)
    for _ in range(3):
        yield rng.normal(size=(50, 4)), rng.normal(size=50), rng.normal([0, 1, 3], 0.6, (50, 3))


def line(cells=4):
    return Archive(Grid([0], [cells], [cells]), 1, float)


def add(archive, rows, fitness, measures, update=0):
    rows, measures = np.array(rows, float)[:, None], np.array(measures, float)[:, None]
    return archive.add(rows, np.array(fitness, float), measures, update)


@pytest.mark.parametrize("kind", ["grid", "cvt"])
def test_it_keeps_the_elites_that_pyribs_keeps(kind, ribs):
    same = {"solution_dim": 4, "ranges": RANGES, "qd_score_offset": -3}
    if kind == "grid":
        cells, theirs = Grid(LOW, HIGH, SHAPE), ribs.archives.GridArchive(dims=SHAPE, **same)
    else:
        cells = Voronoi(LOW, HIGH, np.random.default_rng(1).uniform(LOW, HIGH, (60, 3)))
        theirs = ribs.archives.CVTArchive(centroids=cells.centroids, **same)
    ours = Archive(cells, 4, float)
    for rows, fitness, measures in batches():
        measures = measures if kind == "grid" else measures.clip(LOW, HIGH)
        offer = ours.add(rows, fitness, measures)
        theirs.add(rows, fitness, measures)
        assert offer.cells.tolist() == theirs.index_of(measures).tolist()
    elites = theirs.data(return_type="pandas").sort_values("index")
    assert ours.filled.tolist() == elites["index"].tolist() and 30 < len(elites) < 60
    for own, name in [("rows", "solution"), ("fitness", "objective"), ("measures", "measures")]:
        assert np.array_equal(getattr(ours, own)[ours.filled], elites.get_field(name))
    stats = theirs.stats
    expected = [stats.num_elites, stats.coverage, stats.qd_score, stats.obj_max]
    assert list(ours.statistics(-3).values()) == pytest.approx(np.array(expected))


@pytest.mark.parametrize("rate", [0, 0.1, 1])
def test_thresholds_rise_as_in_pyribs(rate, ribs):
    soft = {"learning_rate": rate, "threshold_min": -0.5}
    theirs = ribs.archives.GridArchive(solution_dim=4, dims=SHAPE, ranges=RANGES, **soft)
    grid, thresholds = Grid(LOW, HIGH, SHAPE), Thresholds.at_floor(60)
    for rows, fitness, measures in batches():
        margins = thresholds.anneal(grid.find(measures), fitness, rate, -0.5)
        assert margins == pytest.approx(theirs.add(rows, fitness, measures)["value"])
    heights = thresholds.earned - 0.5 * thresholds.floor_weights
    assert heights[theirs.data("index")] == pytest.approx(theirs.data("threshold"))


def test_a_boundary_belongs_to_the_cell_above_and_the_far_outside_to_the_edge():
    measures = np.array([[0.1], [0.3], [0.7], [1.0], [-1e308], [1e308]])
    assert Grid([0], [1], [10]).find(measures).tolist() == [1, 3, 7, 9, 0, 9]


def test_a_tessellation_has_even_cells_whatever_the_units():
    rng, low, high = np.random.default_rng(0), [0, -1000], [1, 1000]
    cells = Voronoi.even(low, high, 25, rng)
    sizes = np.bincount(cells.find(rng.uniform(low, high, (50_000, 2))), minlength=25)
    assert 1300 < sizes.min() <= sizes.max() < 2700
    assert len(set(cells.find(np.linspace([0, 0], [1, 0], 50)))) >= 4


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_never_enters_and_moves_no_threshold(bad):
    archive, thresholds = line(), Thresholds.at_floor(4)
    offer = add(archive, [1, 2, 3], [bad, 9, 1], [0, bad, 2])
    assert offer.cells.tolist() == [NO_CELL, NO_CELL, 2] and archive.filled.tolist() == [2]
    assert np.isnan(thresholds.anneal(offer.cells, offer.fitness, 0.5, 0)[:2]).all()
    assert thresholds.earned.tolist() == [0, 0, 0.5, 0]
    archive.revise(np.array([2]), np.array([bad]), np.array([[2.0]]))
    assert archive.fitness[2] == 1 and archive.times[2] == 1


def test_a_tie_leaves_the_elite_and_sampling_is_uniform():
    archive, rng = line(), np.random.default_rng(0)
    with pytest.raises(InputError, match="archive is empty"):
        archive.sample(1, rng)
    add(archive, [1, 2], [0, 100], [0, 3])
    assert add(archive, [5], [0], [0]).entered.tolist() == [False]
    drawn = archive.sample(2000, rng)
    assert set(drawn.flat) == {1, 2} and drawn.mean() == pytest.approx(1.5, abs=0.05)


def test_measuring_again_averages_and_an_elite_that_moves_must_win_its_new_cell():
    archive = line()
    for update, cell in enumerate([2, 0, 1, 3]):
        add(archive, [cell], [10 + cell], [cell + 0.5], update)
    assert archive.longest_unmeasured(6).tolist() == [2, 0, 1, 3, 2, 0]
    cells, fitness = np.array([0, 0, 1, 2]), np.array([1.0, 4, 29, 2])
    archive.revise(cells, fitness, np.array([[0.5], [0.8], [5.5], [4.5]]), 9)
    assert archive.filled.tolist() == [0, 3]  # 1 beat 3, and 2 lost to it.
    assert archive.rows[[0, 3], 0].tolist() == [0, 1] and archive.times[[0, 3]].tolist() == [3, 2]
    assert archive.fitness[[0, 3]] == pytest.approx([5, 20])
    assert archive.measures[[0, 3], 0] == pytest.approx([0.6, 3.5])
