"""What the benchmarks share: running the real command, and watching its memory."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

SHARED = Path(__file__).parents[2] / "shared"


def describe_machine() -> str:
    cpu, info = platform.machine(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            cpu = line.partition(":")[2].strip()
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}"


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
