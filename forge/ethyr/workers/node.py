"""The Ray actor that stands for a node's workers, so that a call crosses the network once a node.

Several workers are processes of its own, as on one machine. It holds a lone worker itself.
"""

import functools
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from forge.core import signals, tree
from forge.ethyr.workers import sources
from forge.ethyr.workers.base import patiently, silence
from forge.ethyr.workers.host import Host
from forge.ethyr.workers.messages import Parcel, pack, unpack
from forge.ethyr.workers.process import Answer, Processes

_PIECE_BYTES = 96_000
_MOST_IN_PIECES = 4_000_000

REPLIES_INLINE = dict.fromkeys(
    ("RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"), str(2**25)
)
"""A node's environment: replies of up to this many bytes skip the object store, as calls do."""


class Outcome(NamedTuple):
    replies: list[tree.Subtotal]
    """Packed `(result, error)`s, each for a worker or for the total of a branch of them."""
    cpu_seconds: float
    """The workers'."""
    own_seconds: float
    """The node's own CPU time since its last call, with Ray's."""
    paused_seconds: float
    """The longest that one of the workers spent on compiling."""
    lost: bool
    """Whether the one reply is of a worker that was lost, so that no others were waited for."""


def as_pieces(calls: Sequence[Parcel], put: Callable[[bytes], Any]) -> list[Any]:
    """Arguments of 100 kB or more go by Ray's object store, which adds 0.1 s between nodes."""
    data = pickle.dumps([[bytes(part) for part in call] for call in calls])
    if len(data) > _MOST_IN_PIECES:
        return [put(data)]
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]


class Node:
    """`environments` has the variables of each of its workers, out of `count` in all."""

    def __init__(
        self, environments: Mapping[int, Mapping[str, str]], count: int, own_code: bytes
    ) -> None:
        first, *others = environments
        os.environ.update(environments[first])
        signals.hold()  # Ray's processes begin with these blocked, and so would an environment's.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        _add_sources(own_code, first)
        self._count, self._host, self._processes = count, Host(first), None
        self._clock = time.process_time()
        if others:
            self._processes = Processes()
            for worker, environment in environments.items():
                self._processes.start(worker, environment=environment)
            setup = pack((None, (functools.partial(_add_sources, own_code),)))
            self._processes.send(list(environments), [setup])
            while self._processes.busy:
                self._processes.receive(1)

    def answer(
        self, workers: Sequence[int], seconds: float, add: bytes | None, *pieces: bytes
    ) -> Outcome:
        """With the pickled function `add`, results are added up as far as the tree allows."""
        calls = pickle.loads(b"".join(pieces))
        if self._processes:
            self._processes.send(workers, calls)
            answers = _wait(self._processes, seconds)
        else:
            answers = [Answer(workers[0], *self._host.answer(calls[0]))]
            self._clock += answers[0].cpu_seconds
        replies = [tree.leaf(answer.worker, answer.parcel) for answer in answers]
        if add and len(replies) > 1:
            replies = self._added(replies, pickle.loads(add))
        # Ray moves an array without another copy.
        replies = [r._replace(value=[np.frombuffer(p, np.uint8) for p in r.value]) for r in replies]
        before, self._clock = self._clock, time.process_time()
        cpu_seconds = sum(answer.cpu_seconds for answer in answers)
        paused = max(answer.paused_seconds for answer in answers)
        return Outcome(replies, cpu_seconds, self._clock - before, paused, answers[0].lost)

    def _added(
        self, replies: list[tree.Subtotal], add: Callable[[Any, Any], Any]
    ) -> list[tree.Subtotal]:
        results = []
        for workers, parcel in replies:
            result, error = unpack(parcel)
            if error:
                return replies
            results.append(tree.Subtotal(workers, result))
        totals = tree.fold(results, self._count, add)
        return [tree.Subtotal(workers, pack((total, None))) for workers, total in totals]

    def retire(self, timeout: float) -> None:
        if self._processes:
            self._processes.close(timeout)
        self._host.close()

    def is_free(self) -> None:
        """It answers once the call that it was in has ended."""


def _add_sources(own_code: bytes, worker: int) -> None:
    sys.meta_path.append(sources.Importer(pickle.loads(own_code)))


def _wait(processes: Processes, seconds: float) -> list[Answer]:
    """Those of all the busy workers, in order, or else only that of the first to be lost."""
    answers: list[Answer] = []

    def take(pause: float) -> bool:
        until = time.monotonic() + pause
        while processes.busy and (answer := processes.receive(until - time.monotonic())):
            answers.append(answer)
            if answer.lost:
                return True
        return not processes.busy

    if not patiently(take, seconds):
        silent = min(processes.busy)
        return [Answer(silent, pack((None, silence(silent, seconds))), 0.0, lost=True)]
    return answers[-1:] if answers[-1].lost else sorted(answers, key=lambda answer: answer.worker)
