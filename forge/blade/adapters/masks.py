"""Action masks, in the forms that Gymnasium's `sample` takes, or flat."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete, flatdim

from forge.blade.adapters.nesting import children, is_nested, walk
from forge.blade.env import MASK
from forge.core.errors import InputError, brief

ENVPOOL_MASK = "legal_action_mask"
INFO_KEYS = (MASK, ENVPOOL_MASK)
"""Where an info may hold a mask."""


def mask_in(observation: Any, info: Any, keys: tuple[str, ...] = INFO_KEYS) -> Any:
    """The mask that came with one agent's observation, or `None`."""
    found = [observation.get(MASK)] if isinstance(observation, Mapping) else []
    found += [info.get(key) for key in keys] if isinstance(info, Mapping) else []
    return next((mask for mask in found if mask is not None), None)


def count_flags(mask: Any) -> int | None:
    """How many flags one mask has in all its parts, or `None` if it is no mask."""
    if isinstance(mask, Mapping):
        mask = tuple(part for key, part in mask.items() if str(key)[:1] != "_")
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        return sum(count_flags(part) or 0 for part in mask)
    return int(np.size(mask)) if np.asarray(mask).dtype.kind in "biuf" else None


def mask_reader(action: Any, strict: bool) -> "MaskReader | NestedMaskReader":
    return (NestedMaskReader if is_nested(action) else MaskReader)(action, strict)


class NestedMaskReader:
    """For a Tuple or Dict. The mask is flat, or nested as the space is, with None for no mask."""

    def __init__(self, action: Any, strict: bool) -> None:
        self._action = action
        self._readers = {key: mask_reader(part, strict) for key, part in children(action)}
        self._widths = {key: flatdim(part) for key, part in children(action)}
        self._of_choices = np.concatenate(
            [np.full(flatdim(leaf), not isinstance(leaf, Box)) for _, leaf in walk(action)]
        )

    def read(self, mask: Any, batch: tuple[int, ...], used: Any) -> np.ndarray:
        if batch and isinstance(mask, np.ndarray) and mask.dtype == object:
            worlds = zip(mask, np.broadcast_to(used, batch), strict=True)
            return np.stack([self.read(own, (), is_used) for own, is_used in worlds])
        parts = self._parts(mask, batch)
        flags = [
            np.ones((*batch, self._widths[key]), bool)
            if _is_none(parts.get(key))
            else reader.read(parts[key], batch, used)
            for key, reader in self._readers.items()
        ]
        return np.concatenate(flags, -1)

    def _parts(self, mask: Any, batch: tuple[int, ...]) -> Mapping[Any, Any]:
        if mask is None:
            return {}
        if isinstance(mask, Mapping):
            # A vector environment's infos have `_KEY` beside each KEY.
            if all(key in self._readers or str(key)[:1] == "_" for key in mask):
                return mask
        elif isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
            if len(mask) == len(self._readers):
                return dict(zip(self._readers, mask, strict=True))
        elif (flat := np.asarray(mask)).dtype.kind in "biuf" and flat.shape[: len(batch)] == batch:
            flat = flat.reshape(*batch, -1)
            if flat.shape[-1] == self._of_choices.sum():  # Real numbers need no flags.
                flags, flat = flat, np.ones((*batch, len(self._of_choices)), flat.dtype)
                flat[..., self._of_choices] = flags
            if flat.shape[-1] == len(self._of_choices):
                pieces = np.split(flat, np.cumsum(list(self._widths.values()))[:-1], -1)
                return dict(zip(self._readers, pieces, strict=True))
        raise InputError(
            f"An action mask for {self._action} has a part for each of its parts, or "
            f"{len(self._of_choices)} flags in all. It is not {brief(mask)}."
        )


def _is_none(mask: Any) -> bool:
    """Also of a vector environment's array with None for each world."""
    if isinstance(mask, np.ndarray) and mask.dtype == object:
        return all(part is None for part in mask.flat)
    return mask is None


