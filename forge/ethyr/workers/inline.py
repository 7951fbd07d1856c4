"""Workers that take turns in this process: the backend for one core, and for a debugger."""

from collections.abc import Callable, Sequence
from typing import Any

from forge.ethyr.workers.base import Workers


class InlineWorkers(Workers):
    def __init__(self, factory: Callable[[int], Any], count: int, timeout: float) -> None:
        super().__init__(factory, count, timeout)
        self._workers = [_run(index, factory, index) for index in range(count)]

    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [
            _run(index, getattr(worker, method), *args)
            for index, (worker, args) in enumerate(zip(self._workers, arguments, strict=True))
        ]

    def close(self) -> None:
        self._workers = []


def _run(index: int, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        error.add_note(f"Raised in worker {index}.")
        raise
