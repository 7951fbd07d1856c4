"""Searches that sample around one centre."""

import numpy as np
import torch

from forge.core import noise
from forge.ethyr.torch.evolve import Samples, Spread, diversity
from forge.trinity.algorithms.search import Search
from forge.trinity.population.rows import checked_rows
from forge.trinity.sword import Report


class Strategy(Search):
    """A search around one row of weights, `self.centre`, which your `tell` moves.

    Between updates all members hold the centre. The rows from `ask` are played and not kept. The
    arguments are as for `Algorithm`.
    """

    centred = True
    centre: np.ndarray
    """`[D]`, in float64."""
    crowd = 1

    def start(self, rows: np.ndarray) -> None:
        """Set the centre to the best of `rows`. An override should call this first."""
        self.centre = rows[self._gather_at_champion()].astype(float)

    def update(self) -> None:
        first, dtype = self.net.first_row.numpy(force=True), self.net.task.dtype
        if self._has_started and (first != np.asarray(self.centre, dtype)).any():
            self._has_started = False  # A rollback or a callback has changed the weights.
        super().update()
        name = f"{type(self).__name__}.centre"
        centre = checked_rows([self.centre], first.size, name, 1, dtype)
        if bounds := self.net.bounds:
            self.centre = (centre := bounds.clip(centre))[0]
        self.net.move_centre(torch.from_numpy(centre))

    def _hand_out(self, rows: np.ndarray) -> Samples:
        return Samples(rows)

    def compete(self, perturbation: Spread | None = None) -> tuple[np.ndarray, list[Report]]:
        fitness, reports = super().compete(perturbation)
        if isinstance(perturbation, Samples):
            reports[0].info["statistics"] = {
                "diversity": diversity(torch.from_numpy(perturbation.rows))
            }
        return fitness, reports

    def _noisy_pairs(self, sigma: float | np.ndarray) -> np.ndarray:
        """`mirrored`, for Gaussian offsets. Their directions follow from `self._seed`."""
        self._seed, centre = noise.draw_seed(self.rng), self.centre.astype(self.net.task.dtype)
        rows = noise.mirrored(centre, sigma, self._seed, self.config.NPOP)
        return self.net.bounds.stepped(centre, rows)

    def _sum_of_directions(self, weights: np.ndarray) -> np.ndarray:
        """`noise.sum_of_directions`, for the latest `_noisy_pairs`."""
        sums = noise.sum_of_directions(self._seed, weights, len(self.centre), self.net.task.dtype)
        return sums.astype(float)

    def mirrored(self, offsets: np.ndarray) -> np.ndarray:
        """Return the centre plus and minus each of `offsets[NPOP // 2, D]`, as rows 2i and 2i + 1.

        If `NPOP` is odd, the last row is the centre.
        """
        rows = np.empty((self.config.NPOP, len(self.centre)))
        rows[-1] = self.centre
        np.add(self.centre, offsets, out=rows[0 : 2 * len(offsets) : 2])
        np.subtract(self.centre, offsets, out=rows[1 : 2 * len(offsets) : 2])
        return rows
