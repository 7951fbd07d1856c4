"""What a sweep keeps beside its runs: the list of them, and each one's curve and final mark."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from forge.core.errors import DamagedFileError, InputError, brief, check_version
from forge.core.files import publish, read_text

LISTING, FINISHED, CURVE = "sweep.json", "finished.json", "curve.json"
CHAMPION = "champion"
"""The default metric. Any other is a column of the log."""
VERSION = 1

_PLAIN_NAME = re.compile(r"\w[\w.,=+-]*")


class Entry(NamedTuple):
    name: str
    """Of its folder."""
    seed: int
    values: dict[str, Any]
    """Of the settings that are varied."""
    own: dict[str, Any]
    """Any others in which it differs from what the runs share."""


class Listing(NamedTuple):
    varied: list[str]
    shared: dict[str, Any]
    """The settings that are not at their defaults, and the names of the user's code."""
    runs: list[Entry]
    metric: str | None = None
    """What its report ranks by, unless that is given another."""


class Champion(NamedTuple):
    """How a run's champion did on unseen episodes."""

    score: float
    unfinished: int
    """The lives that outlasted the play. They count as they stood when it stopped."""
    opponents: list[str]
    """The scripted agents that it played against."""


class Finish(NamedTuple):
    limits: dict[str, float]
    updates: int
    champion: Champion | None = None
    """`None` until it has been played, and for the run of a function."""


class CurvePoint(NamedTuple):
    """What a run had spent after an update, and its champion's score then."""

    update: int
    agent_steps: int
    cpu_seconds: float
    score: float = math.nan
    """NaN for the run of a function."""


def column_of(metric: str | None) -> str | None:
    """The logged column that a metric names, if any. A minus before it ranks the lowest first."""
    if metric is None or metric == CHAMPION:
        return None
    if not (isinstance(metric, str) and metric.removeprefix("-").strip()):
        raise InputError(f"A metric is {CHAMPION} or a logged column's name, not {brief(metric)}.")
    return metric.removeprefix("-")


def holds_sweep(folder: Path) -> bool:
    return (folder / LISTING).is_file()


def read(folder: Path) -> Listing:
    path = folder / LISTING
    text = read_text(path, "sweep")
    try:
        stored = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise DamagedFileError(f"{path} is damaged: it is not a JSON object.") from None
    check_version(str(path), stored.get("version"), VERSION)
    try:
        runs = [
            Entry(run["name"], int(run["seed"]), dict(run["values"]), dict(run["own"]))
            for run in stored["runs"]
        ]
        if all(_PLAIN_NAME.fullmatch(run.name) for run in runs):
            metric = stored.get("metric") and str(stored["metric"])
            return Listing(list(stored["varied"]), dict(stored["shared"]), runs, metric)
    except (ValueError, TypeError, KeyError):
        pass
    raise DamagedFileError(f"{path} is damaged: it does not list a sweep's runs.")


def write(folder: Path, listing: Listing) -> None:
    stored = {"version": VERSION, **listing._asdict(), "runs": [r._asdict() for r in listing.runs]}
    publish(folder / LISTING, json.dumps(stored, indent=1, default=str).encode())


def finish_of(run: Path) -> Finish | None:
    """A mark that cannot be read is none: the sweep then opens the run, and marks it again."""
    try:
        stored = json.loads((run / FINISHED).read_bytes())
        limits = {name: float(limit) for name, limit in dict(stored["limits"]).items()}
        champion = None
        if own := stored.get("champion"):
            opponents = list(map(str, own["opponents"]))
            champion = Champion(float(own["score"]), int(own["unfinished"]), opponents)
        return Finish(limits, int(stored["updates"]), champion)
    except (OSError, ValueError, TypeError, KeyError):
        return None


def mark(run: Path, finish: Finish) -> None:
    stored = finish._asdict() | {"champion": finish.champion and finish.champion._asdict()}
    publish(run / FINISHED, json.dumps(stored).encode())


def curve_of(run: Path) -> list[CurvePoint]:
    """It is empty if the run has none that can be read."""
    try:
        stored = json.loads((run / CURVE).read_bytes())
        rows = ([own[name] for name in CurvePoint._fields] for own in stored)
        return [CurvePoint(int(u), int(n), float(t), float(score)) for u, n, t, score in rows]
    except (OSError, ValueError, TypeError, KeyError):
        return []


def extend_curve(run: Path, point: CurvePoint) -> None:
    """Add `point`. Any from its update on are dropped: the run has gone back to a checkpoint."""
    points = [*(own for own in curve_of(run) if own.update < point.update), point]
    publish(run / CURVE, json.dumps([own._asdict() for own in points]).encode())


def error_file(run: Path) -> Path:
    """Beside the folder, which a run that failed at once does not have."""
    return run.with_name(f"{run.name}.error.txt")


def spelled(value: Any) -> str:
    """Equal for equal values, whether they have been stored or not."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
