"""A genetic algorithm on the weights, after Such et al. (2017)."""

from collections.abc import Iterator

import numpy as np

from forge.blade.env import NOBODY
from forge.core.errors import InputError
from forge.core.settings import setting
from forge.ethyr.torch.evolve import ranking
from forge.trinity.algorithms.search import Search
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.config import OWN
from forge.trinity.config.uses import Needs, Use
from forge.trinity.task import Spec


class GeneticAlgorithm(Search):
    """Elites play again in each generation, so a score that noise inflated does not last."""

    class Settings(AlgorithmSettings):
        section = "ga"

        sigma: float = setting(
            0.1, "The standard deviation of the mutation of each weight", low=0, high=1e6
        )
        selection: str = setting(
            "truncation", "How parents are chosen", choices=("truncation", "tournament")
        )
        parents: float = setting(
            0.25,
            "With `truncation`: the fittest share of the members, which become parents",
            low=0,
            high=1,
        )
        tournament: int = setting(
            3,
            "With `tournament`: each parent is the fittest of this many random members",
            low=1,
            high=65536,
        )
        crossover: float = setting(0.0, "Share of children that have two parents", low=0, high=1)
        elites: int = setting(1, "How many members of the highest rank survive unchanged", low=0)

    settings: Settings
    crowd = 4

    @classmethod
    def check(cls, spec: Spec) -> None:
        super().check(spec)
        name, ga = cls._own_settings(spec)
        if ga.elites >= spec.config.NPOP:
            raise InputError(f"{name}.elites is {ga.elites}, which leaves no member to replace.")

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        yield from super().settings_read(spec)
        name, ga = cls._own_settings(spec)
        reason = f"{name}.selection is {ga.selection}"
        yield Needs(f"{name}.parents", ga.selection == "truncation", reason)
        yield Needs(f"{name}.tournament", ga.selection == "tournament", reason)

    @classmethod
    def _own_settings(cls, spec: Spec) -> tuple[str, Settings]:
        """The name and the values of its section, which is another in a subclass."""
        name = cls.Settings.section if cls.Settings.section != OWN else "ga"
        return name, getattr(spec.config, name)

    def ask(self) -> np.ndarray:
        return self.net.model

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        ga = self.settings
        if np.isnan(fitness).all():
            return

        ranked = ranking(fitness, self.rng)
        fit = ranked[~np.isnan(fitness[ranked])]
        children = np.sort(ranked[min(ga.elites, len(fit)) :])
        parents, mates = (self._select(fit, len(children)) for _ in range(2))
        mated = (self.rng.random(len(children)) < ga.crossover) & (mates != parents)
        self.net.breed(parents, children, sigma=ga.sigma, mates=np.where(mated, mates, NOBODY))

    def _select(self, ranked: np.ndarray, count: int) -> np.ndarray:
        ga = self.settings
        if ga.selection == "tournament":
            return ranked[self.rng.integers(len(ranked), size=(count, ga.tournament)).min(1)]
        return self.rng.choice(ranked[: max(round(ga.parents * len(ranked)), 1)], count)
