"""`cmaes` against the package `cma`, and `pgpe` against EvoTorch's, in the same run."""

import argparse
import logging
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import numpy as np
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from threadpoolctl import threadpool_limits
from torch import nn

import forge
from benchmarks.common import Row, judge, scratch, spread
from benchmarks.search.dimensions import Cost, our_evaluations, rosenbrock, their_evaluations

SIZE = 20
HIDDEN, TICKS, GENERATIONS = 16, 500, 8


def ellipsoid(rows: np.ndarray) -> np.ndarray:
    return (rows - 1) ** 2 @ np.logspace(0, 6, SIZE)


def _timed(side: Callable[[Cost, int, int], float], cost: Cost, seed: int) -> tuple[float, float]:
    """The evaluations, and the CPU-seconds of the whole call. Forge's include its files."""
    with threadpool_limits(1):
        started = time.process_time()
        return side(cost, SIZE, seed), time.process_time() - started


def cmaes(seeds: int) -> Iterator[Row]:
    sides = our_evaluations, their_evaluations
    for side in sides:  # Imports and compilation are not counted.
        side(rosenbrock, 2, 0)
    for cost in (rosenbrock, ellipsoid):
        pairs = [[_timed(side, cost, seed) for side in sides] for seed in range(seeds)]
        (ours, seconds), (theirs, peer_seconds) = np.transpose(pairs, (1, 2, 0))
        ratio = median(ours) / median(theirs)
        result = f"{spread(ours, ',.0f')} against {spread(theirs, ',.0f')}: {ratio:.2f}"
        yield Row(f"Evaluations, {cost.__name__}", result, "1.2", ratio <= 1.2)
        result = f"{median(seconds):.2f} s against {median(peer_seconds):.2f}: "
        result += f"{spread(peer_seconds / seconds, '.2f')} times as fast as `cma`"
        yield Row(f"CPU time, {cost.__name__}", result, "", None)


class Cartpoles(CartPoleVectorEnv):
    """No pole falls, so a generation is the same work whatever has been learned."""

    def __init__(self, num_envs: int) -> None:
        super().__init__(num_envs, max_episode_steps=TICKS)
        self.x_threshold = self.theta_threshold_radians = np.inf

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        seen, _, *rest = super().step(action)
        return seen, np.cos(seen[:, 2]), *rest


def our_generation(members: int, seed: int) -> tuple[float, int, int]:
    """CPU-seconds, with the log and the checkpoints; steps; and weights."""
    settings = {"run.worlds": members, "network.hidden": HIDDEN}
    options = {"algo": "pgpe", "members": members, "workers": 1, "seed": seed, "progress": False}
    with scratch() as folder:
        run = forge.train(
            env=Cartpoles, settings=settings, run=folder, updates=GENERATIONS, **options
        )
        status = forge.status(run)
        size = torch.load(run.path / "models.pth", weights_only=True)["params"].shape[1]
    return status["train_cpu_seconds"] / GENERATIONS, status["agent_steps"] // GENERATIONS, size


def their_generation(members: int, seed: int) -> tuple[float, int, int]:
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import VecGymNE

    logging.getLogger("evotorch").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    first, second, last = nn.Linear(4, HIDDEN), nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, 2)
    network = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)
    problem = VecGymNE(Cartpoles, network, observation_normalization=True, num_actors=0)
    rates = {"center_learning_rate": 0.15, "stdev_learning_rate": 0.1}
    search = PGPE(
        problem, popsize=members, radius_init=4.5, optimizer_config={"max_speed": 0.3}, **rates
    )
    search.step()  # Its start is not counted.
    started, before = time.process_time(), search.status["total_interaction_count"]
    search.run(GENERATIONS)
    steps = search.status["total_interaction_count"] - before
    seconds = time.process_time() - started
    return seconds / GENERATIONS, steps // GENERATIONS, problem.solution_length


def pgpe(seeds: int) -> Iterator[Row]:
    for members in (64, 1024):
        runs = [(our_generation(members, s), their_generation(members, s)) for s in range(seeds)]
        if any(ours[1:] != theirs[1:] for ours, theirs in runs):
            raise RuntimeError(f"The steps or the weights differ: {runs}")
        ours, theirs = ([1000 * run[side][0] for run in runs] for side in (0, 1))
        ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
        result = f"{median(ours):.0f} against {median(theirs):.0f}: "
        result += f"{spread(ratios, '.2f')} times as fast as EvoTorch"
        yield Row(f"CPU-milliseconds a generation of {members:,}", result, "2", median(ratios) >= 2)


def main() -> None:
    parts = {"cmaes": cmaes, "pgpe": pgpe}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    judge(row for part in args.parts for row in parts[part](args.seeds))


if __name__ == "__main__":
    main()
