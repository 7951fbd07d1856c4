"""MAP-Elites (Mouret and Clune, 2015), with gradients if asked (Nilsson and Cully, 2021)."""

from collections.abc import Iterator

import numpy as np

from forge.core import noise
from forge.core.settings import OWN_CLASS, setting
from forge.trinity.algorithms.hybrid import Hybrid
from forge.trinity.algorithms.learning import Learning
from forge.trinity.algorithms.quality_diversity import QualityDiversity
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.config.training import OFF_POLICY
from forge.trinity.config.uses import Needs, Use
from forge.trinity.task import Spec


class MapElites(Hybrid, QualityDiversity):
    """A generation is made of elites, drawn uniformly, that have been varied or have learned."""

    class Settings(AlgorithmSettings):
        section = "map_elites"

        variation: str = setting(
            "gaussian",
            "`iso-line` also steps towards or away from a second elite",
            choices=("gaussian", "iso-line"),
        )
        sigma: float = setting(
            0.1, "The standard deviation of the mutation of each weight", low=0, high=1e6
        )
        line_sigma: float = setting(
            0.2,
            "With `iso-line`: the standard deviation of the step along the line",
            low=0,
            high=1e6,
        )
        learner: str = setting(
            "none",
            "The gradient method that trains copies of elites. `td3` gives PGA-MAP-Elites",
            choices=("none", "ppo", "pg", *OFF_POLICY, OWN_CLASS),
        )
        learning_updates: int = setting(
            16, "The number of updates for which copies of elites train", low=1
        )
        variations: int = setting(1, "The generations of mutation between two that learn", low=0)
        actor_steps: int = setting(
            10, "With `td3`: the optimiser steps of each copy of an elite", low=1
        )

    settings: Settings
    crowd = 4
    varied = learned = 0
    """The generations since elites last learned, and the updates of the present learning."""

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        yield from super().settings_read(spec)
        own = spec.config.map_elites
        learns, on_a_line = own.learner != "none", own.variation == "iso-line"
        yield Needs("map_elites.line_sigma", on_a_line, "map_elites.variation is not iso-line")
        schedule = "map_elites.learning_updates map_elites.variations"
        yield Needs(schedule, learns, "map_elites.learner is none")
        yield Needs(schedule, not spec.shares_critics, "with td3, half of each generation learns")
        yield Needs("map_elites.actor_steps", spec.shares_critics, "map_elites.learner is not td3")
        if learns and not spec.shares_critics:
            yield from Learning.settings_read(spec)

    def update(self) -> None:
        settings, archive = self.settings, self.archive
        due = self.varied >= settings.variations and self.learned < settings.learning_updates
        can_learn = settings.learner != "none" and len(archive.filled)
        if due and can_learn and not (archive.remeasuring_is_due or self.net.task.shares_critics):
            self._learn()
        else:
            super().update()

    def _learn(self) -> None:
        if not self.learned:
            elites = self.archive.sample(self.config.NPOP, self.rng)
            self.net.replace_rows(elites, self._archivist.origins())
        self.archive.hold_normaliser(self.net.moments)
        self.reseat()
        Learning(self.pantheon, self.workers).update()
        self.archive.hold_normaliser(self.net.moments)
        self.learned += 1

    def ask(self) -> np.ndarray:
        if self.learned:
            self.varied = self.learned = 0
            return self.net.model
        self.varied += 1
        rows = self._varied_elites()
        if not self.net.task.shares_critics:
            return rows
        if (steps := self.critic_steps_due()) and len(self.archive.filled):
            # The critics' own actor, which only ever learns, competes for a cell too.
            rows[0] = self.train_lead("train_both", steps)
            learners = self.archive.sample(self.config.NPOP // 2 - 1, self.rng)
            rows[1 : 1 + len(learners)] = self.improved(learners, self.settings.actor_steps)
        return self.with_shared_critics(rows)

    def _varied_elites(self) -> np.ndarray:
        settings, archive, rng, count = self.settings, self.archive, self.rng, self.config.NPOP
        empty = not len(archive.filled)
        rows = self.net.model if empty else archive.sample(count, rng)
        if settings.variation == "iso-line" and not empty:  # Vassiliades and Mouret, 2018
            steps = settings.line_sigma * rng.standard_normal((count, 1), np.float32)
            rows += steps * (archive.sample(count, rng) - rows)
        before = rows.copy() if self.net.bounds else rows
        noise.add_noise(rows, settings.sigma, noise.draw_seed(rng))
        return self.net.bounds.stepped(before, rows)

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        """Do nothing, as the rows have already been offered to the archive."""
