"""What the benchmarks share: running the real command, and judging the results."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
from llvmlite import binding

ROOT = Path(__file__).parents[1]
IDEAS, SHARED = ROOT / "experiments" / "ideas", ROOT.parent / "shared"


class Rounds:
    """How often each side of a comparison is timed. `benchmarks.targets --rounds` sets it."""

    count = 5

    @classmethod
    def seeds(cls) -> range:
        return range(cls.count)


class Row(NamedTuple):
    """A line of a table of targets. `met` is `None` where it could not be measured."""

    measure: str
    result: str
    target: str
    met: bool | None

    def __str__(self) -> str:
        verdict = {True: "yes", False: "**no**", None: ""}[self.met]
        return f"| {self.measure} | {self.result} | {self.target} | {verdict} |"


def finish(misses: Iterable[str]) -> None:
    """Name each miss and exit with status 1, if there is any."""
    if lines := list(misses):
        sys.exit("\n".join(["", "FAILED", *lines]))


def judge(rows: Iterable[Row], hardware: str = "") -> None:
    """Print a table as its rows are measured, and `finish` with the targets that were missed."""
    print(", ".join(filter(None, [describe_machine(), hardware])))
    print("\n| Measure | Result | Target | Met |\n|---|---|---|---|", flush=True)
    table = []
    for row in rows:
        print(row, flush=True)
        table.append(row)
    misses = [] if any(row.met is not None for row in table) else ["No target could be measured."]
    for row in table:
        if row.met is None:
            print(f"Not judged: {row.measure}", file=sys.stderr)
        elif not row.met:
            target = f" (target: {row.target})" if row.target else ""
            misses.append(f"{row.measure}: {row.result}{target}")
    finish(misses)


def spread(values: Sequence[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def in_turns(
    measure: str, ours: Callable[..., float], theirs: Callable[..., float], name: str, target: float
) -> Row:
    """Judge the ratio of two speeds. They take turns, as a shared machine's speed drifts."""
    ours(seed=0, updates=1)  # Kernels are loaded when they are first called.
    rounds = [(ours(seed=seed), theirs(seed=seed)) for seed in Rounds.seeds()]
    own, other = map(median, zip(*rounds, strict=True))
    ratios = [first / second for first, second in rounds]
    result = f"{own:,.0f} against {other:,.0f}: {spread(ratios, '.2f')} times {name}"
    return Row(measure, result, str(target), median(ratios) >= target)


def describe_machine() -> str:
    cpu, info = platform.machine(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            cpu = line.partition(":")[2].strip()
    versions = (f"{name} {metadata.version(name)}" for name in ("torch", "numba"))
    software = ", ".join([f"Python {platform.python_version()}", *versions])
    return f"{cpu} ({binding.get_host_cpu_name()}), {os.cpu_count()} cores, {software}"


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="forge-benchmark-") as folder:
        yield Path(folder)


def start_forge(*args: object) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "forge", *map(str, args), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def run_forge(*args: object) -> dict[str, Any]:
    """The command's JSON, plus `memory`: its largest process in MB, once a second."""
    process, memory = start_forge(*args), []
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            trainer = psutil.Process(process.pid)
            memory.append(max(p.memory_info().rss for p in [trainer, *trainer.children()]) / 1e6)
        time.sleep(1)
    if process.returncode:
        sys.exit(f"forge {' '.join(map(str, args))} failed")
    return {**json.loads(process.communicate()[0]), "memory": memory}


def train(*args: object) -> dict[str, Any]:
    with scratch() as folder:
        return run_forge("train", *args, "--run", folder, "--no-progress")


def speed(recipe: str | None = None, **options: Any) -> float:
    """Agent-steps per CPU-second of a new run with one worker, in this process."""
    import forge

    with scratch() as folder:
        status = forge.status(forge.train(recipe, run=folder, workers=1, progress=False, **options))
    return status["agent_steps"] / status["train_cpu_seconds"]
