"""A fixed-length stretch of experience, stored for living agents only."""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from forge.core.grouping import grouped
from forge.ethyr.rewards import RewardNormaliser
from forge.ethyr.torch.device import Column, upload
from forge.ethyr.torch.rl.estimates import Trajectories, estimate

RAW = "\0raw "
"""The prefix of the names under which a `Decision` also keeps unnormalised observations."""


class Decision(NamedTuple):
    """The named tuple that `Sword.decide` returns for `n` agents, on the policy's device."""

    actions: torch.Tensor  # [n, parts]
    log_prob: torch.Tensor  # [n]
    value: torch.Tensor  # [n]
    observations: dict[str, torch.Tensor]  # each [n, ...]
    state: torch.Tensor | None = None  # [n, size]: a recurrent network's next state


class Detail(IntEnum):
    """How much of a `Decision` is needed. Each level includes those before it.

    A policy may leave the other fields empty.
    """

    ACTIONS = 0
    LOG_PROBS = 1
    VALUES = 2


class Arrays(NamedTuple):
    """A rollout's memory, for a kernel to fill. All but the last two have a row for each sample."""

    observations: dict[str, np.ndarray]
    actions: np.ndarray
    log_prob: np.ndarray
    value: np.ndarray
    cells: np.ndarray  # tick * slots + slot
    members: np.ndarray
    rewards: np.ndarray  # [ticks, slots]
    ended: np.ndarray


class Outcomes(NamedTuple):
    """What followed each agent-step. Only the user's own loss or learner needs it."""

    rewards: torch.Tensor  # After any shaping and normalising
    terminated: torch.Tensor
    truncated: torch.Tensor
    next_rows: torch.Tensor  # The life's next sample or, where it has none, this one
    cut_rows: torch.Tensor  # In `after_cuts`, or -1
    after_cuts: dict[str, torch.Tensor]  # The observations after a truncation or the horizon


class Samples(NamedTuple):
    """A finished rollout, a row per agent-step. `members` and `following` are on the host."""

    observations: dict[str, torch.Tensor]
    actions: torch.Tensor
    log_prob: torch.Tensor
    advantage: torch.Tensor
    returns: torch.Tensor
    members: np.ndarray
    explained_variance: torch.Tensor  # One number: how well the values predicted the returns
    following: np.ndarray | None = None  # For a recurrent network: a sequence's next row, or -1.
    outcomes: Outcomes | None = None

    def starts(self) -> np.ndarray:
        """The rows that begin a sequence."""
        begins = np.ones(len(self.members) + 1, bool)  # The last place is for the -1s.
        if self.following is not None:
            begins[self.following] = False
        return np.flatnonzero(begins[:-1])


