"""The user's own code, named as `module:name`."""

import functools
import importlib
import sys
from pathlib import Path
from typing import Any

from forge.core.errors import InputError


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
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except ModuleNotFoundError as error:
        raise InputError(f"The {role} {path} needs a package that is missing: {error}.") from None
    except (ImportError, AttributeError, TypeError) as error:
        raise InputError(f"The {role} {path} cannot be imported: {error}.") from None


def name_of(code: Any) -> str:
    """How a run records the code that it used."""
    while isinstance(code, functools.partial):
        code = code.func
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"
