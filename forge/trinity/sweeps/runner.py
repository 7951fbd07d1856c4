"""Training all of a sweep's runs that are not finished."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from forge.blade.adapters.registry import Registry
from forge.blade.lib import sweep_files
from forge.core.errors import ForgeError, InputError, StorageError
from forge.core.files import publish, remove
from forge.core.imports import name_of
from forge.core.lock import locked
from forge.ethyr.workers import Placement
from forge.ethyr.workers.jobs import Call, Jobs
from forge.ethyr.workers.messages import pack
from forge.trinity.runs.arguments import Arguments
from forge.trinity.runs.folder import holds_run
from forge.trinity.runs.hooks import Hooks
from forge.trinity.runs.plan import make_plans
from forge.trinity.runs.stopping import StopRequests
from forge.trinity.species.populations import populations
from forge.trinity.sweeps import listing
from forge.trinity.sweeps.grid import Point
from forge.trinity.sweeps.job import Job
from forge.trinity.sweeps.metric import check_metric
from forge.trinity.trinity import Trinity, checked

logger = logging.getLogger(__name__)

_BOUNDS = {"updates", "steps", "seconds"}


def train_all(
    folder: Path,
    points: Sequence[Point],
    trinity: Trinity | None,
    callbacks: Sequence[Any],
    at_once: int | None,
    tell: Callable[[str], None],
    metric: str | None = None,
) -> list[tuple[str, str | None]]:
    """For each point: trained, resumed, skipped or failed, and the error if it failed."""
    _check_launch(points)
    described = listing.describe(points, _own_code(points[0], trinity, callbacks))
    described = described._replace(metric=metric)
    suited = {name for point in points for name in point.suited}
    listing.joined(folder, described, suited)
    check_metric(metric, points, checked(trinity), bool(callbacks))
    outcomes: list[tuple[str, str | None]] = [("skipped", None)] * len(points)
    todo = [index for index, point in enumerate(points) if not listing.is_finished(point)]
    tell(f"{len(points):,} runs in {folder}, of which {len(points) - len(todo):,} are finished.")
    if not todo:
        if metric:
            with locked(folder):
                sweep_files.write(folder, listing.joined(folder, described, suited))
        return outcomes
    _check_that_one_can_start(points, trinity, callbacks)
    registry = Registry() if any(":" in point.config.env.id for point in points) else None
    jobs = [Job(registry, points[index], trinity, callbacks, Path.cwd()) for index in todo]
    _check_portable(jobs[0])
    calls = [Call(job.run, _cores(job.point)) for job in jobs]
    states = [_state(job.point) for job in jobs]
    with Jobs(at_once, _placement(jobs)) as pool, locked(folder), StopRequests() as signals:
        sweep_files.write(folder, listing.joined(folder, described, suited))
        for count, (index, error) in enumerate(pool.run(calls, lambda: signals.received), 1):
            point, state = jobs[index].point, states[index]
            if error:
                outcomes[todo[index]] = "failed", _record_failure(point, error)
            else:
                outcomes[todo[index]] = state, None
                remove(sweep_files.error_file(point.path))
            done = "failed" if error else "scored" if state == "skipped" else state
            tell(f"{count:,} of {len(jobs):,}: {done} {point.name}")
    if signals.received:
        logger.warning("The sweep was stopped. To go on, give the same command again.")
    signals.obey()
    return outcomes


def _state(point: Point) -> str:
    """Return what the run's job will report. A trained run is skipped, but still scored."""
    if listing.is_trained(point):
        return "skipped"
    return "resumed" if holds_run(point.path) else "trained"


def _check_launch(points: Sequence[Point]) -> None:
    for point in points:
        if point.config.TEST or point.config.LOAD or point.config.BEST:
            raise InputError("A sweep starts and resumes its runs itself: no TEST, LOAD or BEST.")
        if not _BOUNDS & point.limits.keys():
            raise InputError("A sweep's runs must end: give --updates, --steps or --seconds.")


def _own_code(point: Point, trinity: Trinity | None, callbacks: Sequence[Any]) -> dict[str, Any]:
    names: dict[str, Any] = dict(checked(trinity).custom_classes())
    if assign := point.config.code.assign:
        names["assign"] = name_of(assign)
    if callbacks:
        names["callbacks"] = [own if isinstance(own, str) else name_of(own) for own in callbacks]
    for species, config in populations(point.config).items():
        arguments = Arguments.of(config).values.items()
        names |= {f"{species}.{name}" if species else name: value for name, value in arguments}
    names |= Hooks(callbacks).arguments().values
    return {f"code.{role}": name for role, name in names.items()}


def _check_that_one_can_start(
    points: Sequence[Point], trinity: Trinity | None, callbacks: Sequence[Any]
) -> None:
    """Refuse a mistake that all runs share. One that only some have fails just those."""
    Hooks(callbacks)
    errors = []
    for point in (point for point in points if point.config.run.seed == points[0].config.run.seed):
        try:
            make_plans(point.config.updated({"LOAD": holds_run(point.path)}), checked(trinity))
            return
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _check_portable(job: Job) -> None:
    try:
        pack(job)
    except Exception as error:
        raise InputError(
            f"Each run trains in another process, and your code cannot be sent there: {error}."
        ) from None


def _cores(point: Point) -> int:
    return 1 if point.config.backend == "inline" else point.config.run.workers


def _placement(jobs: Sequence[Job]) -> Placement | None:
    configs = [job.point.config for job in jobs]
    if configs[0].backend != "ray":
        return None
    gpu = any(config.run.device.strip().lower() == "cuda" for config in configs)
    return Placement(configs[0].run.ray_address, gpu, cpus=max(_cores(job.point) for job in jobs))


def _record_failure(point: Point, error: Exception) -> str:
    cause = str(error) if isinstance(error, ForgeError) else f"{type(error).__name__}: {error}"
    logger.warning("%s failed: %s", point.name, cause)
    with contextlib.suppress(StorageError):  # A full disk may be why it failed.
        details = "".join(traceback.format_exception(error))
        publish(sweep_files.error_file(point.path), details.encode(errors="backslashreplace"))
    return cause
