"""How much of the time of the recipe `acrobot` is the environment's own.

A clock runs inside the environment's `step` and `reset`, in the run whose whole time it is held
against. Gymnasium's wrappers and the clock itself count as Forge's. The first updates, which load
or compile kernels, are left out of both.
"""

import contextlib
import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

from gymnasium.envs.classic_control.acrobot import AcrobotEnv

import forge
from benchmarks.common import Rounds, Row, scratch, spread
from forge.trinity import Callback

FIRST_UPDATES, UPDATES = 3, 60
TARGET = 0.8


class Result(NamedTuple):
    share: float
    speed: float
    """Agent-steps per CPU-second."""


class Clock(Callback):
    """CPU time in all, and in the methods that it is put on. It counts all threads."""

    def __init__(self) -> None:
        self.inside = 0.0
        self.marks: list[tuple[float, float, int]] = []
        self._own_cost = median(-time.process_time() + time.process_time() for _ in range(1000))

    def put_on(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.process_time()
            result = method(*args, **kwargs)
            self.inside += time.process_time() - started - self._own_cost
            return result

        return timed

    def on_update(self, training: Any) -> None:
        steps = training.pantheon.quill.totals["agent_steps"]
        self.marks.append((time.process_time(), self.inside, steps))

    def result(self) -> Result:
        ends = zip(self.marks[FIRST_UPDATES - 1], self.marks[-1], strict=True)
        whole, inside, steps = (last - first for first, last in ends)
        return Result(inside / whole, steps / whole)


def rows() -> Iterator[Row]:
    plain = [_train("gym:Acrobot-v1", AcrobotEnv, seed) for seed in Rounds.seeds()]
    met = median(result.share for result in plain) >= TARGET
    yield Row(
        "`acrobot`, whose environment is plain Python", _in_words(plain), f"{TARGET:.0%}", met
    )

    measure = "The same with `envpool:Acrobot-v1`"
    if importlib.util.find_spec("envpool") is None:
        yield Row(measure, "Not measured: it needs the extra `envpool`", "", None)
        return
    from envpool.python.envpool import EnvPoolMixin

    pooled = [_train("envpool:Acrobot-v1", EnvPoolMixin, seed) for seed in Rounds.seeds()]
    gain = median(ours.speed / other.speed for ours, other in zip(pooled, plain, strict=True))
    yield Row(measure, f"{_in_words(pooled)}: {gain:.1f} times as many", "", None)


def _train(env: str, kind: type, seed: int) -> Result:
    clock = Clock()
    options = {"updates": FIRST_UPDATES + UPDATES, "seed": seed, "workers": 1, "backend": "inline"}
    with scratch() as folder, contextlib.ExitStack() as patches:
        for name in ("step", "reset"):
            patches.enter_context(mock.patch.object(kind, name, clock.put_on(getattr(kind, name))))
        forge.train("acrobot", run=folder, env=env, callbacks=[clock], progress=False, **options)
    return clock.result()


def _in_words(results: list[Result]) -> str:
    shares, speeds = zip(*results, strict=True)
    return (
        f"{spread(shares, '.0%')} of the time is the environment's own, at "
        f"{median(speeds):,.0f} agent-steps per CPU-second"
    )
