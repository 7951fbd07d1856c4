"""What every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

from forge.core.errors import ForgeError


class WorkerLostError(ForgeError):
    """A worker died, or did not answer in time. Its pool is closed."""


class Workers(ABC):
    """`count` objects, each made by `factory(index)` wherever the backend puts it.

    Results come in worker order. A worker's exception is raised again here, with a note that
    names the worker. `timeout` is the seconds that a call may take, where a backend can tell.
    """

    cpu_seconds = 0.0
    """CPU time that calls have used outside this process."""

    def __init__(self, factory: Callable[[int], Any], count: int, timeout: float) -> None:
        self.count, self.timeout = count, timeout

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method of every worker, with the same arguments."""
        return self.call_each(method, [args] * self.count)

    @abstractmethod
    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of every worker, with its own arguments."""

    @abstractmethod
    def close(self) -> None:
        """End the workers. It may be called again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
