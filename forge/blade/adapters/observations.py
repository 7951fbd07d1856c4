"""Which parts of an observation space a network is given, and with what precision."""

import contextlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from forge.blade.adapters.nesting import (
    Keys,
    children,
    is_nested,
    leaf_name,
    part_at,
    walk,
    with_leaves,
)

_EXACT_IN_FLOAT32 = 2**24
_COARSE_IN_FLOAT32 = 2**14  # From here on, neighbouring float32 numbers are over 0.001 apart.


def text_in(space: Any) -> list[str]:
    """The names of the parts of a Dict or Tuple that hold text."""
    return [leaf_name(path) for path, leaf in walk(space) if path and _is_text(leaf)]


def without_text(space: Any) -> Any:
    """In a Tuple, an empty Tuple takes the text's place, so that the other parts keep theirs."""
    if not (is_nested(space) and text_in(space)):
        return space
    if isinstance(space, Dict):
        return Dict([(k, without_text(part)) for k, part in children(space) if not _is_text(part)])
    return Tuple(Tuple(()) if _is_text(part) else without_text(part) for part in space)


def _is_text(space: Any) -> bool:
    """Gymnasium's Text, and other spaces of strings, such as MiniGrid's missions."""
    return isinstance(dtype := getattr(space, "dtype", None), np.dtype) and dtype.kind in "SU"


def needs_float64(box: Any) -> bool:
    """Whether float32 would round some of a Box's values."""
    if box.dtype.kind == "f":
        return box.dtype.itemsize > 4
    largest = np.abs([box.low.astype(float), box.high.astype(float)]).max(initial=0)
    return bool(largest > _EXACT_IN_FLOAT32)


def widened(space: Any, observation: Any) -> Any:
    """With float64 for each Box of floats whose large readings come in a wider type than its own.

    A Box is of float32 unless it is told otherwise, so this mistake is common.
    """

    def wide_enough(path: Keys, leaf: Any) -> Any:
        if isinstance(leaf, Box) and leaf.dtype.kind == "f" and not needs_float64(leaf):
            with contextlib.suppress(LookupError, TypeError, ValueError):  # A Codec explains it.
                value = np.asarray(part_at(observation, path))
                if value.dtype.itemsize > 4 and np.abs(value).max() >= _COARSE_IN_FLOAT32:
                    return Box(leaf.low.astype(float), leaf.high.astype(float), dtype=np.float64)
        return leaf

    return with_leaves(space, wide_enough)
