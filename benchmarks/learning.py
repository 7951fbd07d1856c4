"""Lifetime on Neural MMO v1.0's maps, which no run trains on, after a fixed time on one worker."""

import argparse
from pathlib import Path

from common import SHARED, describe_machine, run_forge, scratch

SECONDS = {"forage": 300, "combat": 120}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", default=0)
    parser.add_argument("--maps", type=Path, default=SHARED / "world" / "maps")
    args = parser.parse_args()
    maps = sorted(args.maps.glob("*.txt"))
    where = ["--maps", *maps] if maps else []
    print(describe_machine(), "" if maps else f"; {args.maps} is absent, so maps are generated")
    for recipe, seconds in SECONDS.items():
        with scratch() as folder:
            flags = "--seconds", seconds, "--workers", 1, "--seed", args.seed, "--no-progress"
            steps = run_forge("train", recipe, "--run", folder, *flags)["agent_steps"]
            score = run_forge("eval", folder, *where)["score"]
        print(f"{recipe}, {seconds} s, {steps:,} agent-steps: {score:.1f}", flush=True)
        for script in ("random", "still", "forager", "fighter"):
            rules = f"--set=world.combat={recipe == 'combat'}"
            print(
                f"  {script}: {run_forge('eval', f'scripted:{script}', rules, *where)['score']:.1f}"
            )


if __name__ == "__main__":
    main()
