"""Writing files so that a crash leaves the old or the new, and reading text as people save it."""

import codecs
import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from forge.core.errors import InputError, StorageError

PathLike = str | os.PathLike[str]

_PARTIAL = ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an operating system error into one that names the file."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full" if full else error.strerror or str(error)
        raise StorageError(f"Could not write {path}: {cause}.") from error


def publish(path: Path, data: bytes | memoryview) -> None:
    """Write `path` by rename, so that readers see all of `data` or none of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_partial_files(folder: Path) -> None:
    """Delete what a killed `publish` left behind. Only the holder of the lock may call this."""
    for depth in ("", "*/"):
        for path in folder.glob(f"{depth}.*{_PARTIAL}"):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The system drops the lock when its process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(f"Cannot use {folder} as a run folder: {error.strerror}.") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is already training in {folder}.") from None
        yield


def read_text(path: Path, kind: str) -> str:
    """A text file with plain newlines, whatever its byte-order mark and line endings."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}.") from error
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cache_folder() -> Path:
    """Where compiled code and generated maps are kept. It is safe to delete."""
    if chosen := os.environ.get("FORGE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "forge"
