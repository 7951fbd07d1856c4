"""The survival world alone, against MAgent2's battle through its arrays.

Forge steps 64 worlds of foragers in a call. MAgent2 has one game to a call, with random actions.
On each side the clock runs while the library observes and steps, and not while actions are chosen.
"""

import time
from collections.abc import Iterator
from statistics import median

import numpy as np

from benchmarks.common import Rounds, Row, spread
from forge.blade.world import World, WorldConfig
from forge.blade.world.scripted import forager

TICKS, WORLDS = 100, 64
FILLING_TICKS = 150
BATTLE_SIDE, BATTLE_GAMES = 36, 20  # This size has 98 agents.


def rows() -> Iterator[Row]:
    rng, world = np.random.default_rng(0), World(WorldConfig(combat=True), range(WORLDS))
    world.reset()
    _survival(world, FILLING_TICKS, rng)
    rounds = [(*_survival(world, TICKS, rng), *_battle(rng)) for _ in Rounds.seeds()]
    ours, our_crowd, theirs, their_crowd = map(median, zip(*rounds, strict=True))
    ratios = [own / other for own, _, other, _ in rounds]
    yield Row(
        f"The world alone, {our_crowd:.0f} agents in each",
        f"{ours:,.0f} agent-steps per CPU-second: {spread(ratios, '.1f')} times MAgent2's "
        f"{theirs:,.0f}, with {their_crowd:.0f} agents",
        "3",
        median(ratios) >= 3,
    )


def _survival(world: World, ticks: int, rng: np.random.Generator) -> tuple[float, float]:
    """Agent-steps per CPU-second, and agents in a world. Foragers keep it full."""
    steps, seconds, actions = 0, 0.0, np.zeros((len(world.member), 2), np.int32)
    for _ in range(ticks):
        births = rng.integers(8, size=(WORLDS, 1))
        seconds -= time.process_time()
        slots = np.flatnonzero(world.member >= 0)
        seen = world.observe(slots)
        seconds += time.process_time()
        actions[slots] = forager(world.config, seen, rng)
        seconds -= time.process_time()
        world.step(actions, births)
        seconds += time.process_time()
        steps += len(slots)
    return steps / seconds, steps / ticks / WORLDS


def _battle(rng: np.random.Generator) -> tuple[float, float]:
    from magent2.environments import battle_v4

    game, steps, seconds = battle_v4.parallel_env(map_size=BATTLE_SIDE), 0, 0.0
    grid, teams = game.env, game.handles
    for _ in range(BATTLE_GAMES):
        game.reset()
        for _ in range(TICKS):
            sizes = [(grid.get_action_space(team)[0], grid.get_num(team)) for team in teams]
            actions = [rng.integers(kinds, size=count, dtype=np.int32) for kinds, count in sizes]
            seconds -= time.process_time()
            for team, chosen in zip(teams, actions, strict=True):
                grid.get_observation(team)
                grid.set_action(team, chosen)
            grid.step()
            for team in teams:
                grid.get_reward(team)
                grid.get_alive(team)
            grid.clear_dead()
            seconds += time.process_time()
            steps += sum(map(len, actions))
    return steps / seconds, steps / TICKS / BATTLE_GAMES
