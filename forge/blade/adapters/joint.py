"""Gymnasium environments that hold several agents, as those of `lbforaging` and `rware` do.

Their spaces have a part for each agent, and their `step` gives a reward for each.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete, Tuple

from forge.blade.adapters.actions import as_masked
from forge.blade.adapters.codec import Codec
from forge.blade.adapters.lifecycle import Adapted
from forge.blade.adapters.mask_methods import METHOD, MaskMethod, by_agent, with_mask
from forge.blade.adapters.masks import INFO_KEYS, mask_in
from forge.blade.adapters.nesting import children, is_nested
from forge.blade.adapters.old_api import checked_reset, checked_step
from forge.blade.adapters.spaces import Spaces
from forge.blade.adapters.wrappers import attribute
from forge.blade.env import MASK
from forge.core.errors import InputError, brief

_EVERYONE = "__all__"  # RLlib's key for the end of an episode


def holds_several_agents(env: Any, masks: MaskMethod | None) -> bool:
    """It resets `env` and takes one step, as only the reward tells.

    With one reward for all the parts, one agent is in control of them.
    """
    seen, action = env.observation_space, env.action_space
    if not (parts := _parts(action)) or parts.keys() != _parts(seen).keys():
        return False
    if attribute(env, "reward_space") is not None:  # MO-Gymnasium's rewards are objectives.
        return False
    observation, info = checked_reset(env, 0, batched=True)
    try:
        game = JointGame(env, masks)
        game.begin(observation, info)
        first = game.joint_action({})
    except InputError:  # Its observation or its mask is not divided among agents.
        return False
    reward = checked_step(env, first, batched=True)[1]
    return isinstance(reward, Mapping) or np.shape(reward)[:1] == (len(parts),)


def _parts(space: Any) -> dict[Any, Any]:
    """What would be each agent's space: an item of a Tuple or Dict, or a row of an array."""
    if is_nested(space):
        return dict(children(space))
    if isinstance(space, MultiDiscrete) and space.shape and space.shape[0] > 1:
        return {row: space[row] for row in range(space.shape[0])}
    if isinstance(space, Box) and len(space.shape) > 1 and space.shape[0] > 1:
        ends = enumerate(zip(space.low, space.high, strict=True))
        return {row: Box(low, high, dtype=low.dtype.type) for row, (low, high) in ends}
    return {}


class JointGame(Adapted):
    """Such an environment as a PettingZoo parallel one.

    The agents of Dicts have their keys, and others are `agent_0`, `agent_1` and so on.
    """

    def __init__(self, env: Any, masks: MaskMethod | None) -> None:
        self.env, self._masks = env, masks
        self._named = isinstance(env.action_space, Dict)
        self._observations, self._actions = _parts(env.observation_space), _parts(env.action_space)
        self._keys = {key if self._named else f"agent_{key}": key for key in self._actions}
        self.possible_agents = list(self._keys)
        self.agents: list[Any] = []
        self._latest: dict[Any, tuple[Any, Any]] = {}
        self._codecs: dict[Any, tuple[Spaces, Codec]] = {}

    def observation_space(self, name: Any) -> Any:
        return self._observations[self._keys[name]]

    def action_space(self, name: Any) -> Any:
        return self._actions[self._keys[name]]

    def reset(self, seed: int) -> tuple[dict[Any, Any], dict[Any, Any]]:
        return self.begin(*checked_reset(self.env, seed, batched=True))

    def begin(self, observation: Any, info: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
        observations = self._divided(observation, "observation")
        self.agents, self._latest = list(observations), {}
        return self._seen(observations, info)

    def step(self, actions: Mapping[Any, Any]) -> tuple[dict[Any, Any], ...]:
        result = checked_step(self.env, self.joint_action(actions), batched=True)
        observation, reward, terminated, truncated, info = result
        rewards = self._divided(reward, "reward")
        died, cut_short = self._ends(terminated, "terminated"), self._ends(truncated, "truncated")
        self.agents = [name for name in self.agents if not (died[name] or cut_short[name])]
        observations, infos = self._seen(self._divided(observation, "observation"), info)
        return observations, rewards, died, cut_short, infos

    def joint_action(self, actions: Mapping[Any, Any]) -> Any:
        """An agent that the environment still shows, though it has ended, needs an action too."""
        moves = {n: actions[n] if n in actions else self._first_legal(n) for n in self._latest}
        if self._named:
            return moves
        return (tuple if isinstance(self.env.action_space, Tuple) else np.array)([*moves.values()])

    def _first_legal(self, name: Any) -> Any:
        observation, info = self._latest[name]
        if name not in self._codecs:
            action = as_masked(self.action_space(name), mask_in(observation, info))
            spaces = Spaces([self.observation_space(name)], [action])
            self._codecs[name] = spaces, Codec(spaces, self.observation_space(name), action)
        spaces, codec = self._codecs[name]
        codec.write(seen := spaces.empty(1), 0, observation, info, used=False)
        return codec.actions(spaces.legal_actions(seen[MASK]))[0]

    def _seen(self, observations: dict[Any, Any], info: Any) -> tuple[Any, Any]:
        infos = self._infos(info)
        if self._masks and self.agents:
            masks = self._masks_by_agent(self._masks(), f"{METHOD}()")
            infos = {name: with_mask(infos[name], masks.get(name)) for name in infos}
        self._latest = {name: (seen, infos[name]) for name, seen in observations.items()}
        return observations, infos

    def _infos(self, info: Any) -> dict[Any, Any]:
        """An info for each agent, from a list or dict of those, or from one that they share."""
        if isinstance(info, list) and info:
            return self._divided(info, "info")
        info = dict(info or {})
        shared = {k: v for k, v in info.items() if k not in self._keys and k not in INFO_KEYS}
        joint = mask_in(None, info)
        masks = {} if joint is None else self._masks_by_agent(joint, f"info[{MASK!r}]")
        own = {name: info[name] for name in self._keys if isinstance(info.get(name), Mapping)}
        return {name: {**shared, MASK: masks.get(name), **own.get(name, {})} for name in self._keys}

    def _masks_by_agent(self, masks: Any, source: str) -> Mapping[Any, Any]:
        return masks if isinstance(masks, Mapping) else by_agent(masks, list(self._keys), source)

    def _ends(self, flags: Any, role: str) -> dict[Any, bool]:
        if not isinstance(flags, Mapping) and not np.ndim(flags):
            return dict.fromkeys(self._keys, bool(flags))
        everyone = isinstance(flags, Mapping) and flags.get(_EVERYONE)
        own = self._divided(flags, role)
        return {name: bool(everyone or own.get(name)) for name in self._keys}

    def _divided(self, values: Any, role: str) -> dict[Any, Any]:
        if self._named and isinstance(values, Mapping):
            return {name: values[name] for name in self._keys if name in values}
        if isinstance(values, list | tuple | np.ndarray) and len(values) == len(self._keys):
            return dict(zip(self._keys, values, strict=True))
        raise InputError(
            f"The environment has {len(self._keys)} agents, so its {role} must have a part for "
            f"each, not be {brief(values)}."
        )
