"""Between Gymnasium's spaces and the flat arrays that workers pass around."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim

from forge.blade.adapters.padding import common_action, common_observation, corner
from forge.blade.env import Observations
from forge.core.errors import InputError

MASK = "action_mask"
_SMALLEST_IMAGE = 5


class Spaces:
    """What every agent of an environment sees and does, padded to fit them all.

    An observation is an array for each leaf of its space, named by its path (`"goal.0"`, or
    `"observation"` if there is none), and a `MASK` of `outputs` flags. An action is `parts`
    numbers: choices from 0, each below its entry of `sizes`, or else the numbers of a Box.
    """

    def __init__(self, observations: Sequence[Any], actions: Sequence[Any]) -> None:
        self.observation: Any = common_observation(list(map(without_mask, observations)))
        self.action: Any = common_action(actions)
        self.leaves = {leaf_name(path): leaf for path, leaf in walk(self.observation)}
        if not self.leaves:
            raise InputError(f"The observation space {observations[0]} holds nothing to see.")
        self.outputs, self.sizes = flatdim(self.action), _sizes(self.action)
        self.parts = len(self.sizes) or self.outputs
        self.starts = np.cumsum((0, *self.sizes[:-1]))
        self.action_type = np.int32 if self.sizes else np.float32

    def empty(self, rows: int) -> Observations:
        seen = {
            name: np.zeros((rows, *leaf.shape), _stored_type(leaf))
            for name, leaf in self.leaves.items()
        }
        return {**seen, MASK: np.ones((rows, self.outputs), bool)}

    def shapes(self) -> dict[str, Any]:
        """All that a network needs to be the same, if it is to play in other spaces."""
        seen = {name: (leaf.shape, flatdim(leaf)) for name, leaf in self.leaves.items()}
        return {"observations": seen, "choices": self.sizes, "outputs": self.outputs}

    def bounded(self, actions: np.ndarray) -> np.ndarray:
        """A policy's `[..., parts]` actions, with -1 to 1 stretched over the bounds of a Box."""
        return actions if self.sizes else _stretch(actions, self.action)

    def has_a_choice(self, masks: np.ndarray) -> np.ndarray:
        """For each row of `masks`, whether every part of the action has a legal choice."""
        if not isinstance(self.action, Discrete | MultiDiscrete):
            return np.ones(len(masks), bool)
        return np.logical_or.reduceat(masks, self.starts, axis=1).min(axis=1)

    def allows(self, seen: Observations, rows: np.ndarray, actions: np.ndarray) -> bool:
        """Whether the masks in `rows` allow `actions[len(rows), parts]`."""
        if not isinstance(self.action, Discrete | MultiDiscrete):
            return True
        return bool(seen[MASK][rows[:, None], actions + self.starts].all())


