"""What holds a worker, wherever that is, and runs its calls."""

import traceback
from typing import Any

import cloudpickle

from forge.core import training_time
from forge.ethyr.workers.messages import Parcel, pack, unpack

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)
"""The environment of a worker's process."""


class Host:
    def __init__(self, index: int) -> None:
        self._index = index
        self.worker: Any = None

    def run(self, method: str | None, args: tuple[Any, ...]) -> Any:
        """The first call has no method, and its argument makes the worker."""
        if method is not None:
            return getattr(self.worker, method)(*args)
        self.worker = args[0](self._index)
        return None

    def answer(self, call: Parcel) -> tuple[Parcel, float, float]:
        """`run` for another process: the packed `(result, error)`, its CPU time and its pauses."""
        started, paused = training_time.clocks()[1], training_time.paused_seconds()
        try:
            reply = pack((self.run(*unpack(call)), None))
        except Exception as error:
            reply = pack((None, self._portable(error)))
        return reply, training_time.clocks()[1] - started, training_time.paused_seconds() - paused

    def close(self) -> None:
        """Let the worker close what it has opened, if it has a method `retire`."""
        worker, self.worker = self.worker, None
        if hasattr(worker, "retire"):
            worker.retire()

    def _portable(self, error: Exception) -> Exception:
        """The error, with its traceback as a note, in a form that survives pickling."""
        try:
            copy = cloudpickle.loads(cloudpickle.dumps(error))
        except Exception:
            copy = RuntimeError(f"{type(error).__name__}: {error}")
        trace = "".join(traceback.format_exception(error))
        copy.add_note(f"Raised in worker {self._index}.\n{trace}")
        return copy
