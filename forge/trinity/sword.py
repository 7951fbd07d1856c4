"""Sword: a worker. It plays its share of the worlds, and turns the experience into gradients."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from forge.blade.adapters.lifecycle import no_exit
from forge.blade.env import Columns, Env, Observations, Step
from forge.blade.lib import tables
from forge.core.overrides import overridden, stock
from forge.core.seeds import generator
from forge.ethyr.torch import device
from forge.ethyr.torch.evolve import Spread
from forge.ethyr.torch.members import Members
from forge.ethyr.torch.rl.rollout import Decision
from forge.ethyr.torch.rl.steps import LearningSettings
from forge.ethyr.torch.save import blocks
from forge.ethyr.torch.server.gradients import Gradients, edited, from_worker
from forge.trinity.acting import loop
from forge.trinity.acting.collector import Collector, State
from forge.trinity.acting.learner_steps import Plan
from forge.trinity.acting.matches import Matchups
from forge.trinity.acting.opponents import Opponents, Pool
from forge.trinity.acting.summary import Summary, checked_report
from forge.trinity.config import Config
from forge.trinity.god import God
from forge.trinity.on_device import choice
from forge.trinity.on_device.collector import DeviceCollector
from forge.trinity.task import Task, seats

LAST = "last"
"""The key in `Report.info` that marks a worker's last report of an update."""


class Report(NamedTuple):
    """The named tuple that `Sword.sendUpdate` returns, and `Pantheon.step` takes."""

    gradients: Any
    lives: Columns
    info: dict[str, Any]

    @property
    def ends_update(self) -> bool:
        """Whether this is the worker's last report of the update."""
        return LAST in self.info