class Codec:
    """Fits one agent's own spaces into the common ones."""

    def __init__(self, common: Spaces, observation: Any, action: Any) -> None:
        wider = Spaces([common.observation, observation], [common.action, action])
        if wider.shapes() != common.shapes():
            raise InputError(
                f"An agent's spaces ({observation}, {action}) are larger than those of the agents "
                "that the environment began with. List every agent in possible_agents."
            )
        self._action, self._fits = action, action == common.action
        self._leaves = [
            (leaf_name(path), path, leaf.shape, corner(leaf.shape), getattr(leaf, "start", None))
            for path, leaf in walk(without_mask(observation))
        ]
        self._parts = len(_sizes(action)) or flatdim(action)
        self._places = np.arange(flatdim(action))
        self._unmasked = np.zeros(common.outputs, bool)
        if isinstance(action, MultiDiscrete):
            self._unmasked[common.starts[self._parts :]] = (
                True  # A part that it lacks has one choice.
            )
            spans = zip(common.starts, _sizes(action), strict=False)
            self._places = np.concatenate([start + np.arange(size) for start, size in spans])
        self._unmasked[self._places] = True

    def write(self, out: Observations, row: int | slice, observation: Any, info: Any) -> None:
        """Store an observation in a `row`, or a vector environment's batch of them in a slice."""
        batch = out[MASK][row].shape[:-1] if isinstance(row, slice) else ()
        for name, path, shape, place, start in self._leaves:
            value = observation
            try:
                for key in path:
                    value = value[key]
                value = np.asarray(value).reshape(batch + shape)
                out[name][(row, *place)] = value if start is None else value - start
            except (LookupError, TypeError, ValueError) as error:
                raise InputError(
                    f"The environment's {name!r} does not fit its space, of shape {shape}: {error}."
                ) from None
        out[MASK][row] = self._unmasked
        mask = observation.get(MASK) if isinstance(observation, dict) else None
        if mask is None and info:
            mask = info.get(MASK)
        if mask is not None:
            out[MASK][row, self._places] = self._flat_mask(mask, batch)

    def _flat_mask(self, mask: Any, batch: tuple[int, ...]) -> np.ndarray:
        pieces = mask if isinstance(mask, tuple) else [mask]
        flat = np.concatenate([np.reshape(piece, (*batch, -1)) for piece in pieces], -1)
        if flat.shape[-1] != len(self._places):
            raise InputError(
                f"An action mask has {flat.shape[-1]} flags, but {self._action} needs "
                f"{len(self._places)}."
            )
        return flat != 0

    def actions(self, actions: np.ndarray) -> np.ndarray:
        """`[n, parts]` of the common space, as `n` of the agent's own."""
        space, own = self._action, actions[:, : self._parts]
        if isinstance(space, Box) and not self._fits:
            own = _stretch(own, space)
        own = own.reshape(len(own), *space.shape) + getattr(space, "start", 0)
        if isinstance(space, Box) and space.dtype.kind != "f":
            own = own.round()
        own = own.astype(space.dtype)
        return own.clip(space.low, space.high) if isinstance(space, Box) else own


def walk(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf of a space, after the keys that lead to it."""
    if isinstance(space, Dict | Tuple):
        for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from walk(part, (*path, key))
    else:
        yield path, space


def leaf_name(path: Sequence[Any]) -> str:
    return ".".join(map(str, path)) or "observation"


def image_shape(leaf: Any) -> tuple[int, int, int] | None:
    """Channels, rows and columns, for a Box of three axes or of two axes of bytes."""
    if not isinstance(leaf, Box) or len(leaf.shape) < (2 if leaf.dtype == np.uint8 else 3):
        return None
    shape = (1, *leaf.shape)[-max(len(leaf.shape), 3) :]
    if len(shape) == 4:  # A stack of frames.
        shape = shape[0] * shape[3], shape[1], shape[2]
    elif shape[-1] < shape[0]:
        shape = shape[-1], *shape[:-1]
    if len(shape) != 3 or min(shape[1:]) < _SMALLEST_IMAGE:
        return None
    return shape[0], shape[1], shape[2]


def without_mask(space: Any) -> Any:
    if isinstance(space, Dict) and MASK in space.spaces:
        return Dict({key: part for key, part in space.items() if key != MASK})
    return space


def _sizes(action: Any) -> tuple[int, ...]:
    if isinstance(action, Box):
        return ()
    if isinstance(action, MultiBinary):
        return (2,) * flatdim(action)
    return tuple(np.ravel(action.n if isinstance(action, Discrete) else action.nvec).tolist())


def _stored_type(leaf: Any) -> type:
    if isinstance(leaf, Box):
        return np.uint8 if leaf.dtype == np.uint8 else np.float32
    return np.int8 if isinstance(leaf, MultiBinary) else np.int32


def _stretch(actions: np.ndarray, space: Box) -> np.ndarray:
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    finite = np.isfinite(low) & np.isfinite(high)
    bottom, top = np.where(finite, low, -1), np.where(finite, high, 1)
    return (bottom + (actions + 1) / 2 * (top - bottom)).clip(low, high).astype(np.float32)
