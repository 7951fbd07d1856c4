"""Observers that count: the members' lives and steps, and what they earn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from forge.blade.env import NOBODY, Columns, Env, Step
from forge.blade.lib import tables
from forge.core.errors import InputError
from forge.core.grouping import add_counts
from forge.ethyr.torch.rl.rollout import Detail
from forge.trinity.acting import checks
from forge.trinity.acting.loop import Batch, Observer, Turn
from forge.trinity.acting.players import NetworkPlayer

Reward = Callable[[Env, Step], np.ndarray]


class Tally(Observer):
    """Counts the lives and steps of the first `members` numbers. Higher ones are opponents."""

    detail, sees_each_tick = Detail.ACTIONS, False

    def __init__(self, members: int, envs: Sequence[Env]) -> None:
        self._members, self._envs = members, envs
        self._lives: list[Columns] = []
        self.steps, self._living = np.zeros(members, np.int64), 0

    def after_decisions(self, turn: Turn) -> None:
        for choice in turn.choices.values():  # Opponents decide later.
            add_counts(choice.rows, self.steps)

    def after_step(self, turn: Turn) -> None:
        self._lives.append(turn.lives)

    def after_ticks(self, batch: Batch, ticks: int, lives: Columns) -> None:
        self._lives.append(lives)

    def take(self) -> tuple[Columns, dict[str, Any]]:
        """Return the lives that ended since the last call, and counts of agent-steps and births."""
        lives = self._of_members(tables.concatenate(self._lives))
        steps, before = self.steps, self._living
        filled = (
            np.count_nonzero((e.member != NOBODY) & (e.member < len(steps))) for e in self._envs
        )
        self._lives, self.steps, self._living = (
            [],
            np.zeros(len(steps), np.int64),
            int(sum(filled)),
        )
        if "update" in lives:
            raise InputError("Forge logs the lives' column 'update'. Give yours another name.")
        return lives, {"steps": steps, "births": self._living - before + tables.length(lives)}

    def living(self) -> Columns:
        return tables.concatenate([self._of_members(env.living()) for env in self._envs])

    def _of_members(self, agents: Columns) -> Columns:
        if "member" not in agents or (own := np.asarray(agents["member"]) < self._members).all():
            return agents
        return {name: column[own] for name, column in agents.items()}


class Earnings(Observer):
    """Sums the rewards of each of a player's members, and updates their normaliser."""

    detail, sees_each_tick = Detail.ACTIONS, False
    counts_deaths = False
    """Whether `reward` is -1 for the end of a life, in place of the environment's reward."""
    gathers_moments = True
    """False if another observer updates the normaliser."""

    def __init__(self, player: NetworkPlayer, reward: Reward) -> None:
        self._player, self._reward = player, reward
        self.earned = np.zeros(len(player.numbers))

    def after_decisions(self, turn: Turn) -> None:
        if self.gathers_moments and (choice := turn.choices.get(self._player)):
            self._player.normaliser.gather(choice.observations, choice.rows)

    def after_step(self, turn: Turn) -> None:
        reward = reward_of(turn, self._player, self._reward)
        slots, rows = _seated(turn, self._player)
        self.earned += np.bincount(rows, reward[slots], len(self.earned))


def reward_of(turn: Turn, player: NetworkPlayer, reward: Reward) -> np.ndarray:
    """Return the `[slots]` rewards of a tick, after checking those of `player`'s agents."""
    env = turn.batch.env
    return checks.checked_reward(reward(env, turn.step), env, _seated(turn, player)[0])


def _seated(turn: Turn, player: NetworkPlayer) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots and rows of the player's agents, including those that await their turn."""
    if turn.movers is turn.members and (choice := turn.choices.get(player)):
        return choice.slots, choice.rows
    return player.seated(turn.members)
