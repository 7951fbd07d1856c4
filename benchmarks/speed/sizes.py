"""Speed from the smallest sizes to the largest, from Python and from the command line.

Every run is in a compiled CartPole, with the default network. A rate is agent-steps a second of
training, by the wall clock, so that two workers can be compared with one. The command's rate
is also given per CPU-second, which other jobs on the machine disturb less.
"""

import argparse
from typing import Any

import forge
from benchmarks.common import describe_machine, scratch, train

SIZES = (
    # Recipe, members, worlds, workers
    *(("cartpole", 1, worlds, 1) for worlds in (1, 4, 64, 4096)),
    *(("cartpole", members, 4096, 1) for members in (64, 4096)),
    *(("cartpole", 1, worlds, 2) for worlds in (64, 4096)),
    *(("cartpole-es", members, members, 1) for members in (4, 256, 4096)),
    ("cartpole-es", 4096, 4096, 2),
    *(("cartpole-ga", members, members, 1) for members in (4, 256, 4096)),
)


def _rate(status: dict[str, Any], clock: str = "train_seconds") -> str:
    return f"{status['agent_steps'] / status[clock]:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="Of each run.")
    seconds = parser.parse_args().seconds
    print(f"{describe_machine()}\n")
    columns = "`forge.train` | `forge train` | Per CPU-second | Its memory"
    print(f"| Recipe | Members | Worlds | Workers | {columns} |")
    print("|---" * 8 + "|")
    for recipe, members, worlds, workers in SIZES:
        options = {"members": members, "workers": workers, "seconds": seconds}
        with scratch() as folder:
            settings = {"run.worlds": worlds}
            run = forge.train(recipe, run=folder, settings=settings, progress=False, **options)
            from_python = forge.status(run)
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = train(recipe, f"--set=run.worlds={worlds}", *flags)
        sizes = f"`{recipe}` | {members:,} | {worlds:,} | {workers}"
        memory = f"{max(command['memory']):,.0f} MB"
        rates = _rate(from_python), _rate(command), _rate(command, "train_cpu_seconds")
        print(f"| {sizes} | {' | '.join(rates)} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
