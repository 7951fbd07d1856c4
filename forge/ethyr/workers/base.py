"""What every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar, TypeVarTuple

from forge.core import tree
from forge.core.errors import ForgeError, InputError
from forge.ethyr.workers.messages import Parcel, pack, size, unpack

EXIT_SECONDS = 2
"""How long workers are given to leave a call. To close what they hold, they have the timeout."""

START_SECONDS = 600  # A first start compiles the kernels.
_POLL_SECONDS = 1

Arguments = tuple[Any, ...]
Args = TypeVarTuple("Args")
R = TypeVar("R")


class WorkerLostError(ForgeError):
    """A worker died, or did not answer in time."""


class CapacityError(InputError):
    """A cluster cannot hold the workers asked for. It has `room` for fewer."""

    def __init__(self, message: str, room: int = 0) -> None:
        super().__init__(message)
        self.room = room


class Reply(NamedTuple):
    """How a call ended: with a `result`, or with what it raised or a `WorkerLostError`."""

    worker: int
    result: Any
    error: Exception | None = None


@dataclass(frozen=True)
class Placement:
    """Where workers go, for a backend that has a choice."""

    address: str | None = None
    """Of a Ray cluster. With none, a private one is started."""
    gpu: bool = False
    """Whether each worker needs a GPU, or a share of one."""
    forkable: bool = False
    """Whether workers use no GPU and none of the user's code, so a copy of this process will do."""
    cpus: int = 1
    """That Ray sets aside for each worker."""
    private: bool = False
    """Whether the Ray that this process has joined is one that Forge started."""
    in_step: bool = False
    """Whether workers are only called all at once, so that one call can serve a whole node."""


class Workers(ABC):
    """`count` objects, each made by `factory(index)` wherever the backend puts it.

    A worker's exception is raised again here, with a note that names the worker. `timeout` is
    the seconds that a call may take, where a backend can tell. A call runs at most once. When the
    workers are closed, each one's method `retire` is called, if it has one.
    """

    def __init__(
        self,
        factory: Callable[[int], Any],
        count: int,
        timeout: float,
        placement: Placement | None = None,
    ) -> None:
        self.count, self.timeout = count, timeout
        self.busy: set[int] = set()
        """The workers whose reply has yet to be received."""
        self.cpu_seconds = 0.0
        """CPU time that calls have used outside this process."""
        self.paused_seconds = self._longest_pause = 0.0
        """Wall-clock time for which calls have waited for workers in other processes to compile."""
        self.bytes_sent = self.bytes_received = 0
        """Arguments that go to several workers count once."""
        self._patience, self._grace = timeout, 0.0
        """Seconds that the latest call may take, and that news of a silent worker may."""
        self._closed = False
        try:
            self._open(placement or Placement())
            self._gather(None, [(factory,)] * count, max(timeout, START_SECONDS))
        except BaseException:
            self.close()
            raise

    @property
    def local(self) -> Any:
        """The worker itself, if there is only one and it is in this process. Otherwise `None`."""
        return None

    def call(self, method: Callable[[Any, *Args], R], /, *args: *Args) -> list[R]:
        """Call a method of every worker, with the same arguments. Results come in worker order.

        `method` is one such as `Sword.collect`. Only its name travels, so an override is what runs.
        """
        return self.call_each(method, [args] * self.count)

    def call_each(self, method: Callable[..., R], arguments: Sequence[Arguments]) -> list[R]:
        """`call`, with each worker's own arguments. If a worker is lost, all are closed."""
        return self._gather(method.__name__, arguments, self.timeout)

    def total(self, add: Callable[[R, R], R], method: Callable[..., R], /, *args: Any) -> R:
        """`call`, with the results added up in the fixed `tree`, on their own nodes if they can be.

        `add` must be a function at the top of a module.
        """
        return tree.total(self.call(method, *args), add)

    def call_together(
        self, method: Callable[..., R], *args: Any, seconds: float | None = None
    ) -> list[R]:
        """`call`, for workers that wait for each other in it: the first error closes them all."""
        timeout = seconds or self.timeout
        return self._gather(method.__name__, [args] * self.count, timeout, fatal=Exception)

    def send(
        self, workers: Sequence[int], method: Callable[[Any, *Args], Any], *args: *Args
    ) -> None:
        """Begin a call on `workers`, none of which may be busy, and do not wait for it."""
        self._patience = self.timeout
        self._begin(workers, method.__name__, [args])

    def _begin(self, workers: Sequence[int], method: str | None, each: Sequence[Arguments]) -> None:
        if self._closed:
            raise WorkerLostError("These workers have been closed.")
        if self.busy.intersection(workers):
            raise InputError(f"Worker {min(self.busy.intersection(workers))} is in a call already.")
        if workers:
            self._send(workers, method, each)
            self.busy.update(workers)

    def receive(self, seconds: float) -> Reply | None:
        """The next reply of a busy worker, or `None` after `seconds`. It raises no error."""
        if reply := patiently(self._receive, seconds) if self.busy else None:
            self.busy.remove(reply.worker)
        return reply

    def _gather(
        self,
        method: str | None,
        arguments: Sequence[Arguments],
        timeout: float,
        fatal: type[Exception] = WorkerLostError,
    ) -> list[Any]:
        """An error that is not `fatal` is raised once every worker has answered."""
        shared = all(args is arguments[0] for args in arguments)
        replies: dict[int, Reply] = {}
        try:
            self._patience, self._longest_pause = timeout, 0.0
            self._begin(range(self.count), method, arguments[:1] if shared else arguments)
            while self.busy:
                if (reply := self.receive(timeout + self._grace)) is None:
                    raise silence(min(self.busy), timeout)
                if isinstance(reply.error, fatal):
                    raise reply.error
                replies[reply.worker] = reply
        except BaseException:  # Unread replies would be taken for those of the next call.
            self.close()
            raise
        self.paused_seconds += self._longest_pause
        for _, reply in sorted(replies.items()):
            if reply.error:
                raise reply.error
        return [replies[worker].result for worker in range(self.count)]

    def _packed(self, method: str | None, args: Arguments) -> Parcel:
        parcel = pack((method, args))
        self.bytes_sent += size(parcel)
        return parcel

    def _opened(self, worker: int, parcel: Parcel, cpu_seconds: float, paused: float) -> Reply:
        self._longest_pause = max(self._longest_pause, paused)
        self.bytes_received += size(parcel)
        self.cpu_seconds += cpu_seconds
        return Reply(worker, *unpack(parcel))

    @abstractmethod
    def _open(self, placement: Placement) -> None:
        """Start `count` hosts. Each one's first call has no method, and holds the factory."""

    @abstractmethod
    def _send(self, workers: Sequence[int], method: str | None, each: Sequence[Arguments]) -> None:
        """`each` has the arguments of each of `workers`, or just one set for them all."""

    @abstractmethod
    def _receive(self, seconds: float) -> Reply | None: ...

    @abstractmethod
    def _close(self) -> None:
        """End whatever `_open` got as far as starting."""

    def close(self) -> None:
        """End the workers. It may be called again."""
        if not self._closed:
            self._closed = True
            self.busy.clear()
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def patiently(receive: Callable[[float], R | None], seconds: float) -> R | None:
    """Counting short waits, not reading the clock, forgives a job that was suspended."""
    while True:
        pause = max(min(seconds, _POLL_SECONDS), 0)
        if (reply := receive(pause)) or (seconds := seconds - pause) <= 0:
            return reply


def silence(worker: int, seconds: float) -> WorkerLostError:
    return WorkerLostError(f"Worker {worker} did not answer within {seconds:g} seconds.")
