"""Quality diversity: pyribs' sphere beside `ribs`, its lander, and the cost of saving."""

import argparse
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import forge
from benchmarks.common import Row, judge, scratch, spread
from forge.trinity import Pantheon, Trinity, load_config

SIZE, ROWS, SIGMA, BOUND, CELLS, EMITTERS, RATE = 100, 540, 0.5, 5.12, 100, 15, 0.01
PUBLISHED = {"map-elites": 416_112, "cma-mae": 633_369}


def sphere(rows: np.ndarray) -> dict[str, np.ndarray]:
    """From 0 to 100. Each measure sums half of a row, in which a number beyond BOUND folds back."""
    optimum = 0.4 * BOUND
    distances = np.square(rows - optimum).sum(1)
    folded = np.divide(BOUND, rows, out=rows.copy(), where=np.abs(rows) > BOUND)
    first, second = folded.reshape(len(rows), 2, -1).sum(2).T
    fitness = 100 - 100 * distances / (SIZE * (BOUND + optimum) ** 2)
    return {"fitness": fitness, "first": first, "second": second}


def ours(algo: str, seed: int, iterations: int) -> tuple[float, float]:
    """The QD score, and the CPU-seconds of the whole call, with its log and checkpoints."""
    reach = SIZE / 2 * BOUND
    settings = {
        "archive": {"measures": ["first", "second"], "low": [-reach], "high": [reach]},
        "archive.cells": [CELLS],
        "map_elites.sigma": SIGMA,
        "cma_mae": {"sigma": SIGMA, "batch": ROWS // EMITTERS, "rate": RATE},
    }
    options: dict[str, Any] = {"algo": algo, "members": ROWS, "seed": seed, "updates": iterations}
    with scratch() as folder:
        began = time.process_time()
        run = forge.optimise(
            sphere, start=np.zeros(SIZE), settings=settings, run=folder, progress=False, **options
        )
        seconds = time.process_time() - began
        return run.archive.fitness.sum(), seconds


def theirs(algo: str, seed: int, iterations: int) -> tuple[float, float]:
    from ribs import archives, emitters, schedulers

    began, reach = time.process_time(), SIZE / 2 * BOUND
    grid = {"solution_dim": SIZE, "dims": [CELLS] * 2, "ranges": [(-reach, reach)] * 2}
    elites, start = archives.GridArchive(**grid, seed=seed), np.zeros(SIZE)
    if algo == "map-elites":
        only = emitters.GaussianEmitter(elites, sigma=SIGMA, x0=start, batch_size=ROWS, seed=seed)
        scheduler = schedulers.Scheduler(elites, [only])
    else:
        soft = archives.GridArchive(**grid, seed=seed, learning_rate=RATE, threshold_min=0)
        rules = {"ranker": "imp", "selection_rule": "mu", "restart_rule": "basic"}
        each = {"x0": start, "sigma0": SIGMA, "batch_size": ROWS // EMITTERS, **rules}
        seeds = range(seed * EMITTERS, (seed + 1) * EMITTERS)
        several = [emitters.EvolutionStrategyEmitter(soft, seed=own, **each) for own in seeds]
        scheduler = schedulers.Scheduler(soft, several, result_archive=elites)
    for _ in range(iterations):
        fitness, *measures = sphere(scheduler.ask()).values()
        scheduler.tell(fitness, np.stack(measures, 1))
    return elites.stats.qd_score, time.process_time() - began


def on_the_sphere(algo: str, seeds: Sequence[int], iterations: int = 10_000) -> Iterator[Row]:
    with threadpool_limits(1):
        for side in (ours, theirs):  # Imports and compilation are not counted.
            side(algo, 0, 3)
        pairs = [(ours(algo, seed, iterations), theirs(algo, seed, iterations)) for seed in seeds]
    (scores, seconds), (peer_scores, peer_seconds) = np.transpose(pairs, (1, 2, 0))
    least, ratios = 0.97 * PUBLISHED[algo], peer_seconds / seconds
    result = f"{spread(scores, ',.0f')}; `ribs` {spread(peer_scores, ',.0f')}"
    yield Row(f"Sphere, `{algo}`: QD score", result, f"{least:,.0f}", np.median(scores) >= least)
    result = f"{np.median(seconds):.1f} s against {np.median(peer_seconds):.1f}: "
    result += f"{spread(ratios, '.2f')} times as fast as `ribs`"
    yield Row(f"Sphere, `{algo}`: CPU time", result, "1", np.median(ratios) >= 1)


def lander(seeds: Sequence[int]) -> Iterator[Row]:
    results = []
    for seed in seeds:
        with scratch() as folder:
            run = forge.train("lunarlander-qd", run=folder, seed=seed, updates=300, progress=False)
            results.append(run.updates[["best_fitness", "coverage"]].iloc[-1].tolist())
    best, coverage = np.transpose(results)
    yield Row("`lunarlander-qd`: best", spread(best, ".1f"), "290", np.median(best) >= 290)
    met = np.median(coverage) >= 0.95
    yield Row("`lunarlander-qd`: coverage", spread(coverage, ".1%"), "95%", met)


class Full(Pantheon):
    """Its archive begins with an elite in every cell, and it counts the time that saving takes."""

    spent = 0.0

    def begin(self) -> None:
        super().begin()
        assert self.elite_archive
        rng, (count, size) = np.random.default_rng(0), self.elite_archive.rows.shape
        self.elite_archive.rows[:] = self.model[0] + 0.1 * rng.standard_normal(
            (count, size), np.float32
        )
        self.elite_archive.fitness[:] = 1e6

    def save(self, *args: Any, **options: Any) -> None:
        began = time.monotonic()
        super().save(*args, **options)
        Full.spent += time.monotonic() - began


def saving(seconds: float) -> Iterator[Row]:
    """By the clock, as much of a write is waiting for the disk."""
    changes = {"archive.cells": [100], "archive.remeasure": 0, "run.workers": 1}
    config, trinity = load_config("combat-qd").updated(changes), Trinity(pantheon=Full)
    with scratch() as folder:
        run = forge.train(config, run=folder, seconds=seconds, trinity=trinity, progress=False)
        share, size = Full.spent / run.updates.seconds.iloc[-1], run.path / "models.pth"
        result = f"{share:.1%} of the run, at {size.stat().st_size / 1e6:.0f} MB a checkpoint"
        yield Row(f"Saving {len(run.archive):,} elites", result, "5%", share < 0.05)


def main() -> None:
    parts = [*PUBLISHED, "lander", "saving"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=120, help="of the run that is saved")
    args = parser.parse_args()
    others = {"lander": lander(args.seeds), "saving": saving(args.seconds)}
    judge(row for part in args.parts for row in others.get(part) or on_the_sphere(part, args.seeds))


if __name__ == "__main__":
    main()