class Rollout:
    """Collects `horizon` ticks of `slots` slots. Its memory is allocated once.

    Lives are learned from in sequences of up to `sequence` ticks. The samples have `outcomes` if
    they are asked for.
    """

    def __init__(
        self,
        horizon: int,
        slots: int,
        population: int,
        device: torch.device,
        sequence: int = 1,
        *,
        outcomes: bool = False,
    ) -> None:
        self._sequence, self._keeps_outcomes = sequence, outcomes
        self._slots, self._population, self._device = slots, population, device
        self._capacity = horizon * slots
        self._seen: dict[str, Column] = {}
        self._actions, self._log_prob, self._value = (Column(self._capacity) for _ in range(3))
        self._cells, self._members = np.empty((2, self._capacity), np.int64)
        self._rewards = np.zeros((horizon, slots))
        self._ended = np.zeros((horizon, slots), bool)
        self._later: list[tuple[np.ndarray, torch.Tensor]] = []
        self._seen_later: list[dict[str, torch.Tensor]] = []
        self.size = 0
        """How many samples it holds."""

    def arrays(self, example: Decision) -> Arrays:
        """Return the memory for decisions like `example`. Whoever fills it must set `size`."""
        self._put(slice(self.size, self.size), _without_rows(example))
        seen = {name: column.after(0) for name, column in self._seen.items()}
        taken = self._actions.after(0), self._log_prob.after(0), self._value.after(0)
        return Arrays(seen, *taken, self._cells, self._members, self._rewards, self._ended)

    def room(self) -> dict[str, np.ndarray]:
        """Return the arrays that the next `add` will fill. Writing there spares a copy."""
        return {name: column.after(self.size) for name, column in self._seen.items()}

    def add(self, tick: int, slots: np.ndarray, members: np.ndarray, decision: Decision) -> None:
        """Store a copy of `decision`. If its values are empty, call `add_values` at the end."""
        rows = slice(self.size, self.size + len(slots))
        np.add(slots, tick * self._slots, out=self._cells[rows])
        self._members[rows] = members
        self._put(rows, decision)
        self.size = rows.stop

    def _put(self, rows: slice, decision: Decision) -> None:
        for name, values in decision.observations.items():
            if name not in self._seen:
                self._seen[name] = Column(self._capacity)
            self._seen[name].put(rows, values)
        self._actions.put(rows, decision.actions)
        self._log_prob.put(rows, decision.log_prob)
        if decision.value.shape[0] == rows.stop - rows.start:
            self._value.put(rows, decision.value)

    def add_values(
        self, values_of: Callable[[dict[str, torch.Tensor], np.ndarray], torch.Tensor]
    ) -> None:
        """Compute the values of all the samples at once, from their observations and members."""
        if size := self.size:
            seen = {name: column.first(size) for name, column in self._seen.items()}
            self._value.put(slice(0, size), values_of(seen, self._members[:size]))

    def add_outcome(
        self,
        tick: int | np.ndarray,
        slots: slice | np.ndarray,
        reward: np.ndarray,
        ended: np.ndarray,
    ) -> None:
        self._rewards[tick, slots], self._ended[tick, slots] = reward, ended

    def bootstrap(
        self,
        tick: int | np.ndarray,
        slots: np.ndarray,
        value: torch.Tensor,
        seen: dict[str, torch.Tensor] | None = None,
    ) -> None:
        """Give the value of the lives that were truncated after `tick`.

        If the rollout keeps `outcomes`, give their last observations as `seen` too.
        """
        self._later.append((tick * self._slots + slots, value))
        if self._keeps_outcomes and seen:  # The environment will write over its arrays.
            self._seen_later.append({name: values.clone() for name, values in seen.items()})

    def finish(
        self,
        discount: float | np.ndarray,
        gae_lambda: float | np.ndarray,
        normaliser: RewardNormaliser | None = None,
        bonus: Callable[[Samples], torch.Tensor] | None = None,
    ) -> Samples | None:
        """Return the samples, if there are any. They are valid until the next `add`.

        Arrays have a number for each member. What `bonus` returns is added to the normalised
        rewards.
        """
        size, later, seen_later = self.size, self._later, self._seen_later
        self.size, self._later, self._seen_later = 0, [], []
        if not size:
            return None
        cells, members = self._cells[:size], self._members[:size]
        earned = self._rewards.take(cells)  # Empty slots may hold arbitrary rewards.
        cuts = np.concatenate([cells[:0], *(cut for cut, _ in later)])
        if normaliser:
            terminated = self._ended.flatten()
            terminated[cuts] = False
            rates = np.full(self._population, discount, float)
            outcome = earned, terminated[cells], self._ended
            earned = normaliser.standardise(cells, members, *outcome, rates)
        rewards = upload({"rewards": np.asarray(earned, np.float32)}, self._device)["rewards"]
        values, after_cuts = self._value.first(size), [value for _, value in later]
        lives = Trajectories(cells, members, values, self._ended, cuts, after_cuts)
        discounts = np.full(self._population, discount, np.float32)
        gae_lambdas = np.full(self._population, gae_lambda, np.float32)

        seen = {name: column.first(size) for name, column in self._seen.items()}
        taken = self._actions.first(size), self._log_prob.first(size)
        following = self._following(cells) if self._sequence > 1 else None
        outcomes = None
        if self._keeps_outcomes:
            outcomes = self._outcomes(cells, cuts, rewards, seen_later)

        def samples(rewards: torch.Tensor) -> Samples:
            advantage, returns, explained = estimate(lives, rewards, discounts, gae_lambdas)
            own = outcomes and outcomes._replace(rewards=rewards)
            return Samples(seen, *taken, advantage, returns, members, explained, following, own)

        plain = samples(rewards)
        return samples(rewards + bonus(plain)) if bonus else plain

    def _outcomes(
        self,
        cells: np.ndarray,
        cuts: np.ndarray,
        rewards: torch.Tensor,
        seen: list[dict[str, torch.Tensor]],
    ) -> Outcomes:
        rows, cut_rows = self._next_rows(cells), self._places(cells, among=cuts)
        arrays = {
            "terminated": (rows < 0) & (cut_rows < 0),
            "truncated": self._ended.reshape(-1)[cells] & (cut_rows >= 0),
            "next_rows": np.where(rows < 0, np.arange(len(cells)), rows),
            "cut_rows": cut_rows,
        }
        joined = {name: torch.cat([part[name] for part in seen]) for name in self._seen if seen}
        return Outcomes(rewards, after_cuts=joined, **upload(arrays, self._device))

    def _next_rows(self, cells: np.ndarray) -> np.ndarray:
        """Return the row of each sample's next step, or -1 if its life has no more here."""
        rows = self._places(cells + self._slots, among=cells)
        rows[self._ended.take(cells)] = -1
        return rows

    def _places(self, cells: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Return the place of each of `cells` in `among`, or -1."""
        self._by_cell[among] = np.arange(len(among))
        places = self._by_cell.take(cells)
        self._by_cell[among] = -1
        return places

    @cached_property
    def _by_cell(self) -> np.ndarray:
        """It is kept, as filling a new one would take longer than using it."""
        return np.full(self._capacity + self._slots, -1)

    def _following(self, cells: np.ndarray) -> np.ndarray:
        last = (cells // self._slots + 1) % self._sequence == 0
        return np.where(last, -1, self._next_rows(cells))


def without_raw(seen: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A decision's observations as the network was given them."""
    return {name: values for name, values in seen.items() if not name.startswith(RAW)}


def _without_rows(decision: Decision) -> Decision:
    seen = {name: values[:0] for name, values in decision.observations.items()}
    return Decision(decision.actions[:0], decision.log_prob[:0], decision.value[:0], seen)


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable `argsort` for small whole numbers that are not negative."""
    return grouped(keys, int(keys.max(initial=0)) + 1)[0]
