"""Sword: a worker. It plays its share of the worlds, and turns the experience into gradients."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from forge.blade.env import NOBODY, Columns, Env, Observations
from forge.blade.lib import tables
from forge.blade.world import World
from forge.core.errors import InputError
from forge.core.seeds import generator
from forge.ethyr.torch import device
from forge.ethyr.torch.learner import Learner, Lesson
from forge.ethyr.torch.policy import ModulePolicy, Policy
from forge.ethyr.torch.rollout import Decision, Rollout, stable_order
from forge.trinity import seats
from forge.trinity.ann import ANN
from forge.trinity.compiled import CompiledPolicy
from forge.trinity.config import Config
from forge.trinity.god import God


class Report(NamedTuple):
    """What a worker sends to `Pantheon.step`."""

    gradients: Any
    lives: Columns
    info: dict[str, Any]


class _Turn(NamedTuple):
    """Actions that have been asked for, and may still be on their way from the device."""

    god: God
    tick: int
    slots: np.ndarray
    actions: device.Download | None


class Sword:
    """Subclass `decide` to change how agents act, and `sendUpdate` to change what they learn."""

    def __init__(
        self, config: Config, args: Any = None, god: type[God] = God, worker: int = 0
    ) -> None:
        self.config, self.args, self.worker = config, args, worker
        self.greedy = False
        self.rng = generator(config.run.seed, "worker", worker)
        self.device = device.resolve(config.run.device, worker)
        self.worlds = seats.divide(range(config.run.worlds), config.run.workers)[worker]
        # With two halves, the CPU steps one while the device thinks about the other.
        halves = seats.divide(self.worlds, 1 if self.device.type == "cpu" else 2)
        self.gods = [god(config, args, self.make_env(half), self.rng) for half in halves if half]
        self.policy = self.make_policy()
        self._learner = Learner(self.policy)
        slots = len(self.worlds) * config.world.agents
        self._rollout = Rollout(config.algo.horizon, slots, config.NPOP, self.device)
        self._start_tally(living=0)

    def make_env(self, worlds: range) -> Env:
        return World(self.config.world, worlds, self.config.run.seed, held_out=self.config.TEST)

    def make_policy(self) -> Policy:
        wanted = self.device.type == "cpu" and self.config.network.compiled
        if wanted and CompiledPolicy.supports(self.config):
            return CompiledPolicy(self.config)
        return ModulePolicy(ANN(self.config), self.gods[0].env.action_sizes, self.device)

    def recvUpdate(self, weights: torch.Tensor | np.ndarray) -> None:
        """Take the server's `[P, D]` weights."""
        self.policy.load(torch.as_tensor(weights))

    def decide(self, observations: Observations, members: np.ndarray) -> Decision:
        """Choose for a batch of living agents, sorted by member."""
        shape = len(members), len(self.gods[0].env.action_sizes)
        noise = None if self.greedy else self.rng.random(shape, np.float32)
        return self.policy.act(observations, members, noise)

    def sendUpdate(self) -> Report:
        """The next minibatch's gradients. With the last go the rollout's lives and statistics."""
        gradients = self._learner.next_gradients()
        if not self._learner.finished:
            return Report(gradients, {}, {})
        lives, info = self.take_tally()
        return Report(gradients, lives, {**info, "statistics": self._learner.statistics()})

    def collect(self, weights: torch.Tensor, lesson: Lesson | None) -> None:
        """Play one rollout and, given a `lesson`, make it ready to learn from."""
        self.recvUpdate(weights)
        self.play(self.config.algo.horizon, self._rollout if lesson else None)
        if lesson:
            for god in self.gods:
                self._bootstrap(god, self.config.algo.horizon - 1, god.env.member)
            self._learner.begin(self._rollout, lesson, self.rng)

    def learn(self, weights: torch.Tensor) -> Report:
        self.recvUpdate(weights)
        return self.sendUpdate()

    def play(self, ticks: int, rollout: Rollout | None = None) -> None:
        turns = deque(self._ask(god, 0, rollout) for god in self.gods)
        while turns:
            turn = turns.popleft()
            self._step(turn, rollout)
            if turn.tick + 1 < ticks:
                turns.append(self._ask(turn.god, turn.tick + 1, rollout))

    def _ask(self, god: God, tick: int, rollout: Rollout | None) -> _Turn:
        slots, members = _by_member(god.env.member)
        if not len(slots):
            return _Turn(god, tick, slots, None)
        decision = self.decide(god.env.observe(slots), members)
        if not isinstance(decision, Decision):
            raise InputError(
                f"Sword.decide must return a Decision, not {type(decision).__name__}. To change "
                "the actions, return super().decide(...)._replace(actions=...)."
            )
        decision = decision._replace(actions=torch.as_tensor(decision.actions, device=self.device))
        actions = device.Download(decision.actions)
        self._steps += np.bincount(members, minlength=self.config.NPOP)
        if rollout:
            rollout.add(tick, self._first_slot(god) + slots, members, decision)
        return _Turn(god, tick, slots, actions)

    def _step(self, turn: _Turn, rollout: Rollout | None) -> None:
        god, env = turn.god, turn.god.env
        births = np.asarray(god.spawn())
        if births.max(initial=NOBODY) >= self.config.NPOP:
            raise InputError(f"God.spawn chose member {births.max()} of only {self.config.NPOP}.")
        members = env.member.copy()
        actions = np.zeros((len(members), len(env.action_sizes)), np.int32)
        if turn.actions:
            actions[turn.slots] = turn.actions.wait()
        step = env.step(actions, births)
        self._lives.append(god.cull())
        if rollout:
            slots = slice(self._first_slot(god), self._first_slot(god) + len(members))
            rollout.add_outcome(turn.tick, slots, step.reward, step.terminated | step.truncated)
            if (cut_short := step.truncated & ~step.terminated).any():
                self._bootstrap(god, turn.tick, np.where(cut_short, members, NOBODY))

    def _bootstrap(self, god: God, tick: int, member: np.ndarray) -> None:
        slots, members = _by_member(member)
        if len(slots):
            value = self.policy.act(god.env.observe(slots), members, None).value
            self._rollout.bootstrap(tick, self._first_slot(god) + slots, value)

    def _first_slot(self, god: God) -> int:
        return (god.env.worlds.start - self.worlds.start) * self.config.world.agents

    def take_tally(self) -> tuple[Columns, dict[str, Any]]:
        """The lives that ended since the last call, with the agent-steps and births behind them."""
        lives, living = tables.concatenate(self._lives), self._count_living()
        info = {"steps": self._steps, "births": living - self._living + tables.length(lives)}
        self._start_tally(living)
        return lives, info

    def _start_tally(self, living: int) -> None:
        self._lives: list[Columns] = []
        self._steps = np.zeros(self.config.NPOP, np.int64)
        self._living = living

    def _count_living(self) -> int:
        return sum(int(np.count_nonzero(god.env.member != NOBODY)) for god in self.gods)

    def living(self) -> Columns:
        agents = tables.concatenate([god.env.living() for god in self.gods])
        return {"worker": np.full(tables.length(agents), self.worker, np.int32), **agents}

    def start(
        self,
        worlds: list[dict[str, Any]] | None = None,
        state: dict[str, Any] | None = None,
        update: int = 0,
    ) -> None:
        """Begin after `update`, with this worker's saved `worlds` and `state` where it has any."""
        for god in self.gods:
            if worlds is None:
                god.env.reset()
            else:
                god.env.load_state_dict([worlds[w - self.worlds.start] for w in god.env.worlds])
        if state is not None:
            self.load_state_dict(state)
        elif update:  # Do not repeat the luck of the run's start.
            fresh = generator(self.config.run.seed, "worker", self.worker, update)
            self.rng.bit_generator.state = fresh.bit_generator.state
        self._start_tally(self._count_living())

    def saved(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The `worlds` and `state` with which `start` continues from here."""
        return [world for god in self.gods for world in god.env.state_dict()], self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """A subclass adds what it needs to resume exactly, as arrays and plain data."""
        return {"rng": self.rng.bit_generator.state, "gods": [g.state_dict() for g in self.gods]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        for god, saved in zip(self.gods, state["gods"], strict=True):
            god.load_state_dict(saved)


def _by_member(member: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slots that are filled, and their members, sorted by member."""
    slots = np.flatnonzero(member != NOBODY)
    slots = slots[stable_order(member[slots])]
    return slots, member[slots]
