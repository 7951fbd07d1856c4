"""MAP-Elites (Mouret and Clune, 2015), with gradients if asked (Nilsson and Cully, 2021)."""

from collections.abc import Iterator

import numpy as np

from forge.core import noise
from forge.core.settings import OWN_CLASS, setting
from forge.trinity.algorithms.learning import Learning
from forge.trinity.algorithms.quality_diversity import QualityDiversity
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.config.training import OFF_POLICY
from forge.trinity.config.uses import Needs, Use
from forge.trinity.task import Spec


class MapElites(QualityDiversity):
    """A generation is made of elites, drawn uniformly, that have been varied or have learned."""

    class Settings(AlgorithmSettings):
        section = "map_elites"

        variation: str = setting(
            "gaussian",
            "`iso-line` also steps towards or away from a second elite",
            choices=("gaussian", "iso-line"),
        )
        sigma: float = setting(0.1, "Deviation of the noise on each weight", low=0, high=1e6)
        line_sigma: float = setting(
            0.2, "`iso-line`: deviation of that step, as a share of the way", low=0, high=1e6
        )
        learner: str = setting(
            "none",
            "What copies of elites learn by, if at all",
            choices=("none", "ppo", "pg", *OFF_POLICY, OWN_CLASS),
        )
        learning_updates: int = setting(16, "Updates that they learn for", low=1)
        variations: int = setting(1, "Generations of variation between those that learn", low=0)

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
        if learns:
            yield from Learning.settings_read(spec)

    def update(self) -> None:
        settings, archive = self.settings, self.archive
        due = self.varied >= settings.variations and self.learned < settings.learning_updates
        can_learn = settings.learner != "none" and len(archive.filled)
        if due and can_learn and not archive.remeasuring_is_due:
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
