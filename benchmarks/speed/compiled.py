"""Training in compiled environments, beside JAX, the arithmetic limit and the last release."""

import functools
import math
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import nn

from benchmarks.common import Rounds, Row, in_turns, speed, spread
from benchmarks.peers import programs
from forge.blade.compiled import CompiledEnv

PPO_UPDATES, GENERATIONS = 45, 40  # As in the JAX programs
PPO_TARGETS = {16: 2, 32: 2, 48: 2, 64: 2, 128: 1.5, 256: 1.2}  # By width
ES_TARGETS = {16: 1, 64: 2}
RELEASE, RELEASE_UPDATES, RELEASE_TARGET = "6b7a2ca", 20, 30

ES = {
    "env": {"id": "compiled:Pendulum-v1", "normalize_observations": False},
    "es.sigma": 0.1,
    "optim.lr": 0.05,
}
RLTOOLS = {
    "run.worlds": 4,
    "algo": {"horizon": 1024, "epochs": 2, "minibatches": 16, "discount": 0.9, "entropy": 0},
    "optim.lr": 0.001,
}
RLTOOLS_STEPS, RLTOOLS_TARGET = 300_000, 0.4
OPERATIONS = 122_000
"""In the matrix products of one step: both towers forward, and two epochs forward and backward."""


class Swing(CompiledEnv):
    """A pendulum, as a user might write it."""

    observation_space, action_space = Box(-8, 8, (3,)), Box(-2, 2, (1,))
    fields = {"angle": float, "speed": float}
    max_ticks = 200

    def reset(self, rng: Any) -> None:
        self.angle, self.speed = rng.uniform(-math.pi, math.pi), rng.uniform(-1, 1)

    def observe(self, out: Any) -> None:
        out[0], out[1], out[2] = math.cos(self.angle), math.sin(self.angle), self.speed

    def step(self, action: Any, rng: Any) -> tuple[float, bool]:
        from_the_top = (self.angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_the_top**2 + 0.1 * self.speed**2 + 0.001 * action[0] ** 2
        self.speed += 0.05 * (15 * math.sin(self.angle) + 3 * action[0])
        self.speed = min(max(self.speed, -8), 8)
        self.angle += 0.05 * self.speed
        return -cost, False


class Towers(nn.Module):
    """RLtools' actor and critic: each has two ReLU layers of 64 units."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.actor = _tower(observation_space.shape[0], action_space.shape[0])
        self.critic = _tower(observation_space.shape[0], 1)

    def forward(self, seen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.actor(seen), self.critic(seen)


def _tower(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def ppo() -> Iterator[Row]:
    for members in (1, 8):
        for width, target in PPO_TARGETS.items():
            if members > 1 and width not in (16, 64):
                continue
            settings = {"network.hidden": width, "run.worlds": 64 * members, "NPOP": members}
            ours = functools.partial(speed, "cartpole", updates=PPO_UPDATES, settings=settings)
            measure = f"`cartpole` at width {width}" + f", with {members} members" * (members > 1)
            flags = "--hidden", width, "--members", members
            yield programs.beside_jax(measure, ours, target, "jax_ppo.py", *flags)


def es() -> Iterator[Row]:
    for width, target in ES_TARGETS.items():
        settings = ES | {"network.hidden": width}
        ours = functools.partial(speed, "cartpole-es", updates=GENERATIONS, settings=settings)
        measure = f"ES on Pendulum with 256 members, at width {width}"
        yield programs.beside_jax(measure, ours, target, "jax_es.py", "--hidden", width)


def limit() -> Iterator[Row]:
    measure = "RLtools' PPO on Pendulum, with your own environment and module"
    if not programs.BENCH.exists():
        yield Row(measure, "Not measured: it needs `../shared`", "", None)
        return
    ours = functools.partial(speed, "general", env=Swing, network=Towers, settings=RLTOOLS)
    ours(members=1, updates=1)  # Compiling is start-up.
    rates, shares = [], []
    for seed in Rounds.seeds():
        rates.append(ours(members=1, steps=RLTOOLS_STEPS, seed=seed))
        shares.append(rates[-1] * OPERATIONS / programs.operations_per_second())
    result = f"{median(rates):,.0f}: {spread(shares, '.0%')} of the limit"
    yield Row(measure, result, f"{RLTOOLS_TARGET:.0%}", median(shares) >= RLTOOLS_TARGET)


def particles() -> Iterator[Row]:
    with programs.checked_out(RELEASE) as folder:
        for recipe in ("spread", "tag"):
            if folder is None:
                yield Row(f"`{recipe}`", programs.NO_HISTORY, "", None)
                continue

            def released(seed: int, recipe: str = recipe) -> float:
                call = f"common.speed({recipe!r}, updates={RELEASE_UPDATES}, seed={seed})"
                return programs.number_from(folder, f"import common; print({call})")

            released(0)  # It compiles its kernels.
            ours = functools.partial(speed, recipe, seconds=2)
            yield in_turns(f"`{recipe}`", ours, released, f"commit `{RELEASE}`", RELEASE_TARGET)
