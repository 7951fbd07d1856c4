"""What a sweep keeps beside its runs: the list of them, and a mark in each that has finished."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from forge.core.errors import DamagedFileError, check_version
from forge.core.files import publish, read_text

LISTING, FINISHED = "sweep.json", "finished.json"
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
            return Listing(list(stored["varied"]), dict(stored["shared"]), runs)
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


def error_file(run: Path) -> Path:
    """Beside the folder, which a run that failed at once does not have."""
    return run.with_name(f"{run.name}.error.txt")


def spelled(value: Any) -> str:
    """Equal for equal values, whether they have been stored or not."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
