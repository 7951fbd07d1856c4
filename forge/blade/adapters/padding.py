"""One space that holds what any of several agents' spaces can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim

from forge.blade.adapters.nesting import Keys, children, is_nested
from forge.blade.adapters.observations import needs_float64
from forge.core.errors import InputError

_SUPPORTED = (Box, Discrete, MultiDiscrete, MultiBinary, Dict, Tuple)


def common_observation(spaces: Sequence[Any], path: Keys = ()) -> Space:
    """Arrays grow to the largest shape, and a Dict or Tuple has every part that any one has."""
    kind = _kind("observation", spaces, path)
    if kind is Dict:
        keys = sorted({key for space in spaces for key in space.spaces}, key=str)
        parts = {key: [space[key] for space in spaces if key in space.spaces] for key in keys}
        return Dict({key: common_observation(own, (*path, key)) for key, own in parts.items()})
    if kind is Tuple:
        places = range(max(map(len, spaces)))
        parts = {i: [space[i] for space in spaces if i < len(space)] for i in places}
        return Tuple(common_observation(own, (*path, i)) for i, own in parts.items())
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
    return Box(
        -np.inf, np.inf, shape, np.float64 if any(map(needs_float64, spaces)) else np.float32
    )


def common_action(spaces: Sequence[Any], path: Keys = ()) -> Space:
    """Choices count from 0. Boxes that differ are unbounded here, and each agent's own applies."""
    kind = _kind("action", spaces, path)
    if is_nested(spaces[0]):
        keys = [key for key, _ in children(spaces[0])]
        if any(dict(children(space)).keys() != set(keys) for space in spaces):
            raise InputError(f"The agents' action spaces must have the same parts: {spaces}.")
        common = {
            key: common_action([space[key] for space in spaces], (*path, key)) for key in keys
        }
        return Dict(common) if kind is Dict else Tuple(common.values())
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


def _kind(role: str, spaces: Sequence[Any], path: Keys) -> type:
    kinds = set()
    for space in spaces:
        kind = next((kind for kind in _SUPPORTED if isinstance(space, kind)), None)
        if kind is None:
            names = ", ".join(kind.__name__ for kind in _SUPPORTED)
            place = f" at {'.'.join(map(str, path))!r}" if path else ""
            raise InputError(f"Unsupported {role} space {space}{place}. Forge takes {names}.")
        kinds.add(kind)
    if len(kinds) > 1:
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise InputError(f"The agents' {role} spaces must be of one kind, not {names}.")
    return kinds.pop()
