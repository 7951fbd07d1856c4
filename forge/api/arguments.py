"""What the public functions' arguments have in common."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.core.errors import InputError
from forge.core.files import PathLike
from forge.core.settings import to_number

if TYPE_CHECKING:
    from forge.trinity import Config

OwnCode = str | Callable[..., Any] | None
Assign = Callable[[Any, int], int] | None


def with_given(config: Config, options: Mapping[str, Any]) -> Config:
    return config.updated({k: value for k, value in flat(options).items() if value is not None})


def flat(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    from forge.trinity.config import flatten

    return dict(flatten(settings or {}))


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
