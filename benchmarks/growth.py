"""For `targets.py`: how `forage`'s time and memory grow with its worlds, agents and maps."""

from collections.abc import Iterator
from statistics import median

from common import Row, spread, train

ROUNDS, STEPS = 3, 3_000_000
BASE = {"run.worlds": 64}
LARGER = {
    "worlds": {"run.worlds": 640},
    "agents, and births, on the same maps": {"world.agents": 1280, "world.births": 10},
    "map area": {"world.size": 253},
}


def rows() -> Iterator[Row]:
    rounds = [[_cost(changes) for changes in ({}, *LARGER.values())] for _ in range(ROUNDS)]
    idle = _cost({"run.worlds": 1}, steps=STEPS // 100)[1]
    for place, name in enumerate(LARGER, 1):
        times = [costs[place][0] / costs[0][0] for costs in rounds]
        memory = median((costs[place][1] - idle) / (costs[0][1] - idle) for costs in rounds)
        yield Row(
            f"Ten times the {name}",
            f"{spread(times, '.2f')} times the time per agent-step, {memory:.1f} times the memory",
            "1.5, 10",
            median(times) <= 1.5 and memory <= 10,
        )


def _cost(changes: dict[str, int], steps: int = STEPS) -> tuple[float, float]:
    """CPU-seconds per agent-step, and the peak memory in MB."""
    flags = [f"--set={name}={value}" for name, value in (BASE | changes).items()]
    run = train("forage", "--workers", 1, "--steps", steps, *flags)
    return run["train_cpu_seconds"] / run["agent_steps"], max(run["memory"])
