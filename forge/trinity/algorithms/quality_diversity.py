"""Searches that draw on the run's archive."""

from collections.abc import Iterator

from forge.core.errors import InputError
from forge.trinity.algorithms.search import Search
from forge.trinity.config.uses import Needs, Use
from forge.trinity.population.run_archive import RunArchive
from forge.trinity.task import Spec


class QualityDiversity(Search):
    """A `Search` with an `archive` of elites, to which each generation is offered before `tell`.

    The arguments are as for `Algorithm`.
    """

    @property
    def archive(self) -> RunArchive:
        """The run's elites, as a `RunArchive`."""
        assert self.pantheon.elite_archive
        return self.pantheon.elite_archive

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        yield from super().settings_read(spec)
        config = spec.config
        by_reward, reason = config.archive.fitness == "reward", "elites are ranked by their score"
        yield Needs("algo.alive_bonus", by_reward, reason)
        yield Needs("shaping.*", by_reward or spec.learner, reason)

    @classmethod
    def check(cls, spec: Spec) -> None:
        super().check(spec)
        if not spec.config.archive.measures:
            raise InputError(
                f"{spec.config.algo.name} needs an archive. Name columns of lives in "
                "archive.measures, with their ranges in archive.low and archive.high."
            )
