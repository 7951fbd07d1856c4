"""Double Q-learning with a replay memory (Mnih et al., 2015; van Hasselt et al., 2016)."""

from collections.abc import Iterator
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import nn

from forge.core.errors import InputError
from forge.core.settings import setting
from forge.ethyr.torch.rl.one_member.minibatch import Minibatch
from forge.ethyr.torch.rl.one_member.network import Outputs
from forge.ethyr.torch.rl.one_member.soft_update import SoftUpdate
from forge.trinity.learners.off_policy import OffPolicy, frozen_copy


class DQN(OffPolicy):
    """The network chooses the next action, and its target network says what that is worth."""

    class Settings(OffPolicy.Settings):
        batch_size: int = setting(64, "Samples in an optimiser step, on each worker", low=1)
        replay_ratio: float = setting(0.25, "Optimiser steps for each agent-step", low=0, high=1e3)
        epsilon: float = setting(0.02, "The final probability of a random action", low=0, high=1)
        exploration: int = setting(
            10_000, "The number of steps over which epsilon falls from 1", low=1
        )

    usual_n_step = 3
    logs = ("q",)

    def setup(self) -> None:
        if not isinstance(space := self.action_space, Discrete):
            raise InputError(f"DQN needs one Discrete action, not {space}. Try sac or ppo.")
        super().setup()
        self.target = frozen_copy(self.network)

    def act(self, observations: Any, outputs: Outputs, greedy: bool) -> torch.Tensor:
        q, own = outputs.raw, self.settings  # An illegal action has minus infinity.
        if not greedy:
            progress = ((self.played - own.warm_up) / own.exploration).clamp(0, 1)
            explores = torch.rand_like(q[:, :1]) < 1 - progress * (1 - own.epsilon)
            q = torch.where(explores & q.isfinite(), torch.rand_like(q), q)
        return q.argmax(1)

    def learn(self, rollout: Minibatch) -> Iterator[Any]:
        steps, own = self.remember(rollout), self.settings
        follow = SoftUpdate(self.target, self.network, own.tau)
        yield from self.memory.steps(self.loss, own.batch_size, steps, then=follow)

    def loss(self, batch: Minibatch) -> Any:
        with torch.no_grad():
            best = batch.next_outputs().raw.argmax(1, keepdim=True)
            future = batch.next_outputs(self.target).raw.gather(1, best)[:, 0]
            # After an agent's last step no action may be legal, so all values are minus infinity.
            future = torch.where(batch.terminated | (future == -torch.inf), 0, future)
        q = batch.outputs.raw.gather(1, batch.actions)[:, 0]
        return nn.functional.huber_loss(q, batch.rewards + batch.discount * future), {"q": q}
