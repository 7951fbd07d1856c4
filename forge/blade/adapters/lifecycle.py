"""Making and closing the user's environments, and what goes wrong in doing so."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from forge.blade.adapters.base import Adapter
from forge.core.errors import ForgeError, InputError
from forge.core.extras import require

logger = logging.getLogger(__name__)


class Adapted:
    """Gives the user's `env` the interface of a PettingZoo parallel environment."""

    env: Any


class _Open(NamedTuple):
    env: Any
    core: Any  # Its innermost object when it was made. A wrapper may swap that later.
    thread: int


_open: dict[int, _Open] = {}
"""What has been made and not yet closed, by its id."""
_cores: set[int] = set()


def opened(make: Callable[[], Any]) -> Any:
    """A new environment, which the caller must `close`."""
    try:
        with no_exit():
            env = make()
    except Exception as error:
        if _open:
            error.add_note(
                f"This process had {len(_open)} other environments open. If yours allows one at a "
                "time, give each worker process one world (run.worlds equal to run.workers)."
            )
        raise
    if id(core := getattr(env, "unwrapped", env)) in _cores or id(env) in _open:
        raise InputError(
            f"The environment's maker returned the same {type(core).__name__} object twice, so "
            "several worlds would step it. It must make a new one at each call."
        )
    _open[id(env)] = _Open(env, core, threading.get_ident())
    _cores.add(id(core))
    return env


def close(env: Any) -> None:
    """Once only. A failure is no reason to leave others open, or to lose a result."""
    env = env.env if isinstance(env, Adapted) else env
    if not isinstance(env, Adapter):
        if (entry := _open.pop(id(env), None)) is None:
            return
        _cores.discard(id(entry.core))
    try:
        if hasattr(env, "close"):
            env.close()
    except (Exception, SystemExit) as error:
        logger.warning("An environment could not be closed: %r", error)
        if isinstance(core := getattr(env, "unwrapped", None), AsyncVectorEnv):
            _end_processes(core)


def _end_processes(env: AsyncVectorEnv) -> None:
    """Its `close` gives up at the first that has died."""
    env.closed = True
    for process in env.processes:
        process.kill()
        process.join()


@contextlib.contextmanager
def closed_on_failure() -> Iterator[None]:
    """Close what is opened in here, if that ends in an error."""
    before = set(_open)
    try:
        yield
    except BaseException:
        for key, (env, _, thread) in list(_open.items()):
            if key not in before and thread == threading.get_ident():
                close(env)
        raise


@contextlib.contextmanager
def no_exit() -> Iterator[None]:
    """Otherwise `sys.exit(0)` would pass for a run that has finished."""
    try:
        yield
    except SystemExit as error:
        raise ForgeError(
            f"The environment, or other code that plays it, called sys.exit({error.code!r})."
        ) from error


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    """The errors that mean a wrong name, a wrong argument or a missing package."""
    try:
        yield
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        if "mujoco" in str(error).lower():
            require("mujoco", "This environment", "mujoco", "imageio")
        raise InputError(f"The environment needs a package that is missing: {error}") from error
    except (TypeError, gymnasium.error.Error) as error:
        raise InputError(f"The environment could not {doing}: {error}") from error
