"""Runs a worker's function on a thread, so that each of its requests is the result of a call."""

import contextlib
import queue
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from forge.core.seeds import generator
from forge.ethyr.torch.clients.requests import Answer, Finished, Request
from forge.ethyr.torch.clients.worker import CURRENT, Worker
from forge.ethyr.workers import WorkerLostError
from forge.ethyr.workers.messages import Parcel, unpack

_ENDED = "The launch that this worker belonged to has ended."


class Runner:
    """Each has its own copy of the function and what that refers to, even when `inline`."""

    def __init__(self, function: Parcel, count: int, seed: int, inline: bool, index: int) -> None:
        self._function, self._inline = unpack(function), inline
        self._seed = int(generator(seed, "launch", index).integers(2**32))
        self._worker = Worker(index, count, self._ask)
        self._said: queue.SimpleQueue[Request | Finished | Exception] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._asking, self._ended = threading.Lock(), False
        self._random_state: Any = None
        self._thread = threading.Thread(target=self._run, name=f"worker {index}", daemon=True)

    def advance(self, answer: Answer | None, seconds: float | None) -> Request | Finished | None:
        """Let the function run to its next request. `None` if that takes more than `seconds`."""
        with self._own_random_state() if self._inline else contextlib.nullcontext():
            if answer is not None:
                self._answers.put(answer)
            elif self._thread.ident is None:
                self._thread.start()
            try:
                said = self._said.get(timeout=None if seconds is None else max(seconds, 0))
            except queue.Empty:
                return None
        if isinstance(said, Exception):
            raise said
        return said

    def end(self) -> None:
        """A thread cannot be killed, but its function gets an error at its next request."""
        self._ended = True
        self._answers.put(Answer(error=WorkerLostError(_ENDED)))

    def _run(self) -> None:
        CURRENT.set(self._worker)
        said: Finished | Exception
        try:
            torch.manual_seed(self._seed)
            np.random.seed(self._seed)
            random.seed(self._seed)
            said = Finished(self._function(self._worker))
            self._worker._finish()
        except Exception as error:
            said = error
        except BaseException as error:  # Such as `sys.exit`, which would end the thread in silence.
            said = WorkerLostError(f"Worker {self._worker.index} ended with {error!r}.")
            said.__cause__ = error
        self._ended = True
        self._said.put(said)

    def _ask(self, request: Request) -> Any:
        with self._asking:
            if self._ended:
                raise WorkerLostError(_ENDED)
            self._said.put(request)
            result, error = self._answers.get()
        if error:
            raise error
        return result

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """Inline workers take turns with the global generators, of which a process has its own."""
        callers = _swap_random_state(self._random_state)
        try:
            yield
        finally:
            self._random_state = _swap_random_state(callers)


def _swap_random_state(new: Any) -> Any:
    old = torch.get_rng_state(), np.random.get_state(), random.getstate()
    if new is not None:
        torch.set_rng_state(new[0])
        np.random.set_state(new[1])
        random.setstate(new[2])
    return old
