"""The numbers in the `info` of a life's last step, as columns of `lives`."""

import contextlib
import logging
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from forge.blade.adapters.masks import INFO_KEYS
from forge.blade.env import INFO, Columns
from forge.core.errors import brief

logger = logging.getLogger(__name__)

MOST_COLUMNS = 256
_DEEPEST = 4

Keys = tuple[Any, ...]
Numbers = dict[Keys, np.ndarray]
"""By the keys that lead to it: a number for each life, or NaN."""


def of_each(infos: Sequence[Any]) -> Numbers:
    """From an info for each life."""
    found: Numbers = {}
    for life, info in enumerate(infos):
        for keys, number in _numbers_in(info):
            if keys not in found:
                found[keys] = np.full(len(infos), np.nan)
            found[keys][life] = number
    return found


def _numbers_in(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, float]]:
    if isinstance(value, Mapping):
        for key, part in value.items() if len(keys) < _DEEPEST else ():
            if key not in INFO_KEYS:
                yield from _numbers_in(part, (*keys, key))
    elif isinstance(value, numbers.Real):
        with contextlib.suppress(OverflowError):
            yield keys, float(value)
    elif (array := _as_array(value)).shape == () and array.dtype.kind in "biuf":
        yield keys, float(array)


def of_batch(
    infos: Any, worlds: np.ndarray, count: int, skipped: Sequence[str] = (), depth: int = 0
) -> Numbers:
    """Of some of the `count` worlds of a vector environment, from any form of its infos."""
    if not isinstance(infos, Mapping):
        if isinstance(infos, list) and len(infos) == count:
            return of_each([infos[world] for world in worlds])
        if (array := _as_array(infos)).shape != (count,):
            return {}
        if array.dtype.kind in "biuf":
            return {(): array[worlds].astype(float)}
        return of_each(array[worlds].tolist()) if array.dtype == object else {}
    found: Numbers = {}
    for key, part in infos.items() if depth < _DEEPEST else ():
        is_a_mask = isinstance(key, str) and key[:1] == "_" and key[1:] in infos
        if not (is_a_mask or key in INFO_KEYS or key in skipped):
            given = _as_array(infos.get(f"_{key}"))
            for keys, values in of_batch(part, worlds, count, depth=depth + 1).items():
                if given.shape == (count,):
                    values[~given[worlds].astype(bool)] = np.nan
                if not np.isnan(values).all():
                    found[key, *keys] = values
    return found


def _as_array(value: Any) -> np.ndarray:
    """Also of a tensor. What is no array gives one that holds no number."""
    if hasattr(value, "__array__"):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return np.asarray(value)
    return np.asarray(None)


class Names:
    """Gives each number a column. One that cannot have it is left out, with a warning."""

    def __init__(self) -> None:
        self._names: dict[Keys, str] = {}
        self._warned = False

    def columns(self, found: Numbers) -> Columns:
        for keys in found:
            if keys and keys not in self._names:
                self._add(keys)
        return {self._names[keys]: values for keys, values in found.items() if keys in self._names}

    def _add(self, keys: Keys) -> None:
        name = INFO + re.sub(r".", _plain, "_".join(map(str, keys)), flags=re.DOTALL)
        if len(self._names) == MOST_COLUMNS:
            reason = f"{MOST_COLUMNS} others have columns already"
        elif name in self._names.values():
            reason = f"another has the column {name}"
        else:
            self._names[keys] = name
            return
        if not self._warned:
            self._warned = True
            logger.warning("The info %s is not logged, as %s.", brief(list(keys)), reason)


def _plain(letter: re.Match[str]) -> str:
    return letter[0] if f"_{letter[0]}".isidentifier() else "_"
