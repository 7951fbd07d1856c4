"""The maths of actor-critic learning, as pure functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

STATISTICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")


class Objective(NamedTuple):
    """The weights of the loss. With an infinite `clip` it is the plain policy gradient.

    Each is a number, or `[P]` for a policy, or any shape that broadcasts for `actor_critic`.
    """

    clip: Any
    value_weight: Any
    entropy_weight: Any

    def by_member(self) -> dict[str, np.ndarray]:
        """Return the weights that differ by member, by name."""
        weights = self._asdict().items()
        return {name: np.asarray(own, np.float32) for name, own in weights if np.ndim(own)}


class Terms(NamedTuple):
    """A named tuple of the three terms of PPO's loss, for each sample."""

    policy_loss: torch.Tensor
    value_loss: torch.Tensor
    entropy: torch.Tensor

    def weighted(self, value_weight: Any, entropy_weight: Any) -> torch.Tensor:
        return self.policy_loss + value_weight * self.value_loss - entropy_weight * self.entropy


def advantages(
    rewards: torch.Tensor,
    values: torch.Tensor,
    ended: torch.Tensor,
    discount: float | torch.Tensor,
    gae_lambda: float | torch.Tensor,
) -> torch.Tensor:
    """Generalised advantage estimates (Schulman et al., 2016).

    `rewards` and `ended` are `[T, slots]`. `discount` and `gae_lambda` are numbers, or that shape
    too. `values` is `[T + 1, slots]`, and its last row bootstraps the lives that go on. Adding
    `values[:-1]` gives the returns.
    """
    carried = discount * (~ended).to(rewards.dtype)
    errors = rewards + carried * values[1:] - values[:-1]
    estimates, traces = [errors[-1]], gae_lambda * carried
    for tick in reversed(range(len(rewards) - 1)):
        estimates.append(errors[tick] + traces[tick] * estimates[-1])
    return torch.stack(estimates[::-1])


def standardize(
    values: torch.Tensor,
    members: torch.Tensor,
    population: int,
    total: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """`values[n]` with mean 0 and variance 1 within each member; a lone sample becomes 0.

    `total` gives each member's sum. Its order must be fixed, which that of a GPU's `index_add` is
    not, or a resume would not be exact.
    """
    precise = values.double()
    total = total or _sums_by_member(members, population)

    def member_mean(terms: torch.Tensor) -> torch.Tensor:
        return total(terms) / counts

    counts = total(torch.ones_like(precise)).clamp(min=1)
    centred = precise - member_mean(precise).index_select(0, members)
    deviation = member_mean(centred.square()).sqrt() + 1e-8
    return (centred / deviation.index_select(0, members)).to(values.dtype)


def _sums_by_member(
    members: torch.Tensor, population: int
) -> Callable[[torch.Tensor], torch.Tensor]:
    ranked, order = members.long().sort(stable=True)
    starts = torch.searchsorted(ranked, torch.arange(population + 1, device=members.device))
    return lambda terms: torch.segment_reduce(
        terms.index_select(0, order), "sum", offsets=starts, unsafe=True
    )


def clipped_terms(
    clip: Any,
    log_ratio: torch.Tensor,
    entropy: torch.Tensor,
    value_error: torch.Tensor,
    advantage: torch.Tensor,
) -> tuple[Terms, torch.Tensor]:
    """The terms of PPO (Schulman et al., 2017), and each sample's `STATISTICS` on a last axis."""
    ratio = log_ratio.exp()
    bounded = ratio.clamp(1 - clip, 1 + clip)
    policy_loss = -torch.minimum(ratio * advantage, bounded * advantage)
    terms = Terms(policy_loss, 0.5 * value_error.square(), entropy)
    statistics = [*terms, ratio - 1 - log_ratio, (ratio != bounded).float()]
    return terms, torch.stack(statistics, -1).detach()


def actor_critic(objective: Objective, *samples: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each sample's loss and `STATISTICS`. `samples` are as for `clipped_terms`."""
    terms, statistics = clipped_terms(objective.clip, *samples)
    return terms.weighted(objective.value_weight, objective.entropy_weight), statistics