class Sword:
    """A worker: it plays its share of the run's worlds, and turns the experience into gradients.

    Override `decide` to change how agents act, and `reward` or `sendUpdate` to change what they
    learn. Name the subclass in a `Trinity`. Draw random numbers from `self.rng`, which is saved.

    Args:
        config: The run's settings.
        args: The launch script's own object, kept for subclasses.
        god: The class that says which member plays each agent.
        worker: The number of this worker, from 0.
    """

    on_device = True
    """Whether this class's methods work on tensors too. Each subclass must set it for itself."""

    def __init__(
        self, config: Config, args: Any = None, god: type[God] = God, worker: int = 0
    ) -> None:
        self.config, self.args, self.worker = config, args, worker
        self.task = task = Task.of(config)
        self.rng = generator(config.run.seed, "worker", worker)
        self.device = device.resolve(config.run.device, worker)
        self.worlds = seats.divide(range(config.run.worlds), config.run.workers)[worker]
        on_device = choice.plays_on_device(task, config, self.device, god, type(self))
        self.collector = (DeviceCollector if on_device else Collector)(
            weakref.proxy(self), lambda env: god(config, args, env, self.rng)
        )
        self.gods, self.network_player = self.collector.gods, self.collector.player

    @property
    def greedy(self) -> bool:
        """Whether `decide` takes the likeliest actions."""
        return self.network_player.greedy

    @greedy.setter
    def greedy(self, greedy: bool) -> None:
        self.network_player.greedy = greedy

    @stock
    def recvUpdate(self, weights: torch.Tensor | np.ndarray) -> None:
        """Take the server's weights, before a rollout and before each minibatch.

        Args:
            weights: `[P, D]`, a row for each member.
        """
        self.network_player.policy.load(torch.as_tensor(weights))

    @stock
    def decide(self, observations: Observations, members: np.ndarray) -> Decision:
        """Choose the actions of a batch of living agents.

        Args:
            observations: An array for each part of the observation, with a row for each agent.
            members: The member that plays each agent, in ascending order.
        """
        self.network_player.rng = self.rng
        return self.network_player.choose(observations, members)

    @stock
    def reward(self, env: Env, step: Step) -> np.ndarray:
        """Return the `[slots]` rewards to learn from. Logs and scores keep the environment's.

        Args:
            env: The batch of worlds that has just stepped.
            step: The rewards and flags that it gave.
        """
        return step.reward

    @stock
    def sendUpdate(self) -> Report:
        """Return the next minibatch's gradients. The last report adds lives and statistics."""
        gradients, learned = self.collector.experience.next_gradients()
        self._unedited: Mapping[int, torch.Tensor] | None = gradients
        self._is_last = learned is not None
        if learned is None:
            return Report(gradients, {}, {})
        lives, info = self.collector.take_update()
        return Report(gradients, lives, info | learned | {LAST: True})

    def load(self, members: Members) -> None:
        """Act as `members` from now on."""
        self.network_player.load_all_but_weights(members)
        self.recvUpdate(members.weights)

    def play(self, ticks: int, observers: Sequence[loop.Observer] = ()) -> None:
        self.collector.play(ticks, observers)

    def collect(self, members: Members, learning: LearningSettings | None) -> None:
        """Play one rollout and, if `learning` is given, prepare to learn from it."""
        if not self.collector.rollout_is_played:
            self.load(members)
        self.collector.collect(learning)

    def replay(
        self, members: Members, learning: LearningSettings, plans: Mapping[int, Plan]
    ) -> None:
        """In place of `collect`: prepare some members' optimiser steps on their replay memory."""
        self.load(members)
        self.collector.begin_replay(learning, plans)

    @stock
    def learn(self, weights: torch.Tensor) -> Report:
        self.recvUpdate(weights)
        self._unedited, self._is_last = None, True
        report = self.sendUpdate()
        if type(self).sendUpdate is Sword.sendUpdate:
            return report
        gradients, lives, info = checked_report(report, self.worker)
        mark = {LAST: True} if self._is_last else {}
        return Report(edited(self.worker, gradients, self._unedited), lives, {**info, **mark})

    def learn_gradients(self, weights: torch.Tensor) -> Gradients:
        """Return the gradients of `learn`, checked and ready to combine with other workers'."""
        return from_worker(self.worker, self.learn(weights)[0], weights)

    def learn_summary(self, weights: torch.Tensor) -> Summary:
        return Summary.of(self.learn(weights), self.worker, weights)

    def compete(
        self,
        members: Members,
        perturbation: Spread | None = None,
        seeds: np.ndarray | None = None,
        learning: LearningSettings | None = None,
    ) -> Report:
        """Play for fitness alone: `algo.episodes` in each world, or rollouts where it has none.

        The report's `earned` is each member's sum of rewards. With a `perturbation`, the weights
        are the one row that the members are spread around. `seeds` is `[episodes, all worlds]`.
        With `learning`, the steps are also stored in the learners' replay memory.
        """
        if perturbation:
            members = members.with_weights(perturbation.around(members.weights))
        if perturbation and not overridden(self, "recvUpdate"):
            self.network_player.load_all_but_weights(members)
            self.network_player.policy.load(members.weights, copy=False)
        else:
            self.load(members)
        earned = self.collector.compete(seeds, type(self).reward is not Sword.reward, learning)
        lives, info = self.collector.take_update()
        info |= {"earned": earned, "moments": self.network_player.gathered_moments()}
        return Report({}, lives, info)

    def take_tally(self) -> tuple[Columns, dict[str, Any]]:
        return self.collector.take_tally()

    def living(self) -> Columns:
        agents = self.collector.living()
        return {"worker": np.full(tables.length(agents), self.worker, np.int32), **agents}

    def tell_gods(self, attributes: dict[str, Any]) -> None:
        for god in self.gods:
            vars(god).update(attributes)

    def change_env(self, changes: dict[str, Any]) -> None:
        """Apply all of a curriculum's `changes`, named as in `world` or in `env.kwargs`."""
        for god in self.gods:
            cast(Any, god.env).change_settings(changes)

    def env_fingerprint(self) -> str:
        return self.collector.env_fingerprint()

    def begin_lesson(self) -> None:
        self.collector.begin_lesson()

    @property
    def _opponents(self) -> Opponents:
        assert self.collector.opponents
        return self.collector.opponents

    def set_pool(self, pool: Pool) -> None:
        if self.collector.opponents:
            self._opponents.set_pool(pool)

    def set_visitors(self, visitors: list[State]) -> None:
        self._opponents.set_visitors(visitors)

    def set_matchups(self, matchups: Matchups) -> None:
        """From its next game on, each world is played by a pair drawn from `matchups`."""
        self._opponents.matches.matchups = matchups

    def take_results(self) -> np.ndarray:
        return self._opponents.matches.take_results()

    def members_alive(self) -> list[int]:
        """Return the opponents that have a living agent, or are in a match that is under way."""
        return self._opponents.in_play() if self.collector.opponents else []

    @no_exit()
    def start(
        self,
        worlds: list[dict[str, Any]] | None = None,
        state: dict[str, Any] | None = None,
        update: int = 0,
        learners: State | None = None,
    ) -> str | None:
        """Begin after `update`, with this worker's saved `worlds` and `state` where it has any.

        The saved state of the `learners` is given separately, as it does not depend on the worlds.
        If some of the worlds could not be restored, the reason is returned.
        """
        problem = self.collector.restore_worlds(worlds)
        if learners and self.task.learns_in_torch:
            self.network_player.learners.load_state_dict(learners)
        if state is not None:
            self.load_state_dict(state)
        elif update:  # Do not repeat the random numbers of the run's start.
            fresh = generator(self.config.run.seed, "worker", self.worker, update)
            self.rng.bit_generator.state = fresh.bit_generator.state
        self.collector.begin(restored=worlds is not None)
        return problem

    def retire(self) -> None:
        self.collector.close()

    def saved(self, stored: Collection[str] = ()) -> tuple[list[State], State]:
        """Return the `worlds` and `state` from which `start` can continue.

        The blocks of replay memories that are `stored` already are only named.
        """
        state = self.state_dict()
        return self.collector.saved_worlds(), blocks.without_stored(state, stored)

    def state_dict(self) -> State:
        """Return what the worker needs to resume exactly. A subclass may add plain data."""
        return {"rng": self.rng.bit_generator.state, **self.collector.state_dict()}

    def load_state_dict(self, state: State) -> None:
        """Continue from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """
        self.rng.bit_generator.state = state["rng"]
        self.collector.load_state_dict(state)
