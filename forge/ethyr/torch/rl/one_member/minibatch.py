"""What a loss or a learner is given, and PPO's loss written with it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from forge.core.errors import InputError, brief
from forge.core.settings import to_number
from forge.ethyr.normaliser import Normaliser
from forge.ethyr.torch.device import upload
from forge.ethyr.torch.rl.distributions import only_choices
from forge.ethyr.torch.rl.loss import Terms
from forge.ethyr.torch.rl.minibatches import minibatches
from forge.ethyr.torch.rl.one_member.network import MemberNetwork, Outputs, Results, Seen
from forge.ethyr.torch.rl.one_member.terms import Taken, Unchanged, terms_of
from forge.ethyr.torch.rl.policy import sequences
from forge.ethyr.torch.rl.rollout import RAW, Outcomes, Samples, without_raw
from forge.ethyr.torch.rl.steps import LearningSettings
from forge.ethyr.torch.server.gradients import check_member


@dataclass
class Context:
    """What one member learns with, in one update."""

    network: MemberNetwork
    network_of: Callable[[int], MemberNetwork]
    learning: LearningSettings
    normaliser: Normaliser
    shuffle: Callable[[int, int], Sequence[np.ndarray]]
    """Given the epochs and minibatches, returns each batch as the first rows of its sequences."""
    observation_types: Mapping[str, np.dtype]
    """The types in which the environment gives the observations that are normalised."""
    workers: int
    """How many learn on this machine."""
    learners: int
    """How many members play on this machine, each counted once for every worker that it is on."""
    unyielded: int = 0
    """How many of the steps that `Learner.minimise` has made have yet to be yielded."""
    steps: int = 0
    """The optimiser steps so far. Each makes the outputs of earlier batches out of date."""
    latest: "Minibatch | None" = None
    """The batch that was made last. The next loss is assumed to be computed from it."""

    @cached_property
    def hyperparameters(self) -> dict[str, float]:
        """The member's own values."""
        learning, member = self.learning, self.network.member
        given = learning.objective._asdict()
        given |= {"discount": learning.discount, "gae_lambda": learning.gae_lambda}
        return {
            name: float(value[member] if isinstance(value, np.ndarray) else value)
            for name, value in given.items()
        }

    def normalised(self, raw: Mapping[str, torch.Tensor], member: int) -> Seen:
        """Normalise the observations that were kept as `RAW`, with `member`'s normaliser."""
        arrays = {name[len(RAW) :]: raw[name].numpy(force=True) for name in raw if RAW in name}
        if not arrays:
            return {}
        rows = np.full(len(next(iter(arrays.values()))), member)
        return upload(self.normaliser.apply(arrays, rows), self.network.policy.device)


learning_now: ContextVar[Context | None] = ContextVar("the member that is learning", default=None)

COLUMNS = ("actions", "old_log_prob", "advantages", "returns", "rewards", "terminated", "truncated")
"""The tensors that every batch has, beside its observations."""


