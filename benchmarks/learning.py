"""Lifetime on Neural MMO v1.0's maps, which no run trains on, after a fixed time."""

import argparse
from pathlib import Path
from statistics import median

from common import SHARED, describe_machine, run_forge, scratch

SCRIPTS = ("random", "still", "forager", "fighter")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+", metavar="RECIPE", help="Or a TOML file.")
    parser.add_argument("--seconds", default=300)
    parser.add_argument("--workers", default=1)
    parser.add_argument("--seeds", nargs="+", default=[0])
    parser.add_argument("--scripts", action="store_true", help="Score the scripted agents too.")
    parser.add_argument("--maps", type=Path, default=SHARED / "world" / "maps")
    args = parser.parse_args()
    maps = sorted(args.maps.glob("*.txt"))
    where = ["--maps", *maps] if maps else []
    print(describe_machine(), "" if maps else f"; {args.maps} is absent, so maps are generated")
    flags = "--seconds", args.seconds, "--workers", args.workers, "--no-progress"
    for recipe in args.recipes:
        scores = []
        for seed in args.seeds:
            with scratch() as folder:
                run = run_forge("train", recipe, "--run", folder, "--seed", seed, *flags)
                scores.append(run_forge("eval", folder, *where)["score"])
            cost = f"{run['train_cpu_seconds']:.0f} CPU-seconds, {run['agent_steps']:,} agent-steps"
            print(f"{recipe}, seed {seed}, {cost}: {scores[-1]:.1f}", flush=True)
        print(f"{recipe}, median: {median(scores):.1f}")
        for script in SCRIPTS if args.scripts else ():
            rules = f"--set=world.combat={run['world']['combat']}"
            score = run_forge("eval", f"scripted:{script}", rules, *where)["score"]
            print(f"  {script}: {score:.1f}", flush=True)


if __name__ == "__main__":
    main()
