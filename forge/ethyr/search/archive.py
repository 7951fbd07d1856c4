"""An archive of elites (Mouret and Clune, 2015). It knows nothing of what fills it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from forge.core.errors import InputError
from forge.ethyr.search.cells import Grid, Voronoi

NO_CELL = -1
_BY_CELL = ("rows", "fitness", "measures", "times", "updates")


class Offer(NamedTuple):
    """A named tuple that says what became of the rows that were offered to an archive.

    Attributes:
        fitness: Each row's fitness.
        measures: Each row's measures.
        cells: Each row's cell, or -1 if its fitness or a measure is not finite.
        entered: Whether each row became its cell's elite.
    """

    fitness: np.ndarray
    measures: np.ndarray
    cells: np.ndarray  # NO_CELL where the fitness or a measure is not finite
    entered: np.ndarray


class Archive:
    """The fittest row of `size` weights that has been seen in each cell. Arrays are by cell."""

    def __init__(self, cells: Grid | Voronoi, size: int, dtype: Any = np.float32) -> None:
        self.cells = cells
        self.rows = np.zeros((cells.count, size), dtype)
        self.fitness = np.full(cells.count, np.nan)
        """NaN in an empty cell."""
        self.measures = np.zeros((cells.count, len(cells.low)))
        self.times, self.updates = np.zeros((2, cells.count), np.int64)
        """How often each elite has been measured, and in which update last."""
        self.lowest = np.inf
        """The lowest fitness that any elite has had."""

    @property
    def filled(self) -> np.ndarray:
        """The cells that hold an elite, in order."""
        return np.flatnonzero(self.fitness == self.fitness)

    def add(
        self,
        rows: np.ndarray,
        fitness: np.ndarray,
        measures: np.ndarray,
        update: int = 0,
        times: np.ndarray | int = 1,
    ) -> Offer:
        """The fittest of the `rows` in each cell takes it, if it is fitter than the elite there."""
        cells = np.full(len(rows), NO_CELL)
        known = _known(fitness, measures)
        cells[known] = self.cells.find(measures[known])
        better = known[~(fitness[known] <= self.fitness[cells[known]])]
        better = better[np.argsort(-fitness[better], kind="stable")]
        taken, first = np.unique(cells[better], return_index=True)
        winners, entered = better[first], np.zeros(len(rows), bool)
        entered[winners] = True
        self.rows[taken], self.fitness[taken] = rows[winners], fitness[winners]
        self.measures[taken], self.updates[taken] = measures[winners], update
        self.times[taken] = times if isinstance(times, int) else times[winners]
        self.lowest = float(fitness[winners].min(initial=self.lowest))
        return Offer(fitness, measures, cells, entered)

    def clear(self) -> None:
        self.fitness[:], self.lowest = np.nan, np.inf

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the rows of `count` elites, drawn by `rng` uniformly and with replacement."""
        if not len(filled := self.filled):
            raise InputError("The archive is empty, so there is no elite to sample.")
        return self.rows.take(filled[rng.integers(len(filled), size=count)], 0)

    def longest_unmeasured(self, count: int) -> np.ndarray:
        """`count` cells. If there are fewer elites, they are repeated."""
        filled = self.filled
        return np.resize(filled[np.argsort(self.updates[filled], kind="stable")], count)

    def revise(
        self, cells: np.ndarray, fitness: np.ndarray, measures: np.ndarray, update: int = 0
    ) -> None:
        """Average new measurements of the elites in `cells` with their earlier ones.

        One whose measures now lie in another cell leaves its own, and must win that one.
        """
        self.updates[cells] = update
        known = _known(fitness, measures)
        revised, which = np.unique(cells[known], return_inverse=True)
        means = np.column_stack([self.fitness[revised], self.measures[revised]])
        times = self.times[revised] + np.bincount(which)
        # As steps from the mean, so that a measurement without noise changes nothing.
        steps = np.column_stack([fitness[known], measures[known]]) - means[which]
        np.add.at(means, which, steps / times[which, None])
        self.fitness[revised] = np.nan
        self.add(self.rows[revised], means[:, 0], means[:, 1:], update, times)

    def statistics(self, offset: float | None = None) -> dict[str, float]:
        """The QD score is the sum of the elites' fitness above `offset` (Pugh et al., 2016).

        By default the offset is 0, or the lowest fitness that an elite has had if that is
        negative. A new elite then never lowers the score.
        """
        fitness = self.fitness[self.filled]
        offset = min(self.lowest, 0.0) if offset is None else offset
        return {
            "elites": len(fitness),
            "coverage": len(fitness) / self.cells.count,
            "qd_score": float((fitness - offset).sum()),
            "best_fitness": float(fitness.max()) if len(fitness) else np.nan,
        }

    def state_dict(self) -> dict[str, Any]:
        filled = self.filled
        by_cell = {name: getattr(self, name)[filled] for name in _BY_CELL}
        return {"cells": filled, **by_cell, "lowest": self.lowest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.clear()
        for name in _BY_CELL:
            getattr(self, name)[state["cells"]] = state[name]
        self.lowest = float(state["fitness"].min(initial=state["lowest"]))


def _known(fitness: np.ndarray, measures: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.isfinite(fitness) & np.isfinite(measures).all(1))
