"""Importing large libraries quickly, and the user's own code by its `module:name`."""

import contextlib
import functools
import gc
import importlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forge.core.errors import InputError

_runs = itertools.count()
_followed: set[str] = set()


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For importing torch and Numba, which make many objects and next to no garbage.

    The collector would otherwise search those objects again and again, for a third of the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # A program that has frozen objects wants them to stay so.
            gc.freeze()
            gc.unfreeze()  # All are now in the oldest generation, which is seldom searched.
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def imports_frozen() -> Iterator[None]:
    """The first time, keep the garbage collector away from the objects that exist already.

    It has never seen those that were imported, so it would soon stop everything to search them.
    Later calls do nothing, as they would also keep the garbage of earlier runs alive.
    """
    if freezes := next(_runs) == 0 and not gc.get_freeze_count():
        gc.freeze()
    try:
        yield
    finally:
        if freezes:
            gc.unfreeze()


def follow(path: str, role: str) -> Any:
    """Import what `path` names. The working directory is searched last."""
    module, _, name = path.partition(":")
    if not (module and name):
        raise InputError(f"The {role} must be given as MODULE:NAME, not {path!r}.")
    if module.endswith(".py") and Path(module).is_file():
        meant = f"{Path(module).stem}:{name}"
        raise InputError(f"Name the {role} by its module, from that file's folder: {meant}.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except ModuleNotFoundError as error:
        raise InputError(f"The {role} {path} needs a package that is missing: {error}.") from None
    except (ImportError, AttributeError, TypeError) as error:
        raise InputError(f"The {role} {path} cannot be imported: {error}.") from None
    _followed.add(path)
    return found


def path_to(code: Any) -> str | None:
    """The `module:name` by which another program could import this very object, if there is one."""
    for path in (name_of(code), *sorted(_followed)):
        module, _, name = path.partition(":")
        with contextlib.suppress(KeyError, AttributeError):
            found = functools.reduce(getattr, name.split("."), sys.modules[module])
            if found is code and module != "__main__":
                return path
    return None


def name_of(code: Any) -> str:
    """How a run records the code that it used."""
    while isinstance(code, functools.partial):
        code = code.func
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"
