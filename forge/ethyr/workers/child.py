"""The program that a worker process runs."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from forge.ethyr.workers.host import Host
from forge.ethyr.workers.mailbox import Mailbox

_PR_SET_PDEATHSIG = 1


def main(parent: int, index: int, socket: int, *boxes: int) -> None:
    # A scheduler signals every process of a job. The trainer decides when its workers stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _die_with(parent)
    # Otherwise the first worker to wake takes the trainer's core before it has woken the rest.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    host, connection = Host(index), Connection(socket)
    broadcasts, inbox, outbox = map(Mailbox, boxes)
    try:
        while True:
            for_all, address = connection.recv()
            reply, cpu_seconds = host.answer((broadcasts if for_all else inbox).get(address))
            connection.send((outbox.put(reply), cpu_seconds))
    except (EOFError, ConnectionError):
        return


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":  # This also ends a worker that is stuck in compiled code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()
