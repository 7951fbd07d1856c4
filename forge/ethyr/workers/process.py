"""A process for each worker, with weights and gradients in shared memory.

Workers are forked where that is safe, and else new interpreters. They do not import the user's
script, so it needs no `__main__` guard, and classes defined in a notebook travel by value.
"""

import contextlib
import itertools
import math
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Pipe
from typing import NamedTuple

from forge.ethyr.workers.base import (
    EXIT_SECONDS,
    Arguments,
    Placement,
    Reply,
    WorkerLostError,
    Workers,
)
from forge.ethyr.workers.child import RETIRED, RETIRING, main
from forge.ethyr.workers.fork import Fork, can_fork
from forge.ethyr.workers.host import ONE_THREAD
from forge.ethyr.workers.mailbox import Mailbox
from forge.ethyr.workers.messages import Parcel, pack


def import_path() -> dict[str, str]:
    """The environment in which a new interpreter on this machine finds what this one does."""
    return {"PYTHONPATH": os.pathsep.join(os.path.realpath(path) for path in sys.path)}


class _Child:
    def __init__(
        self, index: int, broadcasts: Mailbox, forkable: bool, environment: Mapping[str, str]
    ) -> None:
        self.index, self.inbox, self.outbox = index, Mailbox(), Mailbox()
        self.in_call = self._ended = False
        self.connection, theirs = Pipe()
        boxes = broadcasts, self.inbox, self.outbox
        shared = (theirs.fileno(), *(box.descriptor for box in boxes))
        arguments = (os.getpid(), index, *shared)
        self.process: Fork | subprocess.Popen[bytes]
        with theirs:
            if forkable and can_fork():
                self.process = Fork(lambda: main(*arguments), shared)
                return
            program = f"from forge.ethyr.workers.child import main; main{arguments}"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                env={**os.environ, **ONE_THREAD, **import_path(), **environment},
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                process_group=0,  # Ctrl-C at a terminal is for the trainer alone.
            )

    def dismiss(self) -> None:
        """Hang up, but go on listening. The signal takes a worker out of a call."""
        descriptor = os.dup(self.connection.fileno())
        with socket.socket(fileno=descriptor) as pipe, contextlib.suppress(OSError):
            pipe.shutdown(socket.SHUT_WR)
        if self.in_call and not self._ended:
            self.process.terminate()

    def says(self, word: str, deadline: float) -> bool:
        with contextlib.suppress(EOFError, ConnectionError):
            while self.connection.poll(max(deadline - time.monotonic(), 0)):
                if self.connection.recv() == word:
                    return True
        return False

    def wait(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(deadline - time.monotonic(), 0))
            self._ended = True

    def kill(self) -> None:
        if not self._ended:
            self.process.kill()
            self.process.wait()
            self._ended = True
            self.kill_orphans()

    def kill_orphans(self) -> None:
        """End the subprocesses that the worker left running when it died."""
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)


class Answer(NamedTuple):
    worker: int
    parcel: Parcel
    """The packed `(result, error)`. It is valid until the worker's next call."""
    cpu_seconds: float
    paused_seconds: float = 0.0
    lost: bool = False


class Processes:
    """Workers' processes on this machine, which take packed calls."""

    def __init__(self) -> None:
        self._children: dict[int, _Child] = {}
        self._broadcasts = Mailbox()
        self._waiting = select.poll()  # Unlike epoll, it shares nothing with a fork.
        self._by_descriptor: dict[int, _Child] = {}
        self._ready: deque[_Child] = deque()
        self.busy: set[int] = set()

    def start(
        self, worker: int, forkable: bool = False, environment: Mapping[str, str] | None = None
    ) -> None:
        child = _Child(worker, self._broadcasts, forkable, environment or {})
        self._children[worker] = self._by_descriptor[child.connection.fileno()] = child

    def send(self, workers: Sequence[int], calls: Sequence[Parcel]) -> None:
        """A call for each of `workers`, or one for them all."""
        # The shared box can be written only when nobody may still be reading it.
        shared = len(calls) == 1 and not self.busy
        notice = pickle.dumps((True, self._broadcasts.put(calls[0]))) if shared else None
        for worker, call in zip(workers, itertools.cycle(calls)):
            child = self._children[worker]
            child.in_call = True
            with contextlib.suppress(ConnectionError):  # Waiting for its reply will tell.
                child.connection.send_bytes(notice or pickle.dumps((False, child.inbox.put(call))))
        for worker in workers:
            self._waiting.register(self._children[worker].connection, select.POLLIN)
        self.busy.update(workers)

    def receive(self, seconds: float) -> Answer | None:
        if not self._ready:  # All that were found ready go first, so that none can be starved.
            ready = self._waiting.poll(math.ceil(max(seconds, 0) * 1000))
            self._ready.extend(self._by_descriptor[descriptor] for descriptor, _ in ready)
        if not self._ready:
            return None
        child = self._ready.popleft()
        child.in_call = False
        self._waiting.unregister(child.connection)
        self.busy.remove(child.index)
        try:
            address, *times = child.connection.recv()
        except (EOFError, ConnectionError):
            child.wait(time.monotonic() + EXIT_SECONDS)
            child.kill()
            child.kill_orphans()
            status = child.process.returncode
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            loss = WorkerLostError(f"Worker {child.index} {how}.")
            return Answer(child.index, pack((None, loss)), 0.0, lost=True)
        return Answer(child.index, child.outbox.get(address), *times)

    def close(self, timeout: float) -> None:
        children = self._children.values()
        try:
            for child in children:
                child.dismiss()
            deadline = time.monotonic() + EXIT_SECONDS
            retiring = [child for child in children if child.says(RETIRING, deadline)]
            for child in retiring:
                child.says(RETIRED, deadline + timeout)
            deadline = time.monotonic() + EXIT_SECONDS
            for child in retiring:
                child.wait(deadline)
        finally:
            for child in children:
                child.kill()
                child.connection.close()
                child.inbox.close()
                child.outbox.close()
            self._broadcasts.close()


class ProcessWorkers(Workers):
    def _open(self, placement: Placement) -> None:
        self._processes = Processes()
        for worker in range(self.count):
            self._processes.start(worker, placement.forkable)

    def _send(self, workers: Sequence[int], method: str | None, each: Sequence[Arguments]) -> None:
        self._processes.send(workers, [self._packed(method, args) for args in each])

    def _receive(self, seconds: float) -> Reply | None:
        answer = self._processes.receive(seconds)
        return answer and self._opened(
            answer.worker, answer.parcel, answer.cpu_seconds, answer.paused_seconds
        )

    def _close(self) -> None:
        self._processes.close(self.timeout)
