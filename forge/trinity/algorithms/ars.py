"""Augmented random search (Mania et al., 2018). With the run's normaliser, it is their V2-t."""

import numpy as np

from forge.core.settings import setting
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.algorithms.strategy import Strategy

_RADIUS = 1.5


class AugmentedRandomSearch(Strategy):
    class Settings(AlgorithmSettings):
        section = "ars"

        sigma: float | None = setting(
            None,
            "The standard deviation of the noise on each weight. By default, 1.5 / √D",
            low=1e-12,
            high=1e6,
        )
        step: float | None = setting(
            None, "The step size. By default, half of `sigma`", low=0, high=1e6
        )
        top: float = setting(
            0.5,
            "The share of the directions, best first, that a step is computed from",
            low=0,
            high=1,
        )

    settings: Settings
    crowd = 2

    @property
    def sigma(self) -> float:
        return self.settings.sigma or _RADIUS / len(self.centre) ** 0.5

    def ask(self) -> np.ndarray:
        return self._noisy_pairs(self.sigma)

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        ars = self.settings
        if np.isnan(fitness).all():
            return
        worst, best = np.nanmin(fitness), np.nanmax(fitness)
        returns = np.where(np.isnan(fitness), worst - (best - worst or abs(worst) + 1), fitness)
        # Scaling by a power of two is exact, and keeps the squares from overflowing.
        returns = np.ldexp(returns, -np.frexp(np.abs(returns).max())[1])
        pairs = returns[: len(returns) // 2 * 2].reshape(-1, 2)
        kept = np.argsort(-pairs.max(1), kind="stable")[: max(round(ars.top * len(pairs)), 1)]
        if (spread := pairs[kept].std()) > 0:
            derivatives = np.zeros(len(pairs))
            derivatives[kept] = (pairs[kept, 0] - pairs[kept, 1]) / (len(kept) * spread)
            step = self.sigma / 2 if ars.step is None else ars.step
            moved = self.centre + step * self._sum_of_directions(derivatives)
            self.centre = self.net.bounds.stepped(self.centre, moved)
