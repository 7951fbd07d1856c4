"""A genetic algorithm on the weights, after Such et al. (2017)."""

import numpy as np

from forge.blade.env import NOBODY
from forge.core.errors import InputError
from forge.ethyr.torch.evolve import ranking
from forge.trinity.algorithms.base import Algorithm
from forge.trinity.task import Task


class GeneticAlgorithm(Algorithm):
    """No score is remembered: elites play again in each generation, so luck does not last."""

    ranks_members = True

    @classmethod
    def check(cls, task: Task) -> None:
        super().check(task)
        if (elites := task.config.ga.elites) >= task.config.NPOP:
            raise InputError(f"ga.elites is {elites}, which leaves no member to replace.")

    def update(self) -> None:
        ga = self.config.ga
        fitness, reports = self.compete()
        self.pantheon.step(reports)
        if self.rolled_back or np.isnan(fitness).all():
            return

        ranked = ranking(fitness, self.rng)
        fit = ranked[~np.isnan(fitness[ranked])]
        children = np.sort(ranked[min(ga.elites, len(fit)) :])
        parents, mates = (self._select(fit, len(children)) for _ in range(2))
        mated = (self.rng.random(len(children)) < ga.crossover) & (mates != parents)
        self.net.breed(parents, children, sigma=ga.sigma, mates=np.where(mated, mates, NOBODY))

    def _select(self, ranked: np.ndarray, count: int) -> np.ndarray:
        ga = self.config.ga
        if ga.selection == "tournament":
            return ranked[self.rng.integers(len(ranked), size=(count, ga.tournament)).min(1)]
        return self.rng.choice(ranked[: max(round(ga.parents * len(ranked)), 1)], count)
