"""What the public functions' arguments have in common."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.core.errors import InputError
from forge.core.files import PathLike
from forge.core.imports import name_of
from forge.core.settings import flatten, to_number

if TYPE_CHECKING:
    from forge.trinity import Config

OwnCode = str | Callable[..., Any] | None
Assign = Callable[[Any, int], int] | None


def with_given(config: Config, options: Mapping[str, Any]) -> Config:
    return config.updated({name: value for name, value in flatten(options) if value is not None})


def network_for(recorded: str, all_recorded: Iterable[str], given: Sequence[OwnCode]) -> OwnCode:
    """Which of the networks `given` is for the run that `recorded` this name for its own.

    A lone one may go by another name, unless the runs recorded several.
    """
    names = [network if isinstance(network, str) else name_of(network) for network in given]
    if recorded in names:
        return given[names.index(recorded)]
    lone = len(given) == 1 and set(all_recorded) - {"auto"} == {recorded}
    return given[0] if lone else None


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def output_file(name: PathLike) -> Path:
    """A path that can be written. It is better to find out before the work than after it."""
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()  # Permissions do not tell of a read-only disk.
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def count(name: str, value: Any) -> int | None:
    if value is not None and (value := to_number(name, value, int)) < 1:
        raise InputError(f"{name} must be at least 1, not {value}.")
    return value
