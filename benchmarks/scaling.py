"""Ray against processes on `forage`, what an update costs the server, and a projection."""

import argparse
import time
from statistics import median
from typing import Any

import numpy as np
from common import describe_machine, scratch

import forge
from forge.trinity import Sword, Trinity
from forge.trinity.algorithms.ppo import PPO

WORLDS_EACH = 128


class OneSlow(Sword):
    """Worker 1 takes three times as long over everything."""

    def collect(self, *args: Any) -> None:
        self._slowly(super().collect, *args)

    def learn(self, *args: Any) -> Any:
        return self._slowly(super().learn, *args)

    def _slowly(self, method: Any, *args: Any) -> Any:
        started, result = time.perf_counter(), method(*args)
        time.sleep(2 * (time.perf_counter() - started) * (self.worker == 1))
        return result


def measure(
    backend: str, workers: int, updates: int, sword: type[Sword] = Sword, staleness: int = 0
) -> dict[str, float]:
    """Means for an update. Checkpoints and logs are included, and start-up is not."""
    readings = []

    class Metered(PPO):
        def update(self) -> None:
            pool, steps = self.workers, self.pantheon.quill.totals["agent_steps"]
            clocks = time.perf_counter(), time.process_time(), pool.cpu_seconds / workers
            readings.append((*clocks, pool.bytes_sent, pool.bytes_received / workers, steps))
            super().update()

    with scratch() as folder:
        options = {"backend": backend, "workers": workers, "updates": updates, "progress": False}
        options["settings"] = {"run.worlds": WORLDS_EACH * workers, "run.staleness": staleness}
        forge.train("forage", run=folder, algo=Metered, trinity=Trinity(sword=sword), **options)
    means = np.subtract(readings[-1], readings[1]) / (len(readings) - 2)
    return dict(zip(("wall", "server", "worker", "out", "in", "steps"), means, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabits", type=float, default=10, help="The trainer's network.")
    parser.add_argument("--node", type=int, default=32, help="Workers on a node.")
    args = parser.parse_args()
    print(describe_machine())

    rounds = [  # Interleaved, as a shared machine's speed drifts.
        {backend: measure(backend, 2, args.updates) for backend in ("process", "ray")}
        for _ in range(args.rounds)
    ]
    typical = {
        backend: {name: median(runs[backend][name] for runs in rounds) for name in figures}
        for backend, figures in rounds[0].items()
    }
    two, four = typical["ray"], measure("ray", 4, args.updates)
    for name, run in {"2 process": typical["process"], "2 ray": two, "4 ray": four}.items():
        print(
            f"{name} workers: {run['steps'] / run['wall']:,.0f} steps a second. An update: "
            f"{run['out'] / 1e6:.1f} MB broadcast, {run['in'] / 1e6:.1f} MB from each worker, "
            f"{run['server'] * 1e3:.0f} ms of server CPU, {run['worker'] * 1e3:.0f} ms a worker"
        )
    ratios = [runs["process"]["wall"] / runs["ray"]["wall"] for runs in rounds]
    print(f"Ray against processes: {median(ratios):.2f} (rounds: {np.round(ratios, 2)})")

    for staleness in (0, 4):
        run = measure("process", 2, args.updates, OneSlow, staleness)
        print(f"One slow worker, staleness {staleness}: {run['steps'] / run['wall']:,.0f} a second")

    each = (four["server"] - two["server"]) / 2
    print(f"Projection, with {each * 1e3:.0f} ms of server CPU for each further worker:")
    for workers in (16, 100, 1000):
        server = two["server"] + each * (workers - 2)
        traffic = workers * two["in"] + np.ceil(workers / args.node) * two["out"]
        network = traffic * 8 / (args.gigabits * 1e9)
        work = two["worker"] * np.array([1, 8])
        efficiency = work / (work + server + network)
        print(
            f"{workers} workers: server {server:.2f} s, network {network:.2f} s, "
            f"efficiency {efficiency[0]:.0%}, or {efficiency[1]:.0%} with 8 times the worlds each"
        )


if __name__ == "__main__":
    main()
