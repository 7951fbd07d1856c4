"""For `targets.py`: how `forage`'s time and memory grow with its worlds, agents and maps."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from common import Row, spread, train

ROUNDS, UPDATES = 3, 12  # As many updates for each, so that their worlds are as far along.
BASE = {"run.worlds": 64, "algo.horizon": 16}
LARGER = {
    "worlds": {"run.worlds": 640},
    "agents, and births, on the same maps": {"world.agents": 1280, "world.births": 10},
    "map area": {"world.size": 253},
}


class Cost(NamedTuple):
    seconds: float  # Of the CPU, for an agent-step
    memory: float  # At the peak, in MB
    crowd: float  # Agents in a world, on average


def rows() -> Iterator[Row]:
    rounds = [[_cost(changes) for changes in ({}, *LARGER.values())] for _ in range(ROUNDS)]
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
    settings = BASE | changes
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    run = train("forage", "--workers", 1, "--updates", UPDATES, *flags)
    world_ticks = run["updates"] * settings["algo.horizon"] * settings["run.worlds"]
    seconds = run["train_cpu_seconds"] / run["agent_steps"]
    return Cost(seconds, max(run["memory"]), run["agent_steps"] / world_ticks)
