"""The program that a worker process runs."""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from forge.ethyr.workers.mailbox import Mailbox

_PR_SET_PDEATHSIG = 1


def main() -> None:
    parent, index, socket, inbox, outbox = map(int, sys.argv[1:])
    # A scheduler signals every process of a job. The trainer decides when its workers stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _die_with(parent)
    try:
        _serve(index, Connection(socket), Mailbox(inbox), Mailbox(outbox))
    except (EOFError, ConnectionError):
        return


def _serve(index: int, connection: Connection, inbox: Mailbox, outbox: Mailbox) -> None:
    """The first message holds the worker's factory, and each later one a call."""
    worker: Any = None
    while True:
        address, started = connection.recv(), time.process_time()
        outbox.clear()
        try:
            method, args = inbox.get(address)
            if method is None:
                worker, result = args[0](index), None
            else:
                result = getattr(worker, method)(*args)
            reply, failed = outbox.put(result), False
        except Exception as error:
            reply, failed = outbox.put(_portable(error, index)), True
        connection.send((reply, failed, time.process_time() - started))


def _portable(error: Exception, index: int) -> Exception:
    """The error, with its traceback as a note, in a form that survives pickling."""
    try:
        copy = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"Raised in worker {index}.\n{''.join(traceback.format_exception(error))}")
    return copy


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":  # This also ends a worker that is stuck in compiled code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()
