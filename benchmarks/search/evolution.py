"""CPU time until the best member reaches 475 in CartPole, with EvoTorch's PGPE in the same run.

The method is `scores.solve`'s.
"""

import argparse
from statistics import median

import forge
from benchmarks.common import describe_machine, finish, scratch
from benchmarks.scores.solve import Ours, solve, unreached

RECIPES = ("cartpole-es", "cartpole-ga", "cartpole-pbt")
TARGET, MOST_STEPS = 475, 3_000_000


class Evolving(Ours):
    def score(self, episodes: int, seed: int) -> float:
        # The best is chosen on some episodes and scored on others, so that noise cannot inflate it.
        best = forge.evaluate(self.run, episodes=8, greedy=True, seed=seed + 1)["best_member"]
        return forge.evaluate(self.run, episodes=episodes, greedy=True, seed=seed)["members"][best]


def main() -> None:
    from benchmarks.peers.pgpe import Peer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    args = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in ("PGPE", *args.recipes)}
    for seed in range(args.seeds):
        results["PGPE"] += solve(Peer("CartPole-v1", seed), [TARGET], MOST_STEPS)
        for recipe in args.recipes:
            with scratch() as folder:
                results[recipe] += solve(Evolving(recipe, seed, folder), [TARGET], MOST_STEPS)

    print(
        f"{describe_machine()}\n\n| | CPU-seconds | Steps | Times as fast | Seeds |\n{'|---' * 5}|"
    )
    peer = median(cpu for cpu, _ in results["PGPE"])
    for name, runs in results.items():
        seconds, steps = zip(*runs, strict=True)
        cells = f"{median(seconds):.3f} | {median(steps):,.0f} | {peer / median(seconds):.0f}"
        print(f"| {name} | {cells} | {', '.join(f'{cpu:.2f}' for cpu in seconds)} |")
    finish(line for recipe in args.recipes for line in unreached(recipe, TARGET, results[recipe]))


if __name__ == "__main__":
    main()
