"""Centring and scaling rewards, without changing which policy is best.

A critic starts near 0, and stays nearer to 0 in states that it has seldom seen. If every step costs
2, true values are near -200, so unfamiliar states look far better than familiar ones, and the
policy learns to seek them. So the critic is only asked for a state's value less a constant, the
*level*: `mean reward / (1 - discount * (1 - p))`, where `p` is the share of steps that terminate.
This is potential-based shaping (Ng et al., 1999), and it turns a reward into

    reward - mean reward + discount * level * (p - terminated)

The last term keeps what staying alive is worth. It is left out while every life terminates at the
same age, as no action has then been seen to change when a life ends.

In two cases the bias helps, so a bounded part of it is kept, again as a constant in every value:

- Where staying alive pays, unfamiliar states look worse. A pole is then kept where it is known.
- While all rewards and all lengths are equal, there is nothing to learn from. Unfamiliar states
  then look better, so that the policy explores until something differs.
"""

import math
from typing import NamedTuple

import numpy as np

from forge.core.grouping import checked
from forge.core.jit import inlined, kernel
from forge.ethyr.moments import COUNT, MEAN, VARIANCE, pool_into, shifted_sums_into

COLUMNS = 4
REWARD, TERMINATED, END_AGE, RETURN = range(COLUMNS)
"""`END_AGE` has a variance of 0 for as long as all lives terminate at one age, and none later."""

_SPREAD = 0.5  # The standard deviation that returns are scaled to
_MOST_BIAS = 3.0  # In those standard deviations


class Scaling(NamedTuple):
    """How rewards are normalised in one update. Each array has a number for each member."""

    deviation: np.ndarray
    shift: np.ndarray
    shift_at_the_end: np.ndarray

    def apply(self, rewards: np.ndarray, ended: np.ndarray, member: int) -> np.ndarray:
        """Normalise one member's rewards. `ended` says which of the steps terminate their lives."""
        scaled, members = np.empty(len(rewards), np.float32), np.full(len(rewards), member)
        given = np.ascontiguousarray(rewards, float), np.ascontiguousarray(ended, bool)
        _apply(self, members, *given, scaled)
        return scaled

    def undo(self, rewards: np.ndarray, ended: np.ndarray, member: int) -> np.ndarray:
        shift = np.where(ended, self.shift_at_the_end[member], self.shift[member])
        return (rewards.astype(float) / _SPREAD - shift) * self.deviation[member]


class RewardNormaliser:
    """A worker's view of `[P, 3, COLUMNS]` moments, for agents in `slots` slots."""

    def __init__(self, slots: int) -> None:
        self.ages = np.full(slots, np.nan)
        """The steps of each slot's life. Its owner sets it to 0 for a new one. NaN is unknown."""
        self.scaling: Scaling | None = None
        """What `standardise` applied last."""

    def load(self, moments: np.ndarray) -> None:
        self.known = moments.copy()
        self.sums = np.zeros((len(moments), 4, COLUMNS))
        """What has been gathered since, as `from_shifted_sums` takes it."""

    def gather(
        self,
        first: int,
        slots: np.ndarray,
        members: np.ndarray,
        rewards: np.ndarray,
        terminated: np.ndarray,
    ) -> None:
        """One step of the `members` in `slots`, which index the last two and count from `first`."""
        outcome = np.ascontiguousarray(rewards, float), np.ascontiguousarray(terminated, bool)
        gather_step(slots, members, *outcome, self.ages[first:], self.known, self.sums)

    def settle(self, discount: float | np.ndarray) -> None:
        """Work out `scaling` from the moments alone, for steps that were stored earlier."""
        rows, flags = np.zeros(0, np.int64), np.zeros((0, 1), bool)
        discounts = np.full(len(self.known), discount, float)
        self.standardise(rows, rows, np.zeros(0), flags[:, 0], flags, discounts)

    def standardise(
        self,
        cells: np.ndarray,
        members: np.ndarray,
        rewards: np.ndarray,
        terminated: np.ndarray,
        ended: np.ndarray,
        discounts: np.ndarray,
    ) -> np.ndarray:
        """The float32 rewards to learn from, for a rollout that has been gathered.

        The first four have a row for each sample, in order of time. `cells` index the flattened
        `ended[ticks, slots]`, and `discounts` is `[P]`. The rollout counts in the statistics, so
        that even the first is learned from at the right scale.
        """
        members = np.ascontiguousarray(members, np.int64)
        outcome = np.ascontiguousarray(rewards, float), np.ascontiguousarray(terminated, bool)
        count, stack = len(self.sums), np.empty((3, *self.known.shape))
        if not len(cells) == len(members) == len(rewards) == len(terminated):
            raise ValueError("Each sample needs a cell, a member, a reward and a flag.")
        stack[0], scaled = self.known, np.empty(len(cells), np.float32)
        self.scaling = Scaling(np.empty(count), np.empty(count), np.empty(count))
        scratch = stack, np.empty(count), np.zeros(ended.shape[1])
        samples = cells, members, *outcome, ended.ravel()
        _standardise(samples, discounts.reshape(count), self.sums, scratch, self.scaling, scaled)
        return scaled


