"""Checks on what the user's code hands a worker, so that an error names its cause."""

from typing import Any

import numpy as np
import torch

from forge.blade.adapters import MASK, Spaces
from forge.blade.env import NOBODY, Env, Observations
from forge.core.errors import InputError
from forge.ethyr.torch.rollout import Decision


def check_finite(env: Env, slots: np.ndarray, rows: Observations) -> None:
    for name, values in rows.items():
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            world = _first_world(env, slots[~finite.reshape(len(slots), -1).all(1)])
            raise InputError(f"The environment's {name!r} is NaN or infinite in world {world}.")


def check_masks(spaces: Spaces, env: Env, slots: np.ndarray, seen: Observations) -> None:
    if (
        MASK in seen
        and not seen[MASK].all()
        and not (able := spaces.has_a_choice(seen[MASK])).all()
    ):
        world = _first_world(env, slots[~able])
        raise InputError(f"An action mask in world {world} leaves no legal action.")


def checked_reward(reward: Any, env: Env, playing: np.ndarray) -> np.ndarray:
    reward = np.asarray(reward)
    if reward.shape != env.member.shape:
        raise InputError(f"Rewards must have shape {env.member.shape}, not {reward.shape}.")
    if not np.isfinite(reward).all():  # An empty slot's reward is never used.
        check_finite(env, playing, {"reward": reward[playing]})
    return reward


def checked_decision(decision: Any, device: torch.device) -> Decision:
    if not isinstance(decision, Decision):
        raise InputError(
            f"Sword.decide must return a Decision, not {type(decision).__name__}. To change "
            "the actions, return super().decide(...)._replace(actions=...)."
        )
    return decision._replace(actions=torch.as_tensor(decision.actions, device=device))


def checked_births(births: Any, members: int) -> np.ndarray:
    births = np.asarray(births)
    if births.max(initial=NOBODY) >= members:
        raise InputError(f"God.spawn chose member {births.max()} of only {members}.")
    return births


def _first_world(env: Env, slots: np.ndarray) -> int:
    return env.worlds[slots[0] // env.seats]
