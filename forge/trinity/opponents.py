"""Fixed opponents in training: the server's pool of them, and the part of a worker that plays them.

An opponent is a member number from `NPOP` up: first the scripts, then the snapshots as they were
frozen. No number is used twice, so an agent has one policy for its whole life.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from forge.blade.env import NOBODY, Env
from forge.trinity.config import Config
from forge.trinity.god import God
from forge.trinity.players import Frozen, Scripted
from forge.trinity.task import Task

_MOST_SCRIPTS = 100  # Snapshots are numbered after these, so a pool outlasts a change of scripts.


class Pool(NamedTuple):
    """Snapshots, oldest first. The newest `opponents.snapshots` get births; others live out."""

    numbers: np.ndarray
    weights: np.ndarray
    moments: np.ndarray


def freezes_after(config: Config, update: int) -> bool:
    wanted = config.opponents
    return bool(wanted.share and wanted.snapshots) and not (config.TEST or update % wanted.interval)


def freeze(
    config: Config,
    pool: Pool | None,
    weights: np.ndarray,
    moments: np.ndarray,
    alive: Iterable[int],
) -> Pool:
    """The pool with the next member in turn, and without the old snapshots that have died out."""
    first = config.NPOP + _MOST_SCRIPTS
    pool = pool or Pool(np.zeros(0, np.int64), weights[:0], moments[:0])
    number = int(pool.numbers.max(initial=first - 1)) + 1
    kept = np.isin(pool.numbers, list(alive)) | (pool.numbers > number - config.opponents.snapshots)
    member = (number - first) % config.NPOP
    added = np.array([number]), weights[member, None], moments[member, None]
    return Pool(*(np.concatenate([old[kept], new]) for old, new in zip(pool, added, strict=True)))


class Opponents:
    def __init__(
        self, task: Task, slots: int, device: torch.device, rng: np.random.Generator
    ) -> None:
        self._config, self._rng = task.config.opponents, rng
        self._scripts = {
            task.config.NPOP + index: Scripted(task, name)
            for index, name in enumerate(dict.fromkeys(self._config.scripted))
        }
        self._frozen = Frozen(task, slots, device)
        self._snapshots = np.zeros(0, np.int64)
        self._current = np.array(list(self._scripts), np.int64)

    def meet(self, pool: Pool) -> None:
        self._frozen.load(torch.from_numpy(pool.weights), pool.moments)
        self._snapshots = pool.numbers
        self._current = np.array([*self._scripts, *pool.numbers[-self._config.snapshots :]])

    def take_places(self, members: np.ndarray) -> np.ndarray:
        """The `members` of some newcomers, with a share of them replaced by opponents."""
        taken = (members != NOBODY) & (self._rng.random(members.shape) < self._config.share)
        return np.where(taken, self._rng.choice(self._current, members.shape), members)

    def take_births(self, god: God, births: np.ndarray) -> np.ndarray:
        """God's quotas count members alone, so the worlds' caps are held here."""
        living = np.count_nonzero(god.env.member.reshape(len(god.caps), -1) != NOBODY, axis=1)
        fits = (births != NOBODY).cumsum(1) <= (god.caps - living)[:, None]
        return self.take_places(np.where(fits, births, NOBODY))

    def act(self, env: Env, actions: np.ndarray, first: int) -> None:
        for number, script in self._scripts.items():
            slots = np.flatnonzero(env.member == number)
            script.act(env, slots, np.zeros_like(slots), actions, self._rng)
        if len(self._snapshots):
            slots = np.flatnonzero(env.member >= self._snapshots[0])
            rows = np.searchsorted(self._snapshots, env.member[slots])
            self._frozen.act(env, slots, rows, actions, self._rng, first)

    def forget(self, slots: np.ndarray) -> None:
        if self._frozen.memory:
            self._frozen.memory.forget(slots)

    def state_dict(self) -> dict[str, Any]:
        return self._frozen.memory.state_dict() if self._frozen.memory else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._frozen.memory:
            self._frozen.memory.load_state_dict(state)
