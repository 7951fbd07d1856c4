"""Whether a sweep belongs in a folder, and which of its runs are finished there."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from forge.blade.lib import sweep_files
from forge.blade.lib.sweep_files import Entry, Listing, spelled
from forge.core.errors import InputError, shortened
from forge.core.settings import flatten
from forge.trinity.config import Config
from forge.trinity.config.training import LIMITS
from forge.trinity.runs.folder import has_progress, holds_run, open_config
from forge.trinity.sweeps.grid import Point

# These say how long and where runs go on, so they may change from one call to the next.
_FREE = {f"run.{name}" for name in (*LIMITS, "seed", "workers", "backend", "device")}
_FREE |= {"run.worker_timeout", "run.worker_restarts"}
_FREE |= {"checkpoint.seconds", "checkpoint.snapshots", "checkpoint.every"}
_ARGUMENT = re.compile(r"code\.\w+\.")
_HAS_ARGUMENTS = "has_arguments"  # The sweeps of earlier releases did not record them.


def describe(points: Sequence[Point], code: Mapping[str, Any]) -> Listing:
    """Describe a sweep for its folder. `code` names the user's code that no setting names."""
    defaults, varied = dict(flatten(Config().stored())), sorted(points[0].values)

    def outside(settings: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        starts = tuple(f"{name}." for name in names)
        return {k: v for k, v in settings.items() if not f"{k}.".startswith(starts)}

    def changes(point: Point) -> dict[str, Any]:
        settings = outside(dict(flatten(point.config.stored())), [*varied, *_FREE])
        return {k: v for k, v in settings.items() if spelled(v) != spelled(defaults.get(k))}

    shared = outside(changes(points[0]), points[0].derived)
    runs = []
    for point in points:
        settings = changes(point)
        own = {key: settings.get(key) for key in _differing(settings, shared)}
        runs.append(Entry(point.name, point.config.run.seed, point.values, own))
    return Listing(varied, shared | dict(code) | {_HAS_ARGUMENTS: True}, runs)


def with_defaults_as_begun(points: Sequence[Point]) -> list[Point]:
    """Give a variant that has been begun the defaults that it had then, for all of its seeds."""
    begun = {
        spelled(point.values): open_config(point.path).flat()
        for point in points
        if point.suited and has_progress(point.path)
    }

    def kept(point: Point) -> Point:
        stored = begun.get(spelled(point.values), {})
        settings = {name: stored[name] for name in point.suited if name in stored}
        return point._replace(config=point.config.adjusted(settings)) if settings else point

    return list(map(kept, points))


def joined(folder: Path, new: Listing, suited: Collection[str] = ()) -> Listing:
    """Add the runs that earlier calls began, and refuse a folder that holds another sweep.

    The settings in `suited` follow from each run's algorithm, so the runs need not share them.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"Cannot use {folder} for a sweep: it is not a folder.")
    if holds_run(folder):
        raise InputError(f"{folder} holds a single run. A sweep needs a folder of its own.")
    old = sweep_files.read(folder) if sweep_files.holds_sweep(folder) else new._replace(runs=[])
    begun = {run.name: run for run in old.runs if holds_run(folder / run.name)}
    if begun and old.varied != new.varied:
        there, here = (", ".join(own.varied) or "only the seed" for own in (old, new))
        raise _another(folder, f"it varies {there}, and this one {here}")
    if begun:
        unknown = _HAS_ARGUMENTS not in old.shared
        known = {k: v for k, v in new.shared.items() if not (unknown and _ARGUMENT.match(k))}
        apart = {*suited, *(key for run in (*old.runs, *new.runs) for key in run.own)}
        _check_same(folder, old.shared | {_HAS_ARGUMENTS: True}, known, apart)
        for name, run in begun.items():  # What is shared may now be another variant's.
            settings = {key: (old.shared | run.own).get(key) for key in apart}
            shared = {key: new.shared.get(key) for key in apart}
            own = {key: settings[key] for key in sorted(_differing(settings, shared))}
            begun[name] = run._replace(own=own)
    for run in new.runs:
        if run.name in begun:
            _check_same(folder, new.shared | begun[run.name].own, new.shared | run.own)
        elif holds_run(folder / run.name):
            raise InputError(f"{folder / run.name} holds a run that is not of this sweep.")
    runs = list((begun | {run.name: run for run in new.runs}).values())
    return new._replace(runs=runs, metric=new.metric or old.metric)


def is_finished(point: Point) -> bool:
    """Whether the run is trained, and has the scores that the sweep ranks it by."""
    scored = all((own := sweep_files.finish_of(run)) and own.champion for run in point.folders)
    return is_trained(point) and bool(point.config.env.dimensions or scored)


def is_trained(point: Point) -> bool:
    """Whether the run reached limits that are at least as far as the present ones."""
    limits = point.limits
    return all(
        (finish := sweep_files.finish_of(run))
        and has_progress(run)
        and all(name in limits and limits[name] <= old for name, old in finish.limits.items())
        for run in point.folders
    )


def _differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return [key for key in {**one, **other} if spelled(one.get(key)) != spelled(other.get(key))]


def _check_same(
    folder: Path, old: Mapping[str, Any], new: Mapping[str, Any], free: Collection[str] = ()
) -> None:
    for key in (key for key in _differing(old, new) if key not in free):
        there, here = (
            "the default" if own.get(key) is None else shortened(spelled(own[key]))
            for own in (old, new)
        )
        raise _another(folder, f"{key} is {there} there, and {here} here")


def _another(folder: Path, difference: str) -> InputError:
    return InputError(
        f"{folder} holds a different sweep: {difference}. Choose another folder. "
        "Only seeds, values, limits and where it runs may change."
    )
