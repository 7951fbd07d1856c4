"""A run's files, read from memory, so that its own callbacks see the run as it is now.

Writing the files instead would store a moment at which some callbacks have run and others have
not, and a resume from that would not be exact.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

Source = Callable[[], Mapping[str, Any] | None]
"""Gives what a file would hold if it were written now, or `None` if it would not be written."""

_sources: ContextVar[Mapping[Path, Source] | None] = ContextVar("live files", default=None)


@contextlib.contextmanager
def serving(sources: Mapping[Path, Source] | None) -> Iterator[None]:
    """Within this, this thread's reads of those paths go to `sources`. `None` suspends them all."""
    token = _sources.set(None if sources is None else {**(_sources.get() or {}), **sources})
    try:
        yield
    finally:
        _sources.reset(token)


def contents_of(path: Path) -> Mapping[str, Any] | None:
    for served, source in (_sources.get() or {}).items():
        if served.name == path.name and os.path.realpath(served) == os.path.realpath(path):
            return source()
    return None
