"""What the public functions' arguments have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from forge.core.errors import InputError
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


def count(name: str, value: Any) -> int | None:
    if value is not None and (value := to_number(name, value, int)) < 1:
        raise InputError(f"{name} must be at least 1, not {value}.")
    return value