@kernel
def gather_step(
    slots: np.ndarray,
    members: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    ages: np.ndarray,
    known: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(min(len(slots), len(members))):
        slot = checked(slots[row], min(len(rewards), len(terminated), len(ages)))
        member = checked(members[row], len(sums))
        ages[slot] += 1
        _add(sums, member, REWARD, rewards[slot])
        _add(sums, member, TERMINATED, 1.0 if terminated[slot] else 0.0)
        usual = known if known[member, COUNT, END_AGE] else sums  # Its origin is an end's age.
        if terminated[slot] and ages[slot] > 0:
            _add(sums, member, END_AGE, ages[slot])
        elif usual[member, COUNT, END_AGE] and ages[slot] >= usual[member, MEAN, END_AGE]:
            _add(sums, member, END_AGE, ages[slot] + 1)  # It outlasts the others, so lengths vary.


@kernel
def _standardise(
    samples: tuple[np.ndarray, ...],
    discounts: np.ndarray,
    sums: np.ndarray,
    scratch: tuple[np.ndarray, ...],
    scaling: Scaling,
    out: np.ndarray,
) -> None:
    """Gather the returns into `sums`, and fill in `scaling` and `out`."""
    cells, members, rewards, terminated, ended = samples
    stack, levels, following = scratch
    moments = stack[2]
    _pool_so_far(sums, stack)
    for member in range(len(moments)):
        mean, rate = moments[member, MEAN, REWARD], moments[member, MEAN, TERMINATED]
        level = mean / (1 - discounts[member] * (1 - rate))
        levels[member] = level if _lengths_vary(moments[member]) else 0.0

    # Each sample's centred return, up to the end of its life or of the rollout.
    for row in range(len(cells) - 1, -1, -1):
        cell, member = checked(cells[row], len(ended)), checked(members[row], len(sums))
        mean, rate = moments[member, MEAN, REWARD], moments[member, MEAN, TERMINATED]
        ending, slot = discounts[member] * levels[member], cell % len(following)
        centred = rewards[row] - mean + ending * (rate - terminated[row])
        following[slot] = centred + discounts[member] * (0.0 if ended[cell] else following[slot])
        _add(sums, member, RETURN, following[slot])

    _pool_so_far(sums, stack)
    for member in range(len(moments)):
        own, discount = moments[member], discounts[member]
        deviation = math.sqrt(own[VARIANCE, RETURN])
        deviation = 1.0 if deviation == 0 else deviation
        bias = min(max(levels[member] / deviation, 0.0), _MOST_BIAS)
        if own[VARIANCE, REWARD] == 0 and not _lengths_vary(own):
            bias = -_MOST_BIAS
        ending = discount * levels[member]
        shift = (ending * own[MEAN, TERMINATED] - own[MEAN, REWARD]) / deviation
        shift += bias * (1 - discount)
        scaling.deviation[member], scaling.shift[member] = deviation, shift
        scaling.shift_at_the_end[member] = shift - ending / deviation + bias * discount
    _apply(scaling, members, rewards, terminated, out)


@kernel
def _pool_so_far(sums: np.ndarray, stack: np.ndarray) -> None:
    """Pool the server's moments, which are `stack[0]`, with the `sums`, into `stack[2]`."""
    shifted_sums_into(sums, stack[1])
    pool_into(stack[:2], stack[2])


@inlined
def _lengths_vary(moments: np.ndarray) -> bool:
    return moments[VARIANCE, END_AGE] > 0 and moments[MEAN, TERMINATED] > 0


@kernel
def _apply(
    scaling: Scaling, members: np.ndarray, rewards: np.ndarray, ended: np.ndarray, out: np.ndarray
) -> None:
    for row in range(min(len(out), len(ended))):
        member = checked(members[row], len(scaling.shift))
        shift = scaling.shift_at_the_end[member] if ended[row] else scaling.shift[member]
        out[row] = _SPREAD * (rewards[row] / scaling.deviation[member] + shift)


@inlined
def _add(sums: np.ndarray, member: int, column: int, value: float) -> None:
    """The first value is the origin of the sums."""
    if not sums[member, 0, column]:
        sums[member, 1, column] = value
    distance = value - sums[member, 1, column]
    sums[member, 0, column] += 1
    sums[member, 2, column] += distance
    sums[member, 3, column] += distance * distance