class Minibatch:
    """A batch of one member's agent-steps, for a loss. It is valid for one update.

    Each tensor has `len(batch)` rows. You may set such a tensor as a further attribute, and it is
    then passed on to the batch's `minibatches` and to a `ReplayMemory`.

    Attributes:
        actions: `[n, parts]`, as they were sampled, before scaling to a Box's bounds.
        old_log_prob: The log-probability of each action when it was sampled.
        rewards: The rewards to learn from, normalised and with any bonus.
        returns: The targets of the value function.
        advantages: GAE advantages, standardised over the member's rollout.
        terminated: Whether the episode ended with this step by the rules of the task.
        truncated: Whether the episode was cut short after this step.
        member: This member's number.
        others: The numbers of the other members.
        clip: This member's `algo.clip`.
        value_weight: This member's `algo.value_weight`.
        entropy_weight: This member's `algo.entropy`.
        discount: This member's `algo.discount`.
        gae_lambda: This member's `algo.gae_lambda`.
    """

    clip: float
    value_weight: float
    entropy_weight: float
    discount: Any
    gae_lambda: float
    _has_own_outputs = False
    _noise: torch.Tensor | None = None  # For a compiled loss, if it has been drawn ahead

    def __init__(self, context: Context, samples: Samples, starts: np.ndarray) -> None:
        assert samples.outcomes is not None
        self._samples, self._starts = samples, starts
        self._outcomes: Outcomes = samples.outcomes
        self._rows, self._widths = _tick_by_tick(starts, samples.following)
        self._begin(context)

    def _begin(self, context: Context) -> None:
        self._context = context
        self._results: Results | None = None
        self._made: dict[str, Any] = {}
        self._statistics: torch.Tensor | None = None
        self._is_rollout = context.latest is None
        context.latest, self.member = self, context.network.member
        vars(self).update(context.hyperparameters)

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def others(self) -> list[int]:
        everyone = range(len(self._context.network.policy.weights))
        return [other for other in everyone if other != self.member]

    @cached_property
    def actions(self) -> torch.Tensor:
        return self._stored("actions")

    @cached_property
    def old_log_prob(self) -> torch.Tensor:
        return self._stored("old_log_prob")

    @cached_property
    def advantages(self) -> torch.Tensor:
        return self._stored("advantages")

    @cached_property
    def returns(self) -> torch.Tensor:
        return self._stored("returns")

    @cached_property
    def rewards(self) -> torch.Tensor:
        return self._stored("rewards")

    @cached_property
    def terminated(self) -> torch.Tensor:
        return self._stored("terminated")

    @cached_property
    def truncated(self) -> torch.Tensor:
        return self._stored("truncated")

    @cached_property
    def next_index(self) -> torch.Tensor:
        """The index in this batch of each sample's next step, or -1 if the batch lacks it."""
        following = self._take(self._outcomes.next_rows)
        return torch.where(following == self._index, -1, self._positions[following])

    @cached_property
    def observations(self) -> Any:
        """The observations, structured and normalised as the network is given them."""
        return self._structured("observations", self._seen)

    @cached_property
    def next_observations(self) -> Any:
        """The observation after each step. If the life `terminated`, its last one is repeated."""
        return self._structured("next_observations", self._seen_next)

    def _structured(self, name: str, seen: Seen) -> Any:
        copies = {leaf: values.clone() for leaf, values in seen.items()}
        return self._made.setdefault(name, self._context.network.structured(copies))

    @property
    def network(self) -> nn.Module:
        """The network's module, yours or the default, with the member's present weights."""
        return self._context.network.lend()

    @property
    def outputs(self) -> Outputs:
        """The network's outputs on `observations`, by its present weights."""
        return self._forward().outputs

    @outputs.setter
    def outputs(self, outputs: Outputs) -> None:
        self._results, self._has_own_outputs = self._forward()._replace(outputs=outputs), True

    def next_outputs(self, network: nn.Module | None = None) -> Outputs:
        """Run a network on `next_observations`, with their action masks.

        Args:
            network: A copy of the member's network, such as a target network, to run in its place.
        """
        state = self._forward().state if self._context.network.is_recurrent else {}
        seen = self._seen_next | state
        return self._context.network.run(seen, [len(self)], stand_in=network).outputs

    @torch.no_grad()
    def outputs_of(self, member: int | nn.Module) -> Outputs:
        """Run another network on these observations, with no gradient.

        Args:
            member: Another member's number, whose own normaliser is then used; or a copy of this
                member's network, such as a target network.
        """
        if isinstance(member, nn.Module):
            return self._context.network.run(self._seen, self._widths, stand_in=member).outputs
        check_member(member, len(self._context.network.policy.weights))
        seen = self._seen | self._context.normalised(self._all_seen, member)
        return self._context.network_of(member).run(seen, self._widths).outputs

    def minibatches(
        self, count: int | None = None, epochs: int | None = None
    ) -> Iterator["Minibatch"]:
        """Split the samples at random into smaller batches, and yield those that are not empty.

        The sequences of a recurrent network stay whole.

        Args:
            count: The number of batches in a pass over the samples. It is `algo.minibatches`
                by default.
            epochs: The number of passes. It is `algo.epochs` by default.
        """
        context = self._context
        count = at_least_one(
            "The count of minibatches", context.learning.minibatches if count is None else count
        )
        epochs = at_least_one(
            "The number of epochs", context.learning.epochs if epochs is None else epochs
        )
        if self._is_rollout:  # Shuffle like the compiled path, so that both learn the same.
            groups = context.shuffle(epochs, count)
        else:
            rng, one = np.random.default_rng(np.random.randint(2**31)), np.zeros_like(self._starts)
            groups = [self._starts[own] for own in minibatches(one, epochs, count, rng).each()]
        for starts in filter(len, groups):
            batch = Minibatch(context, self._samples, starts)
            for name, values in self._own_columns().items():
                setattr(batch, name, values.index_select(0, self._positions[batch._index]))
            yield batch

    def lambda_returns(
        self, next_values: torch.Tensor, weight: float | None = None
    ) -> torch.Tensor:
        """TD(lambda) targets. They follow each life for as long as this batch holds its steps.

        Args:
            next_values: `[n]`, the value of each of the `next_observations`. It is ignored where
                the life has terminated.
            weight: Lambda: 0 gives one-step targets. It is `algo.gae_lambda` by default.
        """
        if not torch.is_tensor(next_values) or next_values.shape != (len(self),):
            raise InputError(f"next_values must be a tensor of shape {(len(self),)}.")
        following = self.next_index
        carried = (self.gae_lambda if weight is None else weight) * (following >= 0)
        future = torch.where(self.terminated, 0, next_values)
        # A target is `known + share * (the target of the sample at following)`. Each round puts
        # that later target's own formula in its place, which doubles how far it reaches.
        known, share = (
            self.rewards + self.discount * (1 - carried) * future,
            self.discount * carried,
        )
        while (following >= 0).any():
            known, share = known + share * known[following], share * share[following]
            following = torch.where(following >= 0, following[following], -1)
        return known

    def _own_columns(self) -> Seen:
        """The public tensors that have been read or set. The user may have edited any of them."""
        for name in ("observations", "next_observations"):
            if vars(self).get(name) is not self._made.get(name):
                raise InputError(
                    f"A batch's {name} were replaced, which its minibatches and a ReplayMemory "
                    "would not see. For n-step returns, use ReplayMemory(capacity, n_step=...)."
                )
        return {
            name: values
            for name, values in vars(self).items()
            if name[0] != "_" and name not in ("next_index", "observations", "next_observations")
            if torch.is_tensor(values) and values.shape[:1] == (len(self),)
        }

    def _forward(self, with_terms: bool = False) -> Results:
        network = self._context.network
        has_gradient = torch.is_grad_enabled()
        if (
            self._results
            and self._steps == self._context.steps
            and self._has_gradient >= has_gradient
        ):
            return self._results
        self._steps: int = self._context.steps
        self._has_gradient: bool = has_gradient
        taken = None
        if with_terms:
            clip = self.returns.new_full((len(self),), self.clip)
            self._first_taken = taken = Taken(clip, *(own.clone() for own in self._taken()[1:]))
        self._results = results = network.run(self._seen, self._widths, taken)
        self._statistics = results.terms and results.terms[1]
        if results.terms:
            self._unchanged = Unchanged(self._behind_the_terms(results))
        return results

    def _taken(self) -> Taken:
        clip = self._for_ppo("clip")
        return Taken(clip, self.actions, self.old_log_prob, self.returns, self.advantages)

    def _for_ppo(self, name: str) -> Any:
        """One of the weights of PPO's loss: a number, or one for each sample."""
        return getattr(self, name)

    def _repeated(self, name: str) -> torch.Tensor:
        return torch.full((len(self),), getattr(self, name))

    def _behind_the_terms(self, results: Results) -> tuple[Any, ...]:
        assert results.terms
        policy, value, _ = results.outputs
        normal = getattr(policy, "mean", None), getattr(policy, "log_std", None)
        return policy, value, *normal, *self._taken(), *results.terms[0]

    @cached_property
    def _index(self) -> torch.Tensor:
        return upload({"rows": self._rows}, self._context.network.policy.device)["rows"]

    @cached_property
    def _positions(self) -> torch.Tensor:
        """For each row of the samples, its position in this batch, or -1."""
        positions = self._index.new_full((len(self._samples.members),), -1)
        return positions.index_copy(0, self._index, torch.arange(len(self)).to(self._index))

    @cached_property
    def _seen(self) -> Seen:
        seen = without_raw(self._samples.observations)
        return {name: self._take(values) for name, values in seen.items()}

    @cached_property
    def _seen_next(self) -> Seen:
        return self._next(without_raw(self._samples.observations))

    @cached_property
    def _all_seen(self) -> Seen:
        raw = {name: values for name, values in self._samples.observations.items() if RAW in name}
        return self._seen | {name: self._take(values) for name, values in raw.items()}

    def _all_seen_next(self) -> Seen:
        return self._next(self._samples.observations)

    def _next(self, observations: Seen) -> Seen:
        rows, cuts = self._take(self._outcomes.next_rows), self._take(self._outcomes.cut_rows)
        seen = {name: values.index_select(0, rows) for name, values in observations.items()}
        for name in seen.keys() & self._outcomes.after_cuts.keys():
            values = self._outcomes.after_cuts[name]
            is_cut = (cuts >= 0).view(-1, *[1] * (values.ndim - 1))
            seen[name] = torch.where(is_cut, values.index_select(0, cuts.clamp(min=0)), seen[name])
        return seen

    @property
    def _leaves(self) -> list[str]:
        return list(self._samples.observations)

    def _stored(self, name: str) -> torch.Tensor:
        """A new copy of one of the `COLUMNS`."""
        samples, place = self._samples, COLUMNS.index(name)
        taken = samples.actions, samples.log_prob, samples.advantage, samples.returns
        values = self._take((*taken, *self._outcomes[:3])[place])
        is_choice = name == "actions" and only_choices(self._context.network.policy.sizes)
        return values.long() if is_choice else values

    def _take(self, column: torch.Tensor) -> torch.Tensor:
        return column.index_select(0, self._index)


