"""The speed of `combat` as shipped, and of the start."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import ROOT, SHARED, Rounds, Row, scratch, spread, train
from benchmarks.peers import programs

YARDSTICK = SHARED / "bench" / "yardstick.py"
SECONDS, STARTS = 20, 9
RELEASE = "6b7a2ca"


def rows() -> Iterator[Row]:
    rates, ratios = [], []
    for seed in Rounds.seeds():  # In turns, as a shared machine's speed drifts.
        flags = "combat", "--seconds", SECONDS, "--seed", seed
        yardsticks = _yardstick()
        one = train(*flags, "--workers", 1)
        yardsticks += _yardstick()
        rates.append(one["agent_steps"] / one["train_cpu_seconds"])
        ratios += [rates[-1] / median(yardsticks)] if yardsticks else []

    against = f"{spread(ratios, ',.0f')} times the yardstick" if ratios else "no yardstick here"
    result = f"{median(rates):,.0f} agent-steps per CPU-second: {against}"
    yield Row("`combat`, one worker", result, "2,400", median(ratios) >= 2400 if ratios else None)


def _yardstick() -> list[float]:
    if not YARDSTICK.exists():
        return []
    return [float(subprocess.check_output([sys.executable, YARDSTICK]))]


def start() -> Iterator[Row]:
    with programs.checked_out(RELEASE) as release:
        for recipe in ("forage", "cartpole"):
            measure = f"`forge train {recipe}` to its first update, beyond importing torch"
            if release is None:
                yield Row(measure, programs.NO_HISTORY, "", None)
                continue
            rounds = [_start_up(recipe, [ROOT, release]) for _ in range(1 + STARTS)]
            ours, theirs = zip(*rounds[1:], strict=True)  # The first round fills the caches.
            ratio = median(ours) / median(theirs)
            times = f"{spread(ours, '.2f')} s against {median(theirs):.2f} s"
            yield Row(measure, f"{times}: {ratio:.2f} times `{RELEASE}`", "0.5", ratio <= 0.5)
    seconds = [_seconds_to_help() for _ in range(STARTS)]
    yield Row("`forge --help`", f"{spread(seconds, '.2f')} s", "0.3", median(seconds) < 0.3)


def _start_up(recipe: str, checkouts: list[Path]) -> list[float]:
    """For each checkout, the seconds to its first update, less those that importing torch takes."""
    torch = _seconds_until("ready", ["-c", "import sys, torch; print('ready', file=sys.stderr)"])
    with scratch() as runs:
        command = ["-m", "forge", "train", recipe, "--updates=1", "--run"]
        return [
            _seconds_until("update 1 ", [*command, str(runs / checkout.name)], checkout) - torch
            for checkout in checkouts
        ]


def _seconds_until(line: str, arguments: list[str], folder: Path = ROOT) -> float:
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    # An installed package has its bytecode, whatever this shell says about writing it.
    variables = os.environ | {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    command, started = [sys.executable, *arguments], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=variables, text=True, **pipes) as process:
        shown = [time.perf_counter() for own in process.stderr if own.startswith(line)]
    return shown[0] - started


def _seconds_to_help() -> float:
    started = time.perf_counter()
    subprocess.check_output([sys.executable, "-m", "forge", "--help"])
    return time.perf_counter() - started
