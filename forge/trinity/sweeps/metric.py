"""Refusing a metric that a sweep's runs will not log, before they are trained."""

from collections.abc import Sequence

from forge.blade.env import INFO
from forge.blade.lib.sweep_files import column_of
from forge.core.errors import InputError, unknown
from forge.ethyr.torch.rl.loss import STATISTICS
from forge.trinity import algorithms
from forge.trinity.acting.learner_steps import LOG_COLUMNS
from forge.trinity.config import Config
from forge.trinity.learners import learner_of
from forge.trinity.runs.plan import adapted
from forge.trinity.species.populations import populations
from forge.trinity.sweeps.grid import Point
from forge.trinity.task import Task
from forge.trinity.trinity import Trinity

_OF_AN_ARCHIVE = ("qd_score", "coverage", "elites", "best_fitness")
_OF_GRADIENTS = (*STATISTICS, "explained_variance")


def check_metric(
    metric: str | None, points: Sequence[Point], trinity: Trinity, watched: bool
) -> None:
    """`watched` says that the runs have callbacks. Like all the user's code, those may log more."""
    column = column_of(metric)
    if column is None or watched or trinity.custom_classes():
        return
    for point in (own for own in points if own.config.run.seed == points[0].config.run.seed):
        for config in populations(point.config).values():
            known = _columns(adapted(config, trinity), column)
            if known is None or column in known:
                continue
            if column in _OF_AN_ARCHIVE:
                raise InputError(
                    f"{point.name} will not log {column}, as it keeps no archive. Set "
                    "archive.measures, or choose another metric."
                )
            raise InputError(f"{point.name} will not log it: {unknown('metric', column, known)}")


def _columns(config: Config, column: str) -> list[str] | None:
    """The columns that a run may log, or `None` if it cannot be known whether `column` is one."""
    is_own = config.own_name("algo") or config.own_name("loss") or config.env.dimensions
    stem, _, ending = column.rpartition("_")
    of_lives_or_traits = column.startswith(INFO) or "." in column or (stem and ending.isdigit())
    if is_own or of_lives_or_traits or Task.of(config).info.has_stats:
        return None
    learner, known = learner_of(config, None), [*LOG_COLUMNS, *algorithms.find(config).logs]
    known += _OF_AN_ARCHIVE if config.archive.measures else ()
    if learner is None:
        return [name for name in known if name not in _OF_GRADIENTS]
    return [*known, "loss", *learner.logs]
