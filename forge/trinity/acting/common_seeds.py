"""Common random numbers: playing all members on the same seeds reduces the noise in fitness."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from forge.blade.env import NOBODY
from forge.core.errors import InputError
from forge.core.seeds import generator
from forge.trinity.acting.loop import Batch, Side, Turn
from forge.trinity.acting.players import BasePlayer
from forge.trinity.acting.roster import Roster
from forge.trinity.config import Config
from forge.trinity.task import Task


def of_generation(task: Task, update: int) -> np.ndarray | None:
    """Return `[algo.episodes, worlds]` seeds, or `None` if each world draws its own."""
    config, algo = task.config, task.config.algo
    if not asked_for(config):
        return None
    # If members share worlds, every world needs the same seed for all members to meet it.
    turns = np.arange(config.run.worlds) // config.NPOP * _takes_turns(task)
    numbers = np.arange(algo.episodes)[:, None] * (turns[-1] + 1) + turns
    if algo.fixed_seed is not None:
        return algo.fixed_seed + numbers
    rng = generator(config.run.seed, "common seeds", update)
    return rng.integers(2**31, size=numbers.max() + 1)[numbers]


@contextlib.contextmanager
def for_others(sides: Mapping[str, Side], own: str, seeds: np.ndarray | None) -> Iterator[None]:
    """Draw the other species' members and actions in each world from that world's seed.

    Args:
        sides: The sides of all the species.
        own: The species whose members are being compared.
        seeds: One for each of the run's worlds. With `None`, nothing changes.
    """
    with contextlib.ExitStack() as undo:
        for name, side in sides.items():
            if name == own or seeds is None:
                continue
            undo.callback(side.players.__setitem__, 0, side.players[0])
            side.players[0] = _WorldByWorld(cast(BasePlayer, side.players[0]))
            for roster in (cast(Roster, batch.roster) for batch in side.batches):
                undo.callback(setattr, roster, "world_rngs", roster.world_rngs)
                roster.world_rngs = [generator(seeds.item(w), name) for w in roster.env.worlds]
        yield


class _WorldByWorld:
    """Has `player` act in one world at a time, with the roster's generator for that world."""

    def __init__(self, player: BasePlayer) -> None:
        self._player = player

    def decide(self, turn: Turn) -> None:
        """Wait for `act`, as a turn holds only one of a player's decisions at a time."""

    def act(self, turn: Turn) -> None:
        player, movers, usual_rng = self._player, turn.movers, self._player.rng
        worlds = np.arange(len(movers)) // turn.batch.env.seats
        for world in np.unique(worlds[movers != NOBODY]).tolist():
            turn.movers = np.where(worlds == world, movers, NOBODY)
            player.rng = cast(Roster, turn.batch.roster).world_rngs[world]
            player.decide(turn)
            player.act(turn)
            turn.choices.pop(player, None)
        turn.movers, player.rng = movers, usual_rng

    def turn_over(self, batch: Batch, ended: np.ndarray) -> None:
        self._player.turn_over(batch, ended)


def check(task: Task) -> None:
    config = task.config
    if config.TEST or not (name := asked_for(config)):
        return
    if not task.seeds_each_world:
        remedy = "Set env.vector=false." if task.vectorised else "Leave it out."
        raise InputError(
            f"{name} needs a CompiledEnv with episodes, or a Gymnasium or PettingZoo environment "
            f"with a copy for each world. The worlds of {config.env.id} are seeded together. "
            f"{remedy}"
        )
    if _takes_turns(task) and config.run.worlds % config.NPOP:
        raise InputError(
            f"With {name}, all members play the same episodes, so run.worlds "
            f"({config.run.worlds}) must be a multiple of NPOP ({config.NPOP})."
        )


def asked_for(config: Config) -> str | None:
    if config.algo.fixed_seed is not None:
        return "algo.fixed_seed"
    return "algo.common_seeds" if config.algo.common_seeds else None


def _takes_turns(task: Task) -> bool:
    return task.seats == 1 and task.config.env.assign == "turn"