class MaskReader:
    """Turns the masks of one action space into a flag for each logit."""

    def __init__(self, action: Any, strict: bool) -> None:
        self._action, self._strict, self._width = action, strict, flatdim(action)
        self._bit_values: set[int] = set()
        self._ends = None
        if isinstance(action, MultiDiscrete):
            self._ends = set(action.nvec.astype(np.int64).cumsum().tolist())

    def read(self, mask: Any, batch: tuple[int, ...], used: Any) -> np.ndarray:
        """`[*batch, logits]`. Only the masks that will be `used` must make sense."""
        try:
            pieces = list(_pieces(mask, batch))
            rows = [piece.reshape(*batch, -1) for piece in pieces]
            flat = rows[0] if len(rows) == 1 else np.concatenate(rows, -1)
        except (TypeError, ValueError):
            raise InputError(f"An action mask is made of arrays of flags, not {mask!r}.") from None
        if flat.shape[-1] != self._width:
            raise InputError(
                f"An action mask has {flat.shape[-1]} flags, but {self._action} needs "
                f"{self._width}."
            )
        legal = flat != 0
        if self._strict:
            self._check_layout([piece.shape[len(batch) :] for piece in pieces])
            if isinstance(self._action, Box | MultiBinary) or (flat != legal).any():
                self._check_values(set(np.unique(flat[used]).tolist()))
        return legal

    def _check_layout(self, shapes: list[tuple[int, ...]]) -> None:
        """The right number of flags may still be in the wrong places."""
        if self._ends is not None and any(shapes):
            fits, start = True, 0
            for shape in shapes:  # Each is one part, in any shape, or else rows of whole parts.
                end, row = start + math.prod(shape), (without_ones(shape) or (1,))[-1]
                one_part = self._ends.isdisjoint(range(start + 1, end)) and end in self._ends
                fits &= one_part or self._ends.issuperset(range(start + row, end + 1, row or 1))
                start = end
        else:
            fits = len(shapes) > 1 or same_layout(shapes[0], self._action.shape)
        if not fits:
            raise InputError(
                f"An action mask in parts of shape {', '.join(map(str, shapes))} does not fit "
                f"{self._action}."
            )

    def _check_values(self, values: set[Any]) -> None:
        if isinstance(self._action, Box):
            if values - {1}:
                raise InputError(f"{self._action} has no choices for an action mask to rule out.")
            return
        bits = isinstance(self._action, MultiBinary)
        if wrong := values - {0, 1, *[2] * bits}:
            raise InputError(
                f"An action mask holds {wrong.pop()}. Its flags are 1 for a legal choice and 0 "
                "for an illegal one."
            )
        self._bit_values |= values
        if self._bit_values >= {1, 2}:
            raise InputError(
                "The MultiBinary action masks hold both 1 and 2, which is ambiguous: in Forge "
                "either leaves a bit free, but to Gymnasium's `sample` a 1 forces it on. Use 0 "
                "and 2 alone, and set forced bits in the environment."
            )


def _pieces(mask: Any, batch: tuple[int, ...]) -> Iterator[np.ndarray]:
    nested = isinstance(mask, list) and not batch and not all(map(np.isscalar, mask))
    if nested or isinstance(mask, tuple):
        for part in mask:
            yield from _pieces(part, batch)
    elif (piece := np.asarray(mask)).dtype.kind in "biuf":
        yield piece
    elif piece.dtype != object or not piece.ndim:
        raise TypeError(mask)
    elif batch:  # A vector environment's way to hold a tuple for each world.
        yield from map(np.stack, zip(*(_pieces(row, ()) for row in piece), strict=True))
    else:
        yield from _pieces(tuple(piece), ())


def same_layout(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether arrays of one size hold their numbers in the same order. A flat one always does."""
    first, second = without_ones(shape), without_ones(other)
    return first == second or min(len(first), len(second)) < 2


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)
