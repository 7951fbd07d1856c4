"""A process for each worker, with weights and gradients in shared memory.

Workers are new interpreters that do not import the user's script, so it needs no `__main__`
guard, and classes defined in a notebook travel by value.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe, wait
from typing import Any

from forge.ethyr.workers.base import WorkerLostError, Workers
from forge.ethyr.workers.mailbox import Mailbox, Span

_START_SECONDS = 600  # A first start compiles the kernels.
_EXIT_SECONDS = 2
_POLL_SECONDS = 1
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


class _Child:
    def __init__(self, index: int, inbox: Mailbox) -> None:
        self.index, self.outbox = index, Mailbox()
        self.connection, theirs = Pipe()
        shared = (theirs.fileno(), inbox.descriptor, self.outbox.descriptor)
        environment = os.environ | dict.fromkeys(_THREAD_LIMITS, "1")
        environment["PYTHONPATH"] = os.pathsep.join(str(path) or "." for path in sys.path)
        program = "from forge.ethyr.workers.child import main; main()"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, *map(str, (os.getpid(), index, *shared))],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                process_group=0,  # Ctrl-C at a terminal is for the trainer alone.
            )

    def end(self, deadline: float) -> None:
        try:
            self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class ProcessWorkers(Workers):
    def __init__(self, factory: Callable[[int], Any], count: int, timeout: float) -> None:
        super().__init__(factory, count, timeout)
        self._inbox: Mailbox | None = Mailbox()
        self._children: list[_Child] = []
        try:
            for index in range(count):
                self._children.append(_Child(index, self._inbox))
            self._exchange(None, [(factory,)] * count, max(timeout, _START_SECONDS))
        except BaseException:
            self.close()
            raise

    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self._exchange(method, arguments, self.timeout)

    def _exchange(
        self, method: str | None, arguments: Sequence[tuple[Any, ...]], timeout: float
    ) -> list[Any]:
        if self._inbox is None:
            raise WorkerLostError("These workers have been closed.")
        self._inbox.clear()
        addresses: dict[int, Span] = {}  # Shared arguments are written once.
        for args in arguments:
            if id(args) not in addresses:
                addresses[id(args)] = self._inbox.put((method, args))
        try:
            for child, args in zip(self._children, arguments, strict=True):
                with contextlib.suppress(ConnectionError):  # Waiting for its reply will tell.
                    child.connection.send(addresses[id(args)])
            replies = self._collect(timeout)
        except BaseException:  # Unread replies would be taken for those of the next call.
            self.close()
            raise
        for result, failed in replies:
            if failed:
                raise result
        return [result for result, _ in replies]

    def _collect(self, timeout: float) -> list[tuple[Any, bool]]:
        waiting: dict[Any, _Child] = {child.connection: child for child in self._children}
        replies, waited = {}, 0.0
        while waiting:
            # Counting short waits, not reading the clock, forgives a job that was suspended.
            pause = min(timeout, _POLL_SECONDS)
            ready = wait(list(waiting), pause)
            waited += 0 if ready else pause
            if waited >= timeout:
                index = min(child.index for child in waiting.values())
                raise WorkerLostError(f"Worker {index} did not answer within {timeout:g} seconds.")
            for connection in ready:
                child = waiting.pop(connection)
                replies[child.index] = self._receive(child)
        return [replies[index] for index in range(self.count)]

    def _receive(self, child: _Child) -> tuple[Any, bool]:
        try:
            address, failed, cpu_seconds = child.connection.recv()
        except (EOFError, ConnectionError):
            child.end(time.monotonic() + _EXIT_SECONDS)
            status = child.process.returncode
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            raise WorkerLostError(f"Worker {child.index} {how}.") from None
        self.cpu_seconds += cpu_seconds
        return child.outbox.get(address), failed

    def close(self) -> None:
        children, self._children = self._children, []
        for child in children:
            child.connection.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for child in children:
            child.end(deadline)
            child.outbox.close()
        if self._inbox is not None:
            self._inbox.close()
            self._inbox = None
