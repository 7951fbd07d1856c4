"""Soft actor-critic, with a learned temperature (Haarnoja et al., 2018)."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from gymnasium.spaces import flatdim
from torch import nn

from forge.core.settings import setting
from forge.ethyr.torch.rl.one_member.minibatch import Minibatch
from forge.ethyr.torch.rl.one_member.network import Outputs
from forge.ethyr.torch.rl.one_member.soft_update import SoftUpdate
from forge.trinity.learners.off_policy import ActorCritic, OffPolicy, Perceptron, without_gradient

_LOG_STD_RANGE = -20.0, 2.0


class Actor(Perceptron):
    outputs = 2

    def forward(self, observation: Any) -> Any:
        means, log_std = super().forward(observation).chunk(2, 1)
        return means, {"log_std": log_std}


class SAC(ActorCritic):
    """The critics, the actor and the temperature take their steps together, from one loss."""

    class Settings(OffPolicy.Settings):
        temperature: float = setting(
            0.1,
            "The initial weight of the entropy bonus, which is then learned",
            low=1e-8,
            high=1e3,
        )
        target_entropy: float = setting(
            -1.0,
            "The entropy that the temperature aims for, per dimension of the action",
            low=-20,
            high=0.69,
        )

    Network = Actor
    logs = ("critic_loss", "actor_loss", "q", "temperature", "policy_entropy")

    def setup(self) -> None:
        super().setup()
        self.log_temperature = nn.Parameter(torch.tensor(math.log(self.settings.temperature)))

    def sample(self, outputs: Outputs) -> tuple[torch.Tensor, torch.Tensor]:
        """Draw a normal number and squash it by tanh. Returns the actions and their log-density."""
        log_std = outputs.extras.get("log_std", outputs.policy.log_std).clamp(*_LOG_STD_RANGE)
        noise = torch.randn_like(outputs.raw)
        drawn = outputs.raw + log_std.exp() * noise
        normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        # The last term is log(1 - tanh²), in a form that stays finite.
        squashing = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
        return drawn.tanh(), (normal - squashing).sum(1)

    def act(self, observations: Any, outputs: Outputs, greedy: bool) -> torch.Tensor:
        if greedy:
            return outputs.raw.tanh()
        uniform = 2 * torch.rand_like(outputs.raw) - 1
        return torch.where(self.warms_up, uniform, self.sample(outputs)[0])

    def learn(self, rollout: Minibatch) -> Iterator[Any]:
        steps, own = self.remember(rollout), self.settings
        follow = SoftUpdate(self.target_critics, self.critics, own.tau)
        yield from self.memory.steps(self.loss, own.batch_size, steps, then=follow)

    def loss(self, batch: Minibatch) -> Any:
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            actions, log_prob = self.sample(batch.next_outputs())
            future = self.target_critics(batch.next_observations, actions).amin(1)
        critic_loss, q = self.errors(batch, future - temperature * log_prob)

        actions, log_prob = self.sample(batch.outputs)
        values = without_gradient(self.critics, batch.observations, actions)
        actor_loss = (temperature * log_prob - values.amin(1)).mean()

        target = self.settings.target_entropy * flatdim(self.action_space)
        temperature_loss = -(self.log_temperature * (log_prob.detach() + target)).mean()
        logged = {"critic_loss": critic_loss, "actor_loss": actor_loss, "q": q}
        logged |= {"temperature": temperature, "policy_entropy": -log_prob}
        return critic_loss + actor_loss + temperature_loss, logged
