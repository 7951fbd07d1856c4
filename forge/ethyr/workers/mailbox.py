"""Messages in shared memory. Only their address goes through a pipe."""

import io
import marshal
import mmap
import os
import pickle
import sys
import tempfile
import types
from typing import Any

import cloudpickle

Span = tuple[int, int]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # As an array, its data stays out of band.
            return torch.from_numpy, (value.detach().cpu().numpy(),)
        if isinstance(value, types.CodeType):  # cloudpickle drops the file name from tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class Mailbox:
    """Memory that one process writes and others read. It grows to fit.

    It has no name, so the system frees it with its last process, however that one ends.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        self._memory: mmap.mmap | None = None
        self._end = 0

    def clear(self) -> None:
        """Let new messages overwrite the old."""
        self._end = 0

    def put(self, message: Any) -> Span:
        """Returns what `get` needs."""
        arrays: list[pickle.PickleBuffer] = []
        rest = io.BytesIO()
        _Pickler(rest, protocol=5, buffer_callback=arrays.append).dump(message)
        spans = [self._write(array.raw()) for array in arrays]
        return self._write(pickle.dumps((rest.getvalue(), spans)))

    def get(self, address: Span) -> Any:
        """A copy of the message, so that it outlasts the next one."""
        rest, spans = pickle.loads(self._read(address))
        return pickle.loads(rest, buffers=[self._read(span) for span in spans])

    def close(self) -> None:
        self._memory = None
        os.close(self.descriptor)

    def _write(self, data: bytes | memoryview) -> Span:
        start, self._end = self._end, self._end + len(data)
        if self._end >= os.fstat(self.descriptor).st_size:
            os.ftruncate(self.descriptor, 2 * self._end + mmap.PAGESIZE)
        self._mapped(self._end)[start : self._end] = data
        return start, self._end

    def _read(self, span: Span) -> bytearray:
        return bytearray(memoryview(self._mapped(span[1]))[span[0] : span[1]])

    def _mapped(self, size: int) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            self._memory = mmap.mmap(self.descriptor, 0)
        return self._memory


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("forge")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
