"""PGPE with mirrored samples (Sehnke et al., 2010), stepped by ClipUp (Toklu et al., 2020)."""

import numpy as np

from forge.core.settings import setting
from forge.ethyr.torch.evolve import centred_ranks
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.algorithms.strategy import Strategy

RADIUS = 4.5
_RADIUS_IN_STEPS = 15
_LARGEST_CHANGE = 0.2  # The largest relative change of a deviation in one generation


class PGPE(Strategy):
    """PGPE. It learns a standard deviation for each weight, as a multiple of `pgpe.sigma`."""

    class Settings(AlgorithmSettings):
        section = "pgpe"

        sigma: float | None = setting(
            None,
            "The initial standard deviation of each weight. By default, 4.5 / √D",
            low=1e-12,
            high=1e6,
        )
        max_speed: float | None = setting(
            None,
            "The longest step that the centre may take. By default, sigma √D / 15",
            low=0,
            high=1e6,
        )
        step: float = setting(
            0.5, "Each gradient is scaled to this share of `max_speed`", low=0, high=1
        )
        momentum: float = setting(
            0.9, "The share of the last step that is carried into the next", low=0, high=1
        )
        sigma_lr: float = setting(
            0.1, "The learning rate of the standard deviations", low=0, high=1e6
        )

    settings: Settings
    crowd = 4

    def start(self, rows: np.ndarray) -> None:
        super().start(rows)
        self.velocity, self.scales = np.zeros_like(self.centre), np.ones_like(self.centre)

    @property
    def sigma(self) -> float:
        return self.settings.sigma or RADIUS / len(self.centre) ** 0.5

    def ask(self) -> np.ndarray:
        return self._noisy_pairs(self.sigma * self.scales)

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        paired = len(fitness) // 2 * 2
        plus, minus = centred_ranks(fitness[:paired]).reshape(-1, 2).T / paired
        ascent, squares = self._sum_of_directions(np.stack([plus - minus, plus + minus]))
        self._clip_up(self.scales * ascent)
        # The gradient for a deviation weighs each square less 1, but centred ranks sum to 0.
        change = self.settings.sigma_lr * squares
        self.scales = self.scales * (1 + change.clip(-_LARGEST_CHANGE, _LARGEST_CHANGE))

    def _clip_up(self, gradient: np.ndarray) -> None:
        """Step the centre in the gradient's direction. A zero gradient leaves it in place."""
        pgpe, limit = self.settings, self.settings.max_speed
        if limit is None:
            limit = self.sigma * len(self.centre) ** 0.5 / _RADIUS_IN_STEPS
        if not (length := np.linalg.norm(gradient)):
            return
        self.velocity = pgpe.momentum * self.velocity + pgpe.step * limit * gradient / length
        if (speed := np.linalg.norm(self.velocity)) > limit:
            self.velocity *= limit / speed
        self.centre = self.net.bounds.stepped(self.centre, self.centre + self.velocity)
