"""Gymnasium's spaces as plain data and arrays, which a checkpoint can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from forge.blade.adapters.actions import Combinations


def describe(space: Any) -> list[Any]:
    if isinstance(space, Dict):
        return ["Dict", {key: describe(part) for key, part in space.items()}, list(space.keys())]
    if isinstance(space, Combinations):
        return ["Combinations", describe(space.grid)]
    if isinstance(space, Tuple):
        return ["Tuple", [describe(part) for part in space]]
    if isinstance(space, Box):
        return ["Box", space.low, space.high, space.bounded_below, space.bounded_above]
    if isinstance(space, MultiBinary):
        return ["MultiBinary", np.asarray(space.n).tolist()]
    if isinstance(space, Discrete):
        return ["Discrete", space.n, space.start, np.dtype(space.dtype).name]
    return ["MultiDiscrete", space.nvec, space.start]


def rebuild(description: Sequence[Any]) -> Any:
    kind, first, *rest = description
    if kind == "Dict":
        parts = {key: rebuild(part) for key, part in first.items()}
        # Gymnasium sorts a dict's keys, but a flat mask follows their order in the environment.
        return Dict([(key, parts[key]) for key in rest[0]] if rest else parts)
    if kind == "Combinations":
        return Combinations(rebuild(first))
    if kind == "Tuple":
        return Tuple(map(rebuild, first))
    if kind == "Box":
        box = Box(first, rest[0], first.shape, first.dtype)
        if rest[1:]:  # An integer Box holds infinity as its largest number, and these flags.
            box.bounded_below, box.bounded_above = rest[1:]
        return box
    if kind == "MultiBinary":
        return MultiBinary(first)
    if kind == "MultiDiscrete":
        return MultiDiscrete(first, first.dtype, start=rest[0])
    # Only the Gymnasiums that can make a Discrete of another type take one.
    typed: dict[str, Any] = {} if rest[1:] in ([], ["int64"]) else {"dtype": rest[1]}
    return Discrete(first, start=rest[0], **typed)