def ppo_terms(batch: Minibatch) -> Terms:
    """Each sample's `policy_loss`, `value_loss` and `entropy`.

    Args:
        batch: The samples. Edits of its `advantages`, `returns` and `outputs` count.
    """
    results = batch._forward(with_terms=True)
    same = results.terms and batch._unchanged(batch._behind_the_terms(results))
    # An edit through `.data` or NumPy shows only in the numbers.
    same = same and all(map(torch.equal, batch._taken()[1:], batch._first_taken[1:]))
    if results.terms and same and torch.is_grad_enabled():
        return results.terms[0]
    terms, statistics = terms_of(results.outputs.policy, results.outputs.value, batch._taken())
    if batch._statistics is None:
        batch._statistics = statistics
    return terms


def ppo_loss(batch: Minibatch) -> torch.Tensor:
    """PPO's loss. With an infinite `batch.clip`, as under `pg`, it is the plain policy gradient.

    Args:
        batch: The samples, over which the loss is a mean.
    """
    weights = map(batch._for_ppo, ("value_weight", "entropy_weight"))
    return ppo_terms(batch).weighted(*weights).mean()


def at_least_one(name: str, value: Any) -> int:
    if (number := to_number(name, value, int)) < 1:
        raise InputError(f"{name} must be at least 1, not {brief(value)}.")
    return number


def _tick_by_tick(starts: np.ndarray, following: np.ndarray | None) -> tuple[np.ndarray, list[int]]:
    """The rows of the sequences, and how many each tick has. The longest come first in each."""
    if following is None:
        return starts, [len(starts)]
    steps = sequences(starts, following)
    steps = steps[:, np.argsort(-(steps >= 0).sum(0), kind="stable")]
    return steps[steps >= 0], (steps >= 0).sum(1).tolist()
