"""How an action of any space is laid out as one row of numbers."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, flatdim

from forge.blade.adapters.masks import count_flags
from forge.blade.adapters.nesting import Keys, is_nested, walk, with_leaves

_MOST_CHOICES = 2**24  # An integer Box that is wider than this is no list of choices.


class Segment(NamedTuple):
    """One leaf of an action space."""

    path: Keys
    space: Any
    outputs: slice
    """Its columns in a network's outputs, and in a mask."""
    parts: slice
    """Its columns in an action."""


def segments_of(action: Any) -> list[Segment]:
    found, output, part = [], 0, 0
    for path, leaf in walk(action):
        outputs = slice(output, output := output + flatdim(leaf))
        found.append(
            Segment(path, leaf, outputs, slice(part, part := part + math.prod(leaf.shape)))
        )
    return found


def sizes_of(action: Any) -> tuple[int, ...]:
    """The number of choices in each part of an action, or 0 where the part is a real number.

    It is empty if all the parts are real numbers.
    """
    sizes = [size for _, leaf in walk(action) for size in _sizes_of_leaf(leaf)]
    return tuple(sizes) if any(sizes) else ()


def _sizes_of_leaf(leaf: Any) -> list[int]:
    if isinstance(leaf, Box | MultiBinary):
        return [2 * isinstance(leaf, MultiBinary)] * flatdim(leaf)
    return np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec).tolist()


class Combinations(Discrete):
    """All the actions of a MultiDiscrete `grid` as one choice, the last part changing fastest.

    A mask with a flag for each combination cannot be obeyed by choosing the parts independently.
    """

    def __init__(self, grid: MultiDiscrete) -> None:
        super().__init__(math.prod(grid.nvec.ravel().tolist()))
        self.grid = grid

    def table(self) -> np.ndarray:
        """`[n, *grid.shape]`: the action of `grid` that each choice stands for."""
        grid = self.grid
        choices = np.stack(np.unravel_index(np.arange(self.n), grid.nvec.ravel().tolist()), -1)
        return (choices.reshape(-1, *grid.shape) + grid.start).astype(grid.dtype)


def as_masked(action: Any, mask: Any) -> Any:
    """The space to choose from, given one of the environment's masks for `action`.

    An integer Box is a range of numbers, unless its mask shows that it is a set of choices.
    """
    if mask is None or (flags := count_flags(mask)) is None:
        return action
    choices = with_leaves(action, lambda _, leaf: _as_choices(leaf))
    leaves = [leaf for _, leaf in walk(choices)]
    if not all(isinstance(leaf, Box | Discrete | MultiBinary | MultiDiscrete) for leaf in leaves):
        return action
    if flags in (flatdim(choices), sum(flatdim(x) for x in leaves if not isinstance(x, Box))):
        return choices
    if not isinstance(choices, MultiDiscrete) or flags != math.prod(sizes := sizes_of(choices)):
        return action
    return Combinations(choices) if np.shape(mask) in (sizes, (flags,)) else action


def read_like(action: Any, model: Any) -> Any:
    """One agent's `action` space, read as choices wherever the space `model` is."""
    models = dict(walk(model))

    def like_the_model(path: Keys, leaf: Any) -> Any:
        if not isinstance(other := models.get(path), Discrete | MultiDiscrete):
            return leaf
        choices = _as_choices(leaf)
        joint = isinstance(other, Discrete) and isinstance(choices, MultiDiscrete)
        return Combinations(choices) if joint and not is_nested(action) else choices

    return with_leaves(action, like_the_model)


def _as_choices(leaf: Any) -> Any:
    if not (isinstance(leaf, Box) and leaf.dtype.kind in "iu" and leaf.is_bounded()):
        return leaf
    counts = leaf.high.astype(float) - leaf.low + 1
    if counts.max(initial=0) > _MOST_CHOICES:
        return leaf
    if not leaf.shape:
        return Discrete(int(counts), start=int(leaf.low))
    fits = (
        counts.max(initial=0) <= np.iinfo(leaf.dtype).max
    )  # MultiDiscrete keeps them in its type.
    return MultiDiscrete(counts.astype(int), leaf.dtype if fits else np.int64, start=leaf.low)
