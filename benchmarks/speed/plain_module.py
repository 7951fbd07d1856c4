"""A user's own module in Forge, and the same layers in Stable-Baselines3.

Both learn by PPO with one pass over each rollout. Stable-Baselines3 has eight worlds through their
Gymnasium form: as it is registered, and with others who stand still and so cost almost nothing.
"""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import flatdim
from torch import nn

import forge.blade.export  # noqa: F401
from benchmarks.common import Rounds, Row, speed, spread
from benchmarks.peers import programs

SECONDS, WIDTH = 15, 64
RELEASE = "87266f2"
PEER_WORLDS, PEER_TICKS, PEER_UPDATES = 8, 256, 3


class Plain(nn.Module):
    """What Stable-Baselines3's `MlpPolicy` builds: two towers on the flattened inputs."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.materials = int(observation_space["tiles"].nvec.max())
        self.actor = _tower(flatdim(observation_space), flatdim(action_space))
        self.critic = _tower(flatdim(observation_space), 1)

    def forward(self, seen: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        tiles = (seen["tiles"].unsqueeze(-1) == torch.arange(self.materials)).float()
        flat = torch.cat([part.flatten(1) for part in (tiles, seen["agents"], seen["targets"])], 1)
        return self.actor(flat), self.critic(flat)


def _tower(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def rows() -> Iterator[Row]:
    speed("forage", network=Plain, updates=1)  # Compiling is start-up.
    rounds = [
        (_forge(n), _forge(n, compiled=False), _peer(n, "forager"), _peer(n, "still"))
        for n in Rounds.seeds()
    ]
    compiled, plain, theirs, still = map(np.array, zip(*rounds, strict=True))
    for name, ours in (("compiled", compiled), ("with `network.compiled = false`", plain)):
        yield Row(
            f"A plain `nn.Module` of your own, {name}",
            f"{median(ours):,.0f} against {median(theirs):,.0f}: {spread(ours / theirs, '.1f')} "
            f"times Stable-Baselines3, or {median(ours / still):.1f} if its others stand still",
            "10",
            bool(median(ours / theirs) >= 10),
        )


def against_release() -> Iterator[Row]:
    measure = f"The same against commit `{RELEASE}`"
    with programs.checked_out(RELEASE) as folder:
        if folder is None:
            yield Row(measure, programs.NO_HISTORY, "", None)
            return

        def released(seed: int) -> float:
            code = f"import plain_module; print(plain_module._forge({seed}))"
            return programs.number_from(folder, code)

        released(0), _forge(0)  # Compiling is start-up.
        rounds = [(_forge(seed), released(seed)) for seed in Rounds.seeds()]
    ours, theirs = map(median, zip(*rounds, strict=True))
    ratios = [own / other for own, other in rounds]
    result = f"{ours:,.0f} against {theirs:,.0f}: {spread(ratios, '.1f')} times"
    yield Row(measure, result, "3", median(ratios) >= 3)


def _forge(seed: int, compiled: bool = True) -> float:
    settings = {"network.compiled": compiled}
    return speed("forage", network=Plain, settings=settings, seconds=SECONDS, seed=seed)


def _peer(seed: int, others: str) -> float:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def world() -> gymnasium.Env:
        return gymnasium.wrappers.FlattenObservation(
            gymnasium.make("forge/Survival-v0", others=others)
        )

    torch.set_num_threads(1)
    rollout = PEER_WORLDS * PEER_TICKS
    worlds = make_vec_env(world, PEER_WORLDS, seed)
    model = PPO(
        "MlpPolicy", worlds, n_steps=PEER_TICKS, batch_size=rollout // 8, n_epochs=1, device="cpu"
    )
    model.learn(rollout)  # Making the worlds and filling them is start-up.
    started = time.process_time()
    model.learn(PEER_UPDATES * rollout, reset_num_timesteps=False)
    return PEER_UPDATES * rollout / (time.process_time() - started)
