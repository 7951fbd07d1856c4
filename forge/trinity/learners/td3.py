"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from collections.abc import Iterator
from typing import Any

import torch

from forge.core.settings import setting
from forge.ethyr.torch.rl.one_member.minibatch import Minibatch
from forge.ethyr.torch.rl.one_member.network import Outputs
from forge.ethyr.torch.rl.one_member.soft_update import SoftUpdate
from forge.trinity.learners.off_policy import ActorCritic, OffPolicy, frozen_copy, without_gradient


class TD3(ActorCritic):
    """A deterministic actor, which takes a step after every few of the critics'."""

    class Settings(OffPolicy.Settings):
        noise: float = setting(
            0.1, "The standard deviation of the exploration noise", low=0, high=2
        )
        target_noise: float = setting(
            0.2, "The standard deviation of the noise on target actions", low=0, high=2
        )
        noise_clip: float = setting(
            0.5, "The noise on target actions is clipped to this size", low=0, high=2
        )
        policy_delay: int = setting(
            2, "The critics' optimiser steps for each of the actor's", low=1
        )

    logs = ("critic_loss", "actor_loss", "q")

    def setup(self) -> None:
        super().setup()
        self.target_actor, self.critic_steps = frozen_copy(self.network), 0

    def act(self, observations: Any, outputs: Outputs, greedy: bool) -> torch.Tensor:
        best = outputs.raw.tanh()
        if greedy:
            return best
        noisy = (best + self.settings.noise * torch.randn_like(best)).clamp(-1, 1)
        return torch.where(self.warms_up, 2 * torch.rand_like(best) - 1, noisy)

    def learn(self, rollout: Minibatch) -> Iterator[Any]:
        yield from self.train_both(self.remember(rollout))

    def train_both(self, steps: int) -> Iterator[Any]:
        """Yield `steps` optimiser steps of the critics, with the actor's among them."""
        follow_critics = SoftUpdate(self.target_critics, self.critics, self.settings.tau)
        follow_actor = SoftUpdate(self.target_actor, self.network, self.settings.tau)
        for _ in range(steps):
            batch = self.memory.sample(self.settings.batch_size)
            yield self.minimise(self.critic_loss(batch), of=self.critics)
            self.critic_steps += 1
            if self.critic_steps % self.settings.policy_delay == 0:
                yield self.minimise(self.actor_loss(batch), of=self.network)
                follow_critics()
                follow_actor()

    def train_critics(self, steps: int) -> Iterator[Any]:
        """Yield optimiser steps that fit the critics to the actor as it is now."""
        SoftUpdate(self.target_actor, self.network, 1.0)()
        follow = SoftUpdate(self.target_critics, self.critics, self.settings.tau)
        yield from self.memory.steps(self.critic_loss, self.settings.batch_size, steps, follow)

    def train_actor(self, steps: int) -> Iterator[Any]:
        """Yield optimiser steps that take the actor up the first critic's estimate."""
        yield from self.memory.steps(self.actor_loss, self.settings.batch_size, steps)

    def reset_targets(self) -> None:
        SoftUpdate(self.target_actor, self.network, 1.0)()
        SoftUpdate(self.target_critics, self.critics, 1.0)()

    def critic_loss(self, batch: Minibatch) -> Any:
        with torch.no_grad():
            best, limit = batch.next_outputs(self.target_actor).raw.tanh(), self.settings.noise_clip
            noise = (self.settings.target_noise * torch.randn_like(best)).clamp(-limit, limit)
            actions = (best + noise).clamp(-1, 1)
            future = self.target_critics(batch.next_observations, actions).amin(1)
        loss, q = self.errors(batch, future)
        return loss, {"critic_loss": loss, "q": q}

    def actor_loss(self, batch: Minibatch) -> Any:
        actions = batch.outputs.raw.tanh()
        loss = -without_gradient(self.critics[0], batch.observations, actions).mean()
        return loss, {"actor_loss": loss}
