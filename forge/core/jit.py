"""The one way Forge compiles a function."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from forge.core.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

_CONSTANTS = ("layout.py", "ann.py")  # Files without kernels, whose values are compiled in.


def kernel(function: Function) -> Function:
    """Compile with Numba and cache on disk. A kernel cannot allocate, and checks no bounds."""
    return _compile(function, forceinline=False)


def inlined(function: Function) -> Function:
    """A kernel that is called once per agent, where passing its arrays would cost more than it."""
    return _compile(function, forceinline=True)


def has_compiled() -> bool:
    """Whether any kernel is in the cache."""
    return any(Path(_cache_for_sources()).rglob("*.nbc"))


def _compile(function: Function, **options: bool) -> Function:
    # Numba notices a change to a function's own file only, not to the kernels it calls, so
    # the cache lives in a folder named after all of them.
    default, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_for_sources()
    try:
        # Without the runtime there is no reference counting, which costs more than small kernels.
        compiler = numba.njit(cache=True, error_model="numpy", _nrt=False, **options)
        return cast(Function, compiler(function))
    finally:
        numba.config.CACHE_DIR = default


@functools.cache
def _cache_for_sources() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if b"@kernel" in source or b"numba" in source or path.name in _CONSTANTS:
            digest.update(source)
    return str(cache_folder() / "compiled" / digest.hexdigest()[:16])
