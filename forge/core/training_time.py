"""Clocks that stand still while a run does something other than train.

That is compiling or loading kernels, tracing a network, and periodic evaluation.
"""

import contextlib
import threading
import time
from collections.abc import Iterator


class _Pauses(threading.local):
    depth = 0
    wall = cpu = 0.0
    """The seconds of all pauses. During one, they are less the clocks' readings at its start."""


_pauses = _Pauses()


def clocks() -> tuple[float, float]:
    """The wall-clock seconds and this process's CPU seconds, without the pauses."""
    if _pauses.depth:
        return -_pauses.wall, -_pauses.cpu
    return time.perf_counter() - _pauses.wall, time.process_time() - _pauses.cpu


def paused_seconds() -> float:
    """The wall-clock seconds of all pauses so far."""
    return _pauses.wall + (time.perf_counter() if _pauses.depth else 0)


def pause() -> None:
    """Stop the `clocks` until `resume` has been called as often as this."""
    _pauses.depth += 1
    if _pauses.depth == 1:
        _pauses.wall -= time.perf_counter()
        _pauses.cpu -= time.process_time()


def resume() -> None:
    _pauses.depth -= 1
    if not _pauses.depth:
        _pauses.wall += time.perf_counter()
        _pauses.cpu += time.process_time()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    pause()
    try:
        yield
    finally:
        resume()
