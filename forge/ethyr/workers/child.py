"""The program that a worker process runs."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from forge.core import signals
from forge.ethyr.workers.host import Host
from forge.ethyr.workers.mailbox import Mailbox

RETIRING, RETIRED = "retiring", "retired"
"""What a worker says before and after it closes what it has opened."""

_PR_SET_PDEATHSIG = 1


class _Dismissed(BaseException):
    """The trainer has hung up in the middle of a call."""


def main(parent: int, index: int, socket: int, *boxes: int) -> None:
    host, connection, in_call = Host(index), Connection(socket), False

    def on_signal(number: int) -> None:
        """A scheduler signals every process of a job. The trainer decides when its workers stop."""
        nonlocal in_call
        if in_call and connection.poll():  # It sends nothing during a call, but the pipe's end.
            in_call = False
            raise _Dismissed

    signals.hold(on_signal)
    _die_with(parent)
    # Otherwise the first worker to wake takes the trainer's core before it has woken the rest.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    broadcasts, inbox, outbox = map(Mailbox, boxes)
    with contextlib.suppress(EOFError, ConnectionError, _Dismissed):
        while True:
            for_all, address = connection.recv()
            in_call = True
            reply, *times = host.answer((broadcasts if for_all else inbox).get(address))
            in_call = False
            connection.send_bytes(pickle.dumps((outbox.put(reply), *times)))
    _say(connection, RETIRING)
    host.close()
    _say(connection, RETIRED)


def _say(connection: Connection, word: str) -> None:
    with contextlib.suppress(ConnectionError):
        connection.send(word)


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":  # This also ends a worker that is stuck in compiled code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()
