"""Novelty search (Lehman and Stanley, 2011), with local competition if asked."""

from collections.abc import Iterator

import numpy as np

from forge.core.settings import setting
from forge.ethyr.search.archive import NO_CELL
from forge.ethyr.search.novelty import novelty_and_wins
from forge.ethyr.search.pareto import pareto_order
from forge.ethyr.torch.evolve import centred_ranks
from forge.trinity.algorithms.ga import GeneticAlgorithm
from forge.trinity.algorithms.quality_diversity import QualityDiversity
from forge.trinity.config import Config
from forge.trinity.config.uses import Needs, Use
from forge.trinity.task import Spec

_MOST_GRID_MEASURES = 3


class NoveltySearch(GeneticAlgorithm, QualityDiversity):
    """The genetic algorithm, which here breeds from the members whose measures are the most novel.

    Selection may ignore fitness, so the run's archive of elites is what keeps the fittest rows.
    """

    class Settings(GeneticAlgorithm.Settings):
        section = "novelty"

        neighbours: int = setting(
            15, "Novelty is the mean distance to this many nearest behaviours", low=1, high=1024
        )
        fitness_weight: float = setting(
            0.0,
            "Members are ranked by a mix of fitness and novelty. This is the weight of fitness",
            low=0,
            high=1,
        )
        local_competition: bool = setting(
            False, "Rank by two objectives: novelty, and the share of neighbours that are less fit"
        )
        remembered: float = setting(
            0.1, "The probability that a behaviour is added to the past behaviours", low=0, high=1
        )
        capacity: int = setting(
            20_000,
            "The most past behaviours that are kept. Beyond it, random ones are dropped",
            low=0,
            high=10**7,
        )

    settings: Settings
    logs = ("novelty", "behaviours")
    past: np.ndarray | None = None
    """A row for each past behaviour: its measures, and then its fitness."""
    renewals = 0

    @classmethod
    def adapted(cls, config: Config, resumed: Config | None) -> Config:
        """A behaviour may have many measures, and a grid over them would not fit in memory."""
        chosen = {"archive.kind", "archive.cells"} & config.given or resumed
        if len(config.archive.measures) > _MOST_GRID_MEASURES and not chosen:
            return config.adjusted({"archive.kind": "cvt"})
        return config

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        yield from super().settings_read(spec)
        is_local = spec.config.novelty.local_competition
        yield Needs("novelty.fitness_weight", not is_local, "novelty.local_competition is true")

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        settings, offered = self.settings, self.archive.offered
        if not len(known := np.flatnonzero(offered.cells != NO_CELL)):
            return
        present = np.column_stack([offered.measures, offered.fitness])[known]
        past = present[:0] if self.past is None else self.past
        if self.renewals != self.archive.renewals:  # That fitness was earned on an earlier task.
            past[:, -1], self.renewals = np.nan, self.archive.renewals

        seen, cells = np.concatenate([present, past]), self.archive.cells
        behaviours = seen[:, :-1] / (cells.high - cells.low)
        novelty, wins = novelty_and_wins(behaviours, seen[:, -1], len(known), settings.neighbours)
        merit = np.full(len(rows), np.nan)
        if settings.local_competition:
            order = pareto_order(np.column_stack([novelty, wins]), self.rng)[0]
            merit[known[order]] = -np.arange(len(order))
        else:
            ranks = centred_ranks(novelty), centred_ranks(present[:, -1])
            merit[known] = ranks[0] + settings.fitness_weight * (ranks[1] - ranks[0])
        super().tell(rows, merit)

        past = np.concatenate([past, present[self.rng.random(len(known)) < settings.remembered]])
        if (excess := len(past) - settings.capacity) > 0:
            past = np.delete(past, self.rng.choice(len(past), excess, replace=False), 0)
        self.past = past
        self.pantheon.quill.row |= {"novelty": novelty.mean(), "behaviours": len(past)}
