"""CPU time to solve Gymnasium's tasks, against Stable-Baselines3, in turns on one core.

Each learner is stopped after every 2,048 steps or its next whole update. It has solved a task
once 100 fresh greedy episodes reach the target. Start-up and these checks are not counted.
It fails if Forge does not reach a target with every seed.
"""

import argparse
import math
from pathlib import Path
from statistics import median
from typing import Any

import forge
from benchmarks.common import describe_machine, finish, scratch

TASKS = {  # Targets, from the lowest; most steps
    "cartpole": ([475], 100_000),
    "acrobot": ([-100, -90], 500_000),
    "pendulum": ([-200], 200_000),
}
STRETCH = 2048


class Ours:
    def __init__(self, recipe: str, seed: int, folder: Path, settings: Any = None) -> None:
        options = {"seed": seed, "workers": 1, "settings": settings, "progress": False}
        self.run = forge.train(recipe, run=folder, steps=0, **options)
        self.steps, self.cpu_seconds = 0, 0.0

    def train(self, steps: int) -> None:
        status = forge.status(forge.resume(self.run, steps=self.steps + steps, progress=False))
        self.steps, self.cpu_seconds = status["agent_steps"], status["train_cpu_seconds"]

    def score(self, episodes: int, seed: int) -> float:
        return forge.evaluate(self.run, episodes=episodes, greedy=True, seed=seed)["score"]


def solve(learner: Any, targets: list[int], most_steps: int) -> list[tuple[float, float]]:
    """The CPU-seconds and the steps that each target took; infinite if it was never reached."""
    reached: list[tuple[float, float]] = []
    while len(reached) < len(targets) and learner.steps < most_steps:
        learner.train(STRETCH)
        target = targets[len(reached)]
        if learner.score(8, learner.steps) < target - abs(target) / 2:  # Not worth a full check.
            continue
        score = learner.score(100, learner.steps)
        passed = sum(score >= target for target in targets[len(reached) :])
        reached += [(learner.cpu_seconds, learner.steps)] * passed
    return reached + [(math.inf, math.inf)] * (len(targets) - len(reached))


def unreached(name: str, target: int, costs: list[tuple[float, float]]) -> list[str]:
    """A line for each seed that missed the target, which a median would hide."""
    seeds = [seed for seed, (seconds, _) in enumerate(costs) if math.isinf(seconds)]
    return [f"{name} did not reach {target} with seed {seed}." for seed in seeds]


def main() -> None:
    from benchmarks.peers.sb3 import Peer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    print(f"{describe_machine()}\n\n| Task | Target | Forge | Stable-Baselines3 | Ratio |")
    print("|---" * 5 + "|")
    misses = []
    for recipe in args.tasks:
        ours, theirs = [], []
        for seed in range(args.seeds):
            with scratch() as folder:
                learner = Ours(recipe, seed, folder)
                name = learner.run.config["env"]["id"].removeprefix("compiled:")
                ours.append(solve(learner, *TASKS[recipe]))
            theirs.append(solve(Peer(name, seed), *TASKS[recipe]))
        for place, target in enumerate(TASKS[recipe][0]):
            medians = [
                [median(run[place][part] for run in runs) for part in (0, 1)]
                for runs in (ours, theirs)
            ]
            cells = " | ".join(f"{cpu:.2f} s, {steps:,.0f} steps" for cpu, steps in medians)
            print(
                f"| {name} | {target} | {cells} | {medians[1][0] / medians[0][0]:.0f} |", flush=True
            )
            misses += unreached(recipe, target, [run[place] for run in ours])
    finish(misses)


if __name__ == "__main__":
    main()
