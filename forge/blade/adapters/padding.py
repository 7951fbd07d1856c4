"""One space that holds what any of several agents' spaces can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim

from forge.core.errors import InputError

_ARRAYS = (Box, Discrete, MultiDiscrete, MultiBinary)


def common_observation(spaces: Sequence[Any]) -> Space:
    """Arrays grow to the largest shape, and a Dict or Tuple has every part that any one has."""
    kind = _kind("observation", spaces, (*_ARRAYS, Dict, Tuple))
    if kind is Dict:
        keys = sorted({key for space in spaces for key in space.spaces}, key=str)
        return Dict({k: common_observation([s[k] for s in spaces if k in s.spaces]) for k in keys})
    if kind is Tuple:
        places = range(max(map(len, spaces)))
        return Tuple(common_observation([s[i] for s in spaces if i < len(s)]) for i in places)
    if kind is Discrete:
        return Discrete(max(space.n for space in spaces))
    if len({len(space.shape) for space in spaces}) > 1:
        raise InputError(f"Observations with different numbers of axes cannot be padded: {spaces}.")
    shape = tuple(map(max, zip(*(space.shape for space in spaces), strict=True)))
    if kind is MultiBinary:
        return MultiBinary(shape if len(shape) > 1 else shape[0])
    if kind is MultiDiscrete:
        return MultiDiscrete(_largest([space.nvec for space in spaces], shape))
    if all(space == spaces[0] for space in spaces):
        return spaces[0]
    if all(space.dtype == np.uint8 for space in spaces):
        return Box(0, max(space.high.max() for space in spaces), shape, np.uint8)
    return Box(-np.inf, np.inf, shape)


def common_action(spaces: Sequence[Any]) -> Space:
    """Choices count from 0. Boxes that differ are unbounded here, and each agent's own applies."""
    kind = _kind("action", spaces, _ARRAYS)
    if kind is Discrete:
        return Discrete(max(space.n for space in spaces))
    if kind is MultiDiscrete:
        parts = [space.nvec.ravel() for space in spaces]
        return MultiDiscrete(_largest(parts, (max(map(len, parts)),)))
    if all(space == spaces[0] for space in spaces):
        return spaces[0]
    size = max(map(flatdim, spaces))
    return MultiBinary(size) if kind is MultiBinary else Box(-np.inf, np.inf, (size,))


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """Where an array of `shape` lies in a padded one."""
    return tuple(slice(side) for side in shape)


def _largest(arrays: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    largest = np.ones(shape, np.int64)
    for array in arrays:
        largest[corner(array.shape)] = np.maximum(largest[corner(array.shape)], array)
    return largest


def _kind(role: str, spaces: Sequence[Any], supported: tuple[type, ...]) -> type:
    kinds = set()
    for space in spaces:
        kind = next((kind for kind in supported if isinstance(space, kind)), None)
        if kind is None:
            names = ", ".join(kind.__name__ for kind in supported)
            raise InputError(f"Unsupported {role} space {space}. Forge takes {names}.")
        kinds.add(kind)
    if len(kinds) > 1:
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise InputError(f"The agents' {role} spaces must be of one kind, not {names}.")
    return kinds.pop()
