"""Errors whose message is meant for the user."""

import difflib
import functools
import reprlib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_LONGEST_SHOWN = 100


class ForgeError(Exception):
    """A run cannot go on. The command line prints the message and exits with status 1."""


class InputError(ForgeError, ValueError):
    """The caller asked for something wrong. The command line exits with status 2."""


class DamagedFileError(InputError):
    """A stored file is truncated, corrupt or not Forge's."""


class StorageError(ForgeError, OSError):
    """A file could not be written. What it would have replaced is untouched."""


class FolderLostError(ForgeError):
    """A trainer's folder is no longer the one that it locked, so it must write nothing more."""


def shortened(text: str) -> str:
    half = _LONGEST_SHOWN // 2
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:half]}...{text[-half:]}"


def brief(value: object) -> str:
    """A `repr` that fits in a message."""
    shown = reprlib.Repr()
    shown.maxstring = shown.maxother = _LONGEST_SHOWN
    return shortened(shown.repr(value))


def users_line(error: BaseException) -> str:
    """The last place in the user's own code that `error` came through, to end a sentence with."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(frame.filename):
            return f" in {frame.name} ({frame.filename}, line {frame.lineno})"
    return ""


@functools.lru_cache(maxsize=1024)
def is_users_file(path: str) -> bool:
    """Whether a source file is outside Forge, Python's library and the installed packages."""
    others = Path(__file__).parents[1], sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
    return not any(Path(path).is_relative_to(str(other)) for other in others)


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, suggesting the nearest real one."""
    names = {option.lower(): option for option in known}
    # People often leave out the section, or name the wrong one.
    leaf = name.lower().rpartition(".")[2]
    nearest = [key for key in names if key.rpartition(".")[2] == leaf]
    nearest = nearest or difflib.get_close_matches(name.lower(), names, n=1)
    if nearest:
        hint = f"Did you mean {' or '.join(repr(names[key]) for key in nearest)}?"
    elif kind == "setting" and "." not in name:
        hint = f"One that your own code declares is {brief('own.' + name)}."
        hint += " The manual's page of settings lists Forge's."
    else:
        hint = f"Choose from: {', '.join(names.values())}."
    return InputError(f"Unknown {kind} {brief(name)}. {hint}")


def check_version(what: str, found: object, supported: int) -> None:
    """Refuse stored data that a later Forge wrote."""
    if not isinstance(found, int) or found < 1:
        raise DamagedFileError(f"{what} has no valid version (found {brief(found)}).")
    if found > supported:
        raise InputError(
            f"{what} has version {brief(found)}, which is newer than this Forge reads "
            f"(up to {supported}). Upgrade Forge to open it."
        )


def already_a_run(run: Path, how_to_resume: str | None = None) -> InputError:
    return InputError(
        f"{run} already holds a run. Choose another folder, or resume it"
        + (f": {how_to_resume}" if how_to_resume else " (LOAD=True).")
    )
