"""How `forage`'s time and memory grow with its worlds, agents and maps."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

import psutil

import forge
from benchmarks.common import Rounds, Row, scratch, spread
from forge.trinity import load_config, smith

UPDATES = 12  # As many updates for each, so that their worlds are as far along.
BASE = {"run.worlds": 64}
LARGER = {
    "worlds": {"run.worlds": 640},
    "agents, and births, on the same maps": {"world.agents": 1280, "world.births": 10},
    "map area": {"world.size": 253},
}


class Cost(NamedTuple):
    seconds: float  # Of the CPU, for an agent-step
    memory: float  # The most at the end of an update, in MB
    crowd: float  # Agents in a world, on average


def rows() -> Iterator[Row]:
    rounds = [[_cost(changes) for changes in ({}, *LARGER.values())] for _ in Rounds.seeds()]
    # The memory of a process with no worlds, from the line through those with 1 and with all.
    one, usual = _cost({"run.worlds": 1}).memory, median(r[0].memory for r in rounds)
    idle = one - (usual - one) / (BASE["run.worlds"] - 1)
    for place, name in enumerate(LARGER, 1):
        times = [costs[place].seconds / costs[0].seconds for costs in rounds]
        memory = (median(costs[place].memory for costs in rounds) - idle) / (usual - idle)
        crowds = f"{rounds[0][place].crowd:.0f} alive in a world against {rounds[0][0].crowd:.0f}"
        yield Row(
            f"Ten times the {name}",
            f"{spread(times, '.2f')} times the time per agent-step, {memory:.1f} times the "
            f"memory; {crowds}",
            "1.5, 10",
            median(times) <= 1.5 and memory <= 10,
        )


def _cost(changes: dict[str, int]) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        return fresh_process.submit(_train, BASE | changes).result()


def _train(settings: dict[str, int]) -> Cost:
    memory = []
    with scratch() as folder:
        run = {"MODELDIR": folder, "run.workers": 1, "run.updates": UPDATES}
        config = load_config("forage").updated(settings | run)
        smith.Native(config).run(lambda row: memory.append(psutil.Process().memory_info().rss))
        status = forge.status(folder)
    steps, world_ticks = status["agent_steps"], UPDATES * config.algo.horizon * config.run.worlds
    return Cost(status["train_cpu_seconds"] / steps, max(memory) / 1e6, steps / world_ticks)
