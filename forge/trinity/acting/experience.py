"""The observer that training adds to the loop: it fills a rollout, and gives its gradients."""

import functools
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from forge.blade.env import NOBODY, Columns, Observations, Step
from forge.ethyr.torch.rl.rollout import Detail, Rollout, stable_order, without_raw
from forge.ethyr.torch.rl.steps import CompiledSteps, LearningSettings, Steps
from forge.ethyr.torch.rl.traced import TracedPolicy
from forge.trinity.acting.learner_steps import LearnerSteps
from forge.trinity.acting.loop import Batch, Observer, Turn
from forge.trinity.acting.players import NetworkPlayer
from forge.trinity.acting.tallies import Reward, reward_of

_FEW_AGENTS = 16
"""A member with no more agents than this leaves much of a program's block empty in each tick."""


class Cut(NamedTuple):
    """Truncated lives whose values are to be bootstrapped, sorted by member (`rows`)."""

    ticks: np.ndarray
    places: np.ndarray
    rows: np.ndarray
    seen: Observations


class Experience(Observer):
    """Records a rollout of `player`'s members in `slots` slots, and computes its gradients."""

    sees_each_tick = False
    _carried_ticks = 0
    """The extra ticks that the rollout needs, for samples carried over from the last one."""

    def __init__(self, player: NetworkPlayer, slots: int, reward: Reward) -> None:
        self._player, self._reward, config = player, reward, player.spec.config
        sequence = config.algo.sequence if player.memory else 1
        whole_episodes = player.spec.shares_critics and player.spec.info.episodic
        self._horizon = config.algo.episode_ticks if whole_episodes else config.algo.horizon
        self._slots = slots
        self._outcomes = player.spec.learns_in_torch
        self._last_steps: dict[int, Step] = {}
        ticks = self._horizon + self._carried_ticks
        self.rollout = Rollout(
            ticks, slots, config.NPOP, player.device, sequence, outcomes=self._outcomes
        )
        self.steps: Steps = CompiledSteps(player.policy)
        if self._outcomes:
            self.steps = LearnerSteps(player.learners, player.normaliser, config.NPOP)
            player.keeps_raw = config.NPOP > 1 or player.spec.has_own_learner
        self._truncated: list[Cut] = []
        """Their values are computed in one call, as each call of the network has a fixed cost."""

    def begin(self) -> None:
        self._player.room = self.rollout.room
        later = self._values_can_wait and not self._player.has_own_decide
        self.detail = Detail.LOG_PROBS if later else Detail.VALUES

    @functools.cached_property
    def _values_can_wait(self) -> bool:
        """Whether it is quicker to run the critic once, on the whole rollout, than in each tick."""
        player, policy = self._player, self._player.policy
        if player.memory or self._carried_ticks or player.spec.has_own_actions:
            return False
        if not isinstance(policy, TracedPolicy) or self._slots > _FEW_AGENTS * len(player.numbers):
            return False
        return policy.has_separate_critic()

    def after_decisions(self, turn: Turn) -> None:
        if choice := turn.choices.get(self._player):
            self._player.normaliser.gather(choice.observations, choice.rows)
            places = turn.batch.places(choice.slots)
            self.rollout.add(turn.tick, places, choice.rows, choice.decision)

    def after_step(self, turn: Turn) -> None:
        player, step, first = self._player, turn.step, turn.batch.first
        self._last_steps[first] = step
        reward = reward_of(turn, player, self._reward)
        places = slice(first, first + len(step.alive))
        self.rollout.add_outcome(turn.tick, places, reward, step.terminated | step.truncated)
        if player.spec.scales_rewards and (choice := turn.choices.get(player)):
            earned = choice.slots, choice.rows, reward, step.terminated
            player.normaliser.rewards.gather(first, *earned)
        if np.count_nonzero(step.truncated):
            members = np.where(step.truncated & ~step.terminated, turn.members, NOBODY)
            self._note_truncated(self._cut(turn.batch, turn.tick, members))

    def after_ticks(self, batch: Batch, ticks: int, lives: Columns) -> None:
        if ticks:  # A kernel that plays the last tick also cuts the lives at the horizon.
            self._last_steps.clear()

    def bootstrap(self, cells: np.ndarray, rows: np.ndarray, seen: dict[str, torch.Tensor]) -> None:
        """Value the lives that a kernel has cut short in `cells`, from their last observations."""
        self.rollout.bootstrap(0, cells, self._values_of(seen, rows), seen)

    def finish(
        self, batches: Sequence[Batch], learning: LearningSettings, rng: np.random.Generator
    ) -> None:
        """Make the rollout ready to learn from."""
        player = self._player
        player.room = None
        if self.detail < Detail.VALUES:
            self.rollout.add_values(self._values_of)
        if self._truncated:
            self._bootstrap(_joined(self._truncated))
            self._truncated = []
        self._cut_at_horizon(batches)
        normaliser = player.normaliser.rewards if player.spec.scales_rewards else None
        bonus = self.steps.prepare(learning, rng)
        samples = self.rollout.finish(learning.discount, learning.gae_lambda, normaliser, bonus)
        self.steps.begin(samples)

    def _values_of(self, seen: dict[str, torch.Tensor], members: np.ndarray) -> torch.Tensor:
        assert isinstance(self._player.policy, TracedPolicy)
        return self._player.policy.values(without_raw(seen), members)

    def _cut_at_horizon(self, batches: Sequence[Batch]) -> None:
        for batch in batches if self._last_steps else ():
            last = self._last_steps[batch.first]  # An ended slot may hold a new life.
            members = np.where(last.terminated | last.truncated, NOBODY, batch.env.member)
            self._bootstrap(self._cut(batch, self._horizon - 1, members))

    def _cut(self, batch: Batch, tick: int, members: np.ndarray) -> Cut | None:
        slots, rows = self._player.seated(members)
        if not len(slots):
            return None
        seen = self._player.observe(batch, slots)
        return Cut(np.full(len(slots), tick), batch.places(slots), rows, seen)

    def _note_truncated(self, cut: Cut | None) -> None:
        if self._player.memory:  # Its memory is about to be reset.
            self._bootstrap(cut)
        elif cut:
            seen = {name: values.copy() for name, values in cut.seen.items()}
            self._truncated.append(cut._replace(seen=seen))

    def _bootstrap(self, cut: Cut | None) -> None:
        if cut:
            self.rollout.bootstrap(cut.ticks, cut.places, *self._player.value(cut.seen, cut.rows))

    def next_gradients(self) -> tuple[MutableMapping[int, torch.Tensor], dict[str, Any] | None]:
        """Return one step's gradients and, for the last step, the `info` for `Pantheon.step`."""
        gradients = self.steps.next_gradients()
        if not self.steps.finished:
            return gradients, None
        return gradients, {**self.steps.report(), "moments": self._player.gathered_moments()}

    def state_dict(self) -> dict[str, Any]:
        """Return the state that is kept from one rollout to the next."""
        return {"learners": self._player.learners.state_dict()} if self._outcomes else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Do nothing. `Sword.start` restores the learners, as new workers need them too."""


def _joined(cuts: Sequence[Cut]) -> Cut:
    *numbers, seen = zip(*cuts, strict=True)
    ticks, places, rows = map(np.concatenate, numbers)
    order = stable_order(rows)
    together = {name: np.concatenate([part[name] for part in seen])[order] for name in seen[0]}
    return Cut(ticks[order], places[order], rows[order], together)
