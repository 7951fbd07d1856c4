"""Training speed of `combat` as shipped, against the v1.0 yardstick, on an idle machine."""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import median

from common import SHARED, describe_machine, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--yardstick", type=Path, default=SHARED / "bench" / "yardstick.py")
    args = parser.parse_args()
    print(describe_machine())

    ratios, scalings = [], []
    for _ in range(args.rounds):  # Interleaved, as a shared machine's speed drifts.
        common = "combat", "--seconds", args.seconds, "--device", args.device
        one, two = (train(*common, "--workers", workers) for workers in (1, 2))
        rate = one["agent_steps"] / one["train_cpu_seconds"]
        single, double = (run["agent_steps"] / run["train_seconds"] for run in (one, two))
        scalings.append(double / single)
        print(f"one worker {rate:,.0f} steps per CPU-second; two {double:,.0f} per second", end="")
        print(f"; largest process {max(one['memory'] + two['memory']):.0f} MB", end="")
        if args.yardstick.exists():
            yardstick = float(subprocess.check_output([sys.executable, args.yardstick]))
            ratios.append(rate / yardstick)
            print(f"; yardstick {yardstick:.0f}", end="")
        print(flush=True)

    print(f"Two workers against one: {median(scalings):.2f} times (median)")
    if ratios:
        print(f"One worker against the yardstick: {median(ratios):,.0f} times (median)")
    else:
        print(f"No ratio to the yardstick: {args.yardstick} is absent")


if __name__ == "__main__":
    main()
