"""`nsga2` beside pymoo's NSGA-II, on ZDT1, ZDT3 and DTLZ2. It needs `pymoo`."""

import argparse
import time
from collections.abc import Iterator, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

import forge
from benchmarks.common import Row, judge, scratch, spread

PROBLEMS = {"zdt1": 30, "zdt3": 30, "dtlz2": 12}
"""With the numbers in a row. pymoo defines them for both sides, and they are minimised."""
REFERENCE = 1.1


def ours(problem, seed: int, members: int, generations: int) -> tuple[np.ndarray, float]:
    """The front's costs, and the CPU-seconds of the whole call, with its log and checkpoints."""
    names = [f"f{index}" for index in range(problem.n_obj)]

    def objectives(rows: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, -problem.evaluate(rows).T, strict=True))

    options = {"algo": "nsga2", "members": members, "seed": seed, "updates": generations}
    options |= {"settings": {"nsga2.objectives": names}, "bounds": (problem.xl, problem.xu)}
    with scratch() as folder:
        began = time.process_time()
        run = forge.optimise(objectives, run=folder, progress=False, **options)
        seconds = time.process_time() - began
        assert run.updates.agent_steps.iloc[-1] == members * generations
        return problem.evaluate(forge.load_front(run)), seconds


def theirs(problem, seed: int, members: int, generations: int) -> tuple[np.ndarray, float]:
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.optimize import minimize

    began = time.process_time()
    result = minimize(problem, NSGA2(members), ("n_eval", members * generations), seed=seed)
    return result.F, time.process_time() - began


def compared(name: str, seeds: Sequence[int], members: int, generations: int) -> Iterator[Row]:
    from pymoo.indicators.hv import HV
    from pymoo.problems import get_problem

    problem, results = get_problem(name, n_var=PROBLEMS[name]), []
    volume = HV(ref_point=np.full(problem.n_obj, REFERENCE))
    with threadpool_limits(1):
        for side in (ours, theirs):  # Imports and compilation are not counted.
            side(problem, 0, members, 2)
        for seed in seeds:
            sides = (side(problem, seed, members, generations) for side in (ours, theirs))
            results.append([(volume(front), seconds) for front, seconds in sides])
    (volumes, seconds), (peer_volumes, peer_seconds) = np.transpose(results, (1, 2, 0))
    share, ratios = np.median(volumes) / np.median(peer_volumes), peer_seconds / seconds
    result = f"{spread(volumes, '.4f')}: {share:.1%} of `pymoo`'s {spread(peer_volumes, '.4f')}"
    yield Row(f"{name.upper()}: hypervolume", result, "98%", share >= 0.98)
    result = f"{np.median(seconds):.2f} s against {np.median(peer_seconds):.2f}: "
    result += f"{spread(ratios, '.2f')} times as fast as `pymoo`"
    yield Row(f"{name.upper()}: CPU time", result, "1", np.median(ratios) >= 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    parser.add_argument("--members", type=int, default=100)
    parser.add_argument("--generations", type=int, default=250)
    args = parser.parse_args()
    sizes = args.seeds, args.members, args.generations
    judge(row for name in args.problems for row in compared(name, *sizes))


if __name__ == "__main__":
    main()
