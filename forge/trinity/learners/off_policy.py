"""What `sac`, `td3` and `dqn` share: a replay memory, a schedule of steps, and plain networks."""

import copy
import math
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch
from gymnasium.spaces import Box, flatdim
from torch import nn

from forge.core.errors import InputError
from forge.core.own_settings import AlgorithmSettings
from forge.core.settings import setting
from forge.ethyr.torch.rl.one_member.minibatch import Minibatch
from forge.ethyr.torch.rl.one_member.replay import ReplayMemory
from forge.trinity.learners.learner import Learner
from forge.trinity.networks.default import Encoder


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


class Perceptron(nn.Module):
    """Two ReLU layers, with `outputs` numbers for each of the action's."""

    outputs = 1

    def __init__(self, observation_space: Any, action_space: Any, hidden: int = 64) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space, hidden)
        self.layers = perceptron(self.encoder.size, hidden, self.outputs * flatdim(action_space))

    def forward(self, observation: Any) -> Any:
        return self.layers(self.encoder(observation))


class Critic(nn.Module):
    """Estimates the return of taking `actions`, which lie from -1 to 1."""

    def __init__(self, observation_space: Any, action_space: Any, hidden: int = 64) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space, hidden)
        self.layers = perceptron(self.encoder.size + flatdim(action_space), hidden, 1)

    def forward(self, observation: Any, actions: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([self.encoder(observation), actions], 1))


class TwinCritics(nn.ModuleList):
    """Critics that start apart. The lower of their estimates is less often too high."""

    def forward(self, observation: Any, actions: torch.Tensor) -> torch.Tensor:
        """Return `[n, critics]`."""
        return torch.cat([critic(observation, actions).reshape(-1, 1) for critic in self], 1)


class OffPolicy(Learner):
    """Acts at random at first. From then on, it learns from its memory after each rollout."""

    class Settings(AlgorithmSettings):
        memory_size: int = setting(1_000_000, "Steps in a replay memory, over all workers", low=1)
        shared_memory: bool = setting(False, "All members use one replay memory")
        batch_size: int = setting(256, "Samples in an optimiser step, on each worker", low=1)
        replay_ratio: float = setting(1.0, "Optimiser steps for each agent-step", low=0, high=1e3)
        warm_up: int = setting(1000, "Steps of random actions before learning begins", low=0)
        n_step: int | None = setting(
            None,
            "The n of n-step returns. By default, 3 for `dqn` and otherwise 1",
            low=1,
            high=1000,
        )
        tau: float = setting(0.005, "The rate of the target networks' soft updates", low=0, high=1)

    Network = Perceptron
    fixed = MappingProxyType(
        {"clip": math.inf, "entropy": 0.0, "value_weight": 0.0, "gae_lambda": 1.0}
        | {"epochs": 1, "minibatches": 1}
    )
    # Several workers would wait for each other at each of the many optimiser steps.
    defaults = {**Learner.defaults, "run.workers": 1, "run.worlds": 4, "algo.horizon": 50}
    usual_n_step = 1
    played: torch.Tensor
    """The member's agent-steps so far. As a buffer, it is the same on all workers."""

    def setup(self) -> None:
        own = self.settings
        n_step = own.n_step or (1 if getattr(self.network, "state_size", 0) else self.usual_n_step)
        # A search replaces its members in each generation, so none can keep a memory of its own.
        shared = own.shared_memory or self.config.learns_in_a_search
        workers = self.config.run.workers if shared else self.workers_per_member
        self.memory = ReplayMemory(math.ceil(own.memory_size / workers), n_step, shared)
        self.register_buffer("played", torch.zeros(()))
        self.owed = 0.0  # The part of an optimiser step that earlier rollouts have left over

    @property
    def warms_up(self) -> torch.Tensor:
        return self.played < self.settings.warm_up

    def remember(self, rollout: Minibatch) -> int:
        """Add the rollout to the memory, and return the number of optimiser steps that are due."""
        self.memory.add(rollout)
        self.played += len(rollout) * self.workers_per_member
        self.owed += 0 if self.warms_up else self.settings.replay_ratio * len(rollout)
        steps, self.owed = divmod(self.owed, 1)
        return int(steps)


class ActorCritic(OffPolicy):
    """Has two critics, with a target network for each. Set `Critic` in a subclass for your own."""

    Critic: Callable[..., nn.Module] = Critic

    def setup(self) -> None:
        if not isinstance(self.action_space, Box):
            name = type(self).__name__
            raise InputError(
                f"{name} needs a Box of actions, not {self.action_space}. Try dqn or ppo."
            )
        super().setup()
        self.critics = TwinCritics([self.build(type(self).Critic) for _ in range(2)])
        self.target_critics = frozen_copy(self.critics)

    def errors(self, batch: Minibatch, future: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the critics' loss and estimates, given the value of each next observation."""
        targets = batch.rewards + batch.discount * future * ~batch.terminated
        values = self.critics(batch.observations, batch.actions)
        return 0.5 * (values - targets[:, None]).square().sum(1).mean(), values.mean(1)


def without_gradient(module: nn.Module, *inputs: Any) -> torch.Tensor:
    """Call `module` so that a loss reaches its inputs, and not its parameters."""
    constant = {name: own.detach() for name, own in module.named_parameters()}
    return torch.func.functional_call(module, constant, inputs)


def frozen_copy(module: nn.Module) -> Any:
    return copy.deepcopy(module).requires_grad_(False)
