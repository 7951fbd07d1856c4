"""CMA-MAE's soft archive (Fontaine and Nikolaidis, 2023): what a row must beat in each cell."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from forge.ethyr.search.archive import NO_CELL

_HEADROOM = 0.1  # Of the range of fitness, so that even the worst row gains by finding a new cell.


@dataclass(eq=False)
class Thresholds:
    """Each is a moving average of the fitness that has beaten it, which starts from a floor.

    The floor's part is kept apart from the rest, so that the floor can move when lower fitness
    turns up. `vars(thresholds)` is plain data, and `Thresholds(**that)` goes on.
    """

    floor_weights: np.ndarray
    """By cell, the weight that the floor still has in the average. It is 1 until a row beats it."""
    earned: np.ndarray
    """By cell, the rest of the average."""
    lowest: float = np.inf
    """The lowest fitness of a row that came to a cell whose threshold was still the floor."""
    highest: float = -np.inf

    @classmethod
    def at_floor(cls, cells: int) -> Self:
        return cls(np.ones(cells), np.zeros(cells))

    def floor(self, offset: float | None) -> float:
        """`offset`, if any row has beaten it. Otherwise a little below the lowest fitness."""
        if offset is not None and offset < self.highest:
            return offset
        return self.lowest - _HEADROOM * (self.highest - self.lowest or abs(self.lowest) or 1)

    def anneal(
        self, cells: np.ndarray, fitness: np.ndarray, rate: float, offset: float | None = None
    ) -> np.ndarray:
        """Raise the thresholds. Returns each row's margin over its own, or NaN if it has no cell.

        Each row that beats one moves it by the share `rate` of the way to the mean of all that
        did, so their order does not matter.
        """
        margins, placed = np.full(len(cells), np.nan), cells != NO_CELL
        if not placed.any():
            return margins
        cells, fitness = cells[placed], fitness[placed]
        weights = self.floor_weights[cells]
        self.lowest = float(fitness[weights == 1].min(initial=self.lowest))
        self.highest = float(fitness.max(initial=self.highest))
        margins[placed] = own = fitness - self.earned[cells] - weights * self.floor(offset)

        raised, which = np.unique(cells[own > 0], return_inverse=True)
        counts = np.bincount(which)
        means, kept = np.bincount(which, fitness[own > 0]) / counts, (1 - rate) ** counts
        self.floor_weights[raised] *= kept
        self.earned[raised] = kept * self.earned[raised] + (1 - kept) * means
        return margins

    def rebase(self, elites: np.ndarray) -> None:
        """Forget all fitness but that of the `elites`, by cell, where NaN is an empty cell.

        Each threshold stays the same share of the way from the floor to its cell's fitness, so
        the search still prefers the cells that it has seen least.
        """
        empty = np.isnan(elites)
        self.floor_weights[empty] = 1
        self.earned = np.where(empty, 0, (1 - self.floor_weights) * elites)
        self.lowest = float(elites[~empty].min(initial=np.inf))
        self.highest = float(elites[~empty].max(initial=-np.inf))
