"""Masks that come from a method `action_masks()`, as for sb3-contrib, moved into the info."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from forge.blade.adapters.lifecycle import Adapted
from forge.blade.adapters.old_api import checked_reset, checked_step
from forge.blade.adapters.wrappers import attribute, copies_have, layers
from forge.blade.env import MASK
from forge.core.errors import InputError, brief

METHOD = "action_masks"

MaskMethod = Callable[..., Any]


def mask_method(env: Any) -> MaskMethod | None:
    """An attribute or a property of that name is read anew at each call."""
    if callable(found := attribute(env, METHOD)):
        return found
    declared = any(hasattr(type(layer), METHOD) for layer in layers(env))  # It may need a reset.
    return (lambda: attribute(env, METHOD)) if declared or found is not None else None


def with_mask(info: Any, mask: Any) -> Any:
    """A copy of `info` with `mask`, unless it has one already."""
    return info if info and info.get(MASK) is not None else {**(info or {}), MASK: mask}


class AgentsMasks:
    """The method may take an agent's name, or give the masks of all agents, or the mover's."""

    def __init__(self, method: MaskMethod, names: Sequence[Any] | None) -> None:
        self._method, self._names = method, list(names or ())
        try:
            inspect.signature(method).bind()
            self._takes_name = False
        except TypeError:
            self._takes_name = True

    def add_to(self, infos: Any, acting: Sequence[Any], in_turns: bool = False) -> dict[Any, Any]:
        masks = self._of(acting, in_turns) if acting else {}
        infos = dict(infos or {})
        return infos | {name: with_mask(infos.get(name), masks.get(name)) for name in acting}

    def _of(self, acting: Sequence[Any], in_turns: bool) -> Mapping[Any, Any]:
        if self._takes_name:
            return {name: self._method(name) for name in acting}
        masks = self._method()
        if isinstance(masks, Mapping) and any(name in masks for name in acting):
            return masks
        if in_turns:
            return dict.fromkeys(acting, masks)
        return by_agent(masks, self._names or acting, f"{METHOD}()")


def by_agent(masks: Any, names: Sequence[Any], source: str) -> dict[Any, Any]:
    """From a mask for each of the agents `names`, in their order."""
    listed = isinstance(masks, list | tuple | np.ndarray) and len(masks) == len(names)
    if not listed or any(map(np.isscalar, masks)):
        raise InputError(
            f"With several agents, {source} must give a mask for each of {brief(list(names))}, "
            f"not {brief(masks)}."
        )
    return dict(zip(names, masks, strict=True))


class MaskedGame(Adapted):
    """A PettingZoo parallel environment whose masks come from a method."""

    def __init__(self, env: Any, method: MaskMethod) -> None:
        self.env, self._masks = env, AgentsMasks(method, getattr(env, "possible_agents", None))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, seed: int) -> tuple[Any, ...]:
        observations, infos = checked_reset(self.env, seed)
        return observations, self._masks.add_to(infos, self.env.agents)

    def step(self, actions: Mapping[Any, Any]) -> tuple[Any, ...]:
        *outcome, infos = checked_step(self.env, actions)
        return *outcome, self._masks.add_to(infos, self.env.agents)


class BatchMasks:
    """Of a vector environment that has the method, or whose copies have it."""

    def __init__(self, env: Any) -> None:
        self._env, self._own = env, mask_method(env)
        self._of_copies = self._own is None and copies_have(env, METHOD)
        self._each: list[Any] = []
        if self._of_copies and isinstance(env.unwrapped, SyncVectorEnv):
            self._each = [mask_method(copy) for copy in env.unwrapped.envs]
            self._of_copies = all(self._each)

    def __bool__(self) -> bool:
        return self._own is not None or self._of_copies

    def add_to(self, infos: Any, acting: np.ndarray) -> Any:
        """`acting` flags the worlds that are in an episode. The others may have no mask to give."""
        if infos and infos.get(MASK) is not None:
            return infos
        if self._own and not _is_by_world(given := self._own(), len(acting)):
            return {**(infos or {}), MASK: given}
        if not (self._own or self._each):
            given = self._env.unwrapped.call(METHOD)
        masks = np.full(len(acting), None)
        for world in np.flatnonzero(acting):
            masks[world] = self._each[world]() if self._each else given[world]
        return {**(infos or {}), MASK: masks, f"_{MASK}": acting}


def _is_by_world(masks: Any, worlds: int) -> bool:
    """Whether it lists each world's mask, and not each part's masks for all the worlds."""
    if not isinstance(masks, list | tuple) or len(masks) != worlds:
        return False
    return isinstance(masks, list) or not all(
        isinstance(part, np.ndarray) and part.ndim > 1 and len(part) == worlds for part in masks
    )
