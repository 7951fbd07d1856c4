"""CMA-ES, with restarts that double the population (Auger and Hansen, 2005)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forge.core import memory
from forge.core.settings import setting
from forge.ethyr.search.cma import CMA, ROUNDING, bytes_needed
from forge.ethyr.torch.evolve import ranking
from forge.ethyr.torch.save import exact
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.algorithms.strategy import Strategy
from forge.trinity.task import Spec, row_size

_RADIUS = 4.5
_LARGEST_FULL = 1000  # A full covariance takes about D² samples to learn.
_FLAT = 1e-12
_WIDENING = 1.25  # The factor on sigma, when a generation cannot be ranked
_MOST_NUMBERS = 2**24  # The most numbers that a generation's samples may hold after restarts


class CMAES(Strategy):
    """CMA-ES. After a restart, a generation takes several updates of `NPOP` samples."""

    class Settings(AlgorithmSettings):
        section = "cmaes"

        sigma: float | None = setting(
            None,
            "The initial standard deviation of each weight. By default, 4.5 / √D",
            low=1e-12,
            high=1e12,
        )
        covariance: str = setting(
            "auto",
            "`auto` is a full covariance for up to 1,000 weights, and a diagonal (`separable`) one "
            "for more",
            choices=("auto", "full", "separable"),
        )
        doublings: int = setting(
            9, "The first so many restarts each double the population", low=0, high=20
        )

        def first(self, size: int) -> tuple[float, bool]:
            """Return the first sigma, and whether the covariance is separable."""
            fits = self.covariance == "auto" and size <= _LARGEST_FULL
            return self.sigma or _RADIUS / size**0.5, not (fits or self.covariance == "full")

    settings: Settings
    logs = ("sigma", "restarts")
    widest = 0.0
    """The greatest range of fitness that a generation has had since the last restart."""
    outdated = False
    """Whether the task has changed since the fitness that it holds was measured."""

    @classmethod
    def check(cls, spec: Spec) -> None:
        super().check(spec)
        size = row_size(spec)
        needed = bytes_needed(size, spec.config.cmaes.first(size)[1])
        what = f"A full covariance of {size:,} weights"
        memory.check_fits(what, needed, "Set cmaes.covariance=separable.")

    def start(self, rows: np.ndarray) -> None:
        super().start(rows)
        self.restarts = 0
        self._begin()

    def _begin(self) -> None:
        sigma, separable = self.settings.first(len(self.centre))
        self.cma = CMA.within(self.net.bounds, self.centre, sigma, separable, self.net.task.dtype)
        self.widest = 0.0
        self.bests: list[float] = []
        self.samples: list[np.ndarray] = []
        self.fitness: list[np.ndarray] = []

    def ask(self) -> np.ndarray:
        if self.settings.first(len(self.centre)) != (self.cma.first_sigma, self.cma.axes is None):
            self._begin()  # A resume or a callback has changed those settings.
        if self.outdated:
            if self.fitness:  # A generation that takes several updates ends early.
                self._learn(np.concatenate(self.samples), np.concatenate(self.fitness))
            self.bests, self.widest, self.outdated = [], 0.0, False
        if not self.samples:
            self.began = self.pantheon.tick
        self.samples.append(self.cma.sample(self.config.NPOP, self.rng))
        return self.net.bounds.fold(self.samples[-1])

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        self.fitness.append(fitness)
        batches = min(2 ** min(self.restarts, self.settings.doublings), _MOST_NUMBERS // rows.size)
        if len(self.fitness) >= batches:
            self._learn(np.concatenate(self.samples), np.concatenate(self.fitness))
        self.pantheon.quill.row |= {"sigma": self.cma.sigma, "restarts": self.restarts}

    def _learn(self, samples: np.ndarray, fitness: np.ndarray) -> None:
        self.samples, self.fitness, order = [], [], ranking(fitness, self.rng)
        best, worst = fitness[order[[0, -1]]]
        if np.isnan(best) or best == worst:
            self.cma.sigma *= _WIDENING
        else:
            self.cma.update(samples[order])
            self.centre = self.net.bounds.fold(self.cma.mean)
        patience = 10 + 30 * len(self.centre) // len(samples)
        self.bests = [*self.bests[1 - patience :], float(best)]
        self.widest = float(np.fmax(self.widest, best - np.fmin.reduce(fitness)))
        # A large constant in the fitness must not make real progress look like none.
        tolerance = max(_FLAT * min(abs(best), self.widest), ROUNDING * abs(best))
        flat = len(self.bests) == patience and np.ptp(self.bests) <= tolerance
        if flat or self.cma.exhausted:
            self.restarts += 1
            self._begin()

    def forget_scores(self) -> None:
        self.outdated = True

    def _generation_began(self) -> int:
        has_asked = len(self.samples) > len(self.fitness)  # False while elites play again.
        return self.began if has_asked else self.pantheon.tick

    def _kept(self) -> dict[str, Any]:
        return super()._kept() | {"cma": vars(self.cma)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.cma = CMA(**exact.thaw(state["cma"]))
