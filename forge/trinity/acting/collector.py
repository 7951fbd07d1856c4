"""The Collector: it plays a worker's worlds, and gives their experience and their lives."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch

from forge.blade.adapters.games import Games
from forge.blade.adapters.lifecycle import close, closed_on_failure
from forge.blade.adapters.shared import whole_of
from forge.blade.adapters.stats import stats_of
from forge.blade.env import NOBODY, Columns, Env, Observations, Step, episodes_of
from forge.core import fingerprints
from forge.ethyr.torch.members import Members
from forge.ethyr.torch.rl.rollout import Decision
from forge.ethyr.torch.rl.steps import LearningSettings
from forge.trinity.acting import common_seeds, loop
from forge.trinity.acting.experience import Experience
from forge.trinity.acting.learner_steps import LearnerSteps, Plan
from forge.trinity.acting.opponents import Opponents
from forge.trinity.acting.others import empty_side, other_sides
from forge.trinity.acting.players import BasePlayer, NetworkPlayer
from forge.trinity.acting.roster import Roster
from forge.trinity.acting.shaping import shaped
from forge.trinity.acting.sharing import Sharing
from forge.trinity.acting.tallies import Earnings, Tally
from forge.trinity.acting.turn_experience import TurnExperience
from forge.trinity.acting.unfinished import WARM_UP, Ages, FirstEpisodes
from forge.trinity.god import God
from forge.trinity.task import Task, seats

State = dict[str, Any]
"""Arrays and plain data, which a checkpoint can hold."""


class Hooks(Protocol):
    """The part of `Sword` that a collector uses."""

    task: Task
    worlds: range
    device: torch.device
    rng: np.random.Generator

    def decide(self, observations: Observations, members: np.ndarray) -> Decision: ...

    def reward(self, env: Env, step: Step) -> np.ndarray: ...


class Collector:
    """Plays worlds that use NumPy arrays. `DeviceCollector` plays those that use tensors.

    Args:
        sword: The worker. It should be a weak proxy, so that dropping it closes the worlds.
        make_god: Makes the `God` of one batch of worlds.
    """

    _earnings: Any = Earnings

    def __init__(self, sword: Hooks, make_god: Callable[[Env], God]) -> None:
        self._sword, self._task, self._config = sword, sword.task, sword.task.config
        self._worlds, self._device, self._rng = sword.worlds, sword.device, sword.rng
        self._name = name = self._config.env.species
        self._sharing: Sharing = self._config.code.sharing or Sharing([name], hosts=[name])
        self.rollout_is_played = self._only_replays = False
        with closed_on_failure():
            self.envs = self._make_envs()
        self._closers = [weakref.finalize(self, close, env) for env in self.envs]
        self.gods = [make_god(env) for env in self.envs]
        self.opponents: Opponents | None = None
        info, members = self._task.info, self._config.NPOP
        by_episodes = info.episodic and not info.scoring.counts_steps
        self._first_episodes = FirstEpisodes(self._worlds, members) if by_episodes else None
        self._ages = None if by_episodes else Ages(members)
        self._assemble(len(self._worlds) * self._task.seats)
        self._sharing.sides[name] = self._side

    def _make_envs(self) -> list[Env]:
        if side := self._sharing.sides.get(self._name):  # Another species has made the worlds.
            return [batch.env for batch in side.batches]
        # With two halves, the CPU steps one while the device runs the network on the other.
        halves = seats.divide(self._worlds, 1 if self._device.type == "cpu" else 2)
        return [self._task.make_env(half) for half in halves if half]

    def _assemble(self, slots: int) -> None:
        """Make the loop's batches, players and observers."""
        config, task, sword = self._config, self._task, self._sword
        sharing, sides = self._sharing, self._sharing.sides
        if not sides:
            sides[self._name] = empty_side(task, self.envs, self._rng)
            sides |= other_sides(task, self.envs, self._rng, sharing.species)
        self._side, self._tally = sides[self._name], Tally(config.NPOP, self.envs)
        self._side.observers.append(self._tally)
        for batch, god in zip(self._side.batches, self.gods, strict=True):
            roster = cast(Roster, batch.roster)
            roster.god, roster.members = god, config.NPOP
        self._play_with(NetworkPlayer(task, slots, self._device))
        if config.opponents.share and not config.TEST:
            worlds = np.array(self._worlds)
            hosted = worlds % len(sharing.hosts) == sharing.hosts.index(self._name)
            self.opponents = Opponents(task, sides, hosted, self._device, self._rng)
        self.experience = (TurnExperience if task.info.turn_based else Experience)(
            self.player,
            slots,
            lambda env, step: sword.reward(env, shaped(config.shaping, env, step)),
        )

    def _play_with(self, player: NetworkPlayer) -> None:
        self.player = player
        player.learns = not self._config.TEST
        player.set_members(self._config.NPOP)
        player.rng, player.sword = self._rng, self._sword
        self._side.players.append(player)

    def hand_over_to(self, player: BasePlayer) -> None:
        """Have `player`, such as a script, act for all the members."""
        self._side.players[self._side.players.index(self.player)], player.rng = player, self._rng

    @functools.cached_property
    def _frozen(self) -> dict[str, NetworkPlayer]:
        """The network players of the frozen species, which do not learn in these worlds."""
        sharing = self._sharing
        players = {
            k: side.players[0] for k, side in sharing.sides.items() if k not in sharing.species
        }
        return {name: own for name, own in players.items() if isinstance(own, NetworkPlayer)}

    def load_others(self, members: Mapping[str, Members]) -> None:
        """Load the latest members of the frozen species."""
        for name in members.keys() & self._frozen.keys():
            player = self._frozen[name]
            player.load(members[name].take(slice(len(player.numbers))))  # Without exploiters

    def play(self, ticks: int, observers: Sequence[loop.Observer] = ()) -> None:
        self._sharing.play(ticks, {self._name: observers})

    def begin_rollout(self, learns: bool) -> list[loop.Observer]:
        """Return the observers of a rollout, which the caller plays before the next `collect`."""
        self.rollout_is_played, first = True, self._first_episodes
        warm_up: list[loop.Observer] = [first] if first and first.waiting else []
        if learns:
            self.experience.begin()
        return [self.experience, *warm_up] if learns else warm_up

    def collect(self, learning: LearningSettings | None) -> None:
        """Play a rollout, unless shared worlds already have, and prepare it for any `learning`."""
        if not self.rollout_is_played:
            self.play(self._config.algo.horizon, self.begin_rollout(learning is not None))
        self.rollout_is_played = False
        if learning is not None:
            self.experience.finish(self._side.batches, learning, self._rng)

    def compete(
        self, seeds: np.ndarray | None, own_reward: bool, learning: LearningSettings | None = None
    ) -> np.ndarray:
        """Play `algo.episodes` in each world, and return each member's sum of rewards.

        Args:
            seeds: `[episodes, all worlds]`, or `None` if each world draws its own.
            own_reward: Whether the user has overridden `Sword.reward`.
            learning: If it is given, the members' learners `remember` what they play.
        """
        self._only_replays = False
        algo, info = self._config.algo, self._task.info
        # If the score is lifetime, the world's rewards may be unrelated to it, so count deaths.
        counts_deaths = info.scoring.counts_steps and not (own_reward or info.rules)

        def reward(env: Env, step: Step) -> np.ndarray:
            if counts_deaths:
                step = step._replace(reward=-1.0 * (step.terminated | step.truncated))
            return self._sword.reward(env, shaped(self._config.shaping, env, step))

        self.player.greedy, earnings = algo.greedy, self._earnings(self.player, reward)
        earnings.counts_deaths, earnings.gathers_moments = counts_deaths, not learning
        observers = [earnings, self.experience] if learning else [earnings]
        if info.compiled and info.episodic:  # Then a kernel may play the members in any order.
            self.player.streams = self._rng.integers(2**64, size=self._config.NPOP, dtype=np.uint64)
        for own_seeds in [None] * algo.episodes if seeds is None else seeds:
            with common_seeds.for_others(self._sharing.sides, self._name, own_seeds):
                loop.begin_round(list(self._sharing.sides.values()), algo.episode_ticks, own_seeds)
                if learning:
                    self.experience.begin()
                self.play(algo.episode_ticks if info.episodic else algo.horizon, observers)
            if learning:
                self.experience.finish(self._side.batches, learning, self._rng)
                self.learner_steps.remember()
        self.player.greedy, self.player.streams = False, None
        if self._first_episodes:
            self._first_episodes.settle()
        for episodes in filter(None, map(episodes_of, self.envs)):
            episodes.end_round()
        return earnings.earned

    @property
    def learner_steps(self) -> LearnerSteps:
        assert isinstance(self.experience.steps, LearnerSteps)
        return self.experience.steps

    def begin_replay(self, learning: LearningSettings, plans: Mapping[int, Plan]) -> None:
        """Prepare optimiser steps on what has been remembered, with no new rollout."""
        if self._task.scales_rewards:
            self.player.normaliser.rewards.settle(learning.discount)
        self.learner_steps.prepare(learning, self._rng)
        self.learner_steps.begin_replay(plans)
        self._only_replays = True

    def take_tally(self) -> tuple[Columns, dict[str, Any]]:
        """Return the lives that ended since the last call, and counts of agent-steps and births."""
        lives, info = self._tally.take()
        return lives, info | {"masked": sorted(self.player.masked)}

    def take_update(self) -> tuple[Columns, dict[str, Any]]:
        """Like `take_tally`, plus what the server needs to know about unfinished lives."""
        if self._only_replays:
            return {}, {}
        lives, info = self.take_tally()
        if self._ages:
            info |= self._ages.report(lives, self.living())
        if not self._config.TEST and (stats := self.world_stats()):
            info["world_stats"] = stats
        return lives, info | (self._first_episodes.report() if self._first_episodes else {})

    def world_stats(self) -> list[Columns]:
        """What the environment's `stats()` gives for each batch of worlds, if it has the method."""
        return [stats_of(env, len(env.worlds)) for env in self.envs if self._task.info.has_stats]

    def living(self) -> Columns:
        return self._tally.living()

    def begin_lesson(self) -> None:
        """Note that the episodes in progress began before a curriculum's latest change."""
        if self._first_episodes:
            seated = self._members() != NOBODY
            self._first_episodes.begin(seated.reshape(len(self._worlds), -1).any(1))

    def _members(self) -> np.ndarray:
        return np.concatenate([env.member for env in self.envs])

    def env_fingerprint(self) -> str:
        if not (sharing := self._sharing).fingerprint:
            env = whole_of(self.envs[0])
            sharing.fingerprint = fingerprints.of_environment(
                env.game(0) if isinstance(env, Games) else env
            )
        return sharing.fingerprint

    def restore_worlds(self, worlds: list[State] | None) -> str | None:
        """Load `saved_worlds()`, or reset the worlds. Returns why, if some were not restored."""
        problem = None
        for env in self.envs:
            if worlds is None:
                env.reset()
            else:
                saved = [worlds[world - self._worlds.start] for world in env.worlds]
                saved = [{k: v for k, v in own.items() if k != WARM_UP} for own in saved]
                problem = env.load_state_dict(saved) or problem
        if self._first_episodes and worlds is not None and not problem:
            self._first_episodes.restore(worlds)
        return problem

    def begin(self, restored: bool) -> None:
        """Seat the agents that wait for a member, and start counting."""
        loop.fill_empty_seats(self._sharing.sides.values())
        self._tally.take()
        if self._ages and restored:
            self._ages.begin(self.living())

    def close(self) -> None:
        """Close the environments now, and not when this is garbage collected."""
        for closer in self._closers:
            closer()

    def saved_worlds(self) -> list[State]:
        worlds = [world for env in self.envs for world in env.state_dict()]
        return self._first_episodes.added_to(worlds) if self._first_episodes else worlds

    def state_dict(self) -> State:
        own = self.player
        return {
            "gods": [god.state_dict() for god in self.gods],
            "ages": own.normaliser.rewards.ages.copy() if self._task.scales_rewards else math.nan,
            "memory": own.memory and own.memory.state_dict(),
            "others": {k: own.memory.state_dict() for k, own in self._frozen.items() if own.memory},
            "opponents": self.opponents and self.opponents.state_dict(),
            **self.experience.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        # A new class may move the worlds to or from the device, which changes the number of Gods.
        for god, saved in zip(self.gods, itertools.cycle(state["gods"])):
            god.load_state_dict(saved)
        self.player.normaliser.rewards.ages[:] = state["ages"]
        self.experience.load_state_dict(state)
        if self.player.memory:
            self.player.memory.load_state_dict(state["memory"])
        for name, player in self._frozen.items():
            if player.memory:
                player.memory.load_state_dict(state["others"][name])
        if self.opponents:
            self.opponents.load_state_dict(state["opponents"])
