"""EnvPool, whose environments are written in C++."""

import difflib
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from forge.blade.adapters.lifecycle import close, opened
from forge.blade.adapters.wrappers import layers
from forge.core.errors import InputError

ENVPOOL = "envpool:"

BOOKKEEPING = ("env_id", "players", "elapsed_step")
"""Keys of its infos that only repeat a life's world and lifetime."""

_SET_BY_FORGE = ("num_envs", "seed", "env_seed", "batch_size")


def pool_maker(name: str, kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    if taken := [key for key in _SET_BY_FORGE if key in kwargs]:
        raise InputError(
            f"Forge sets EnvPool's {taken[0]} from run.worlds and run.seed. Take it out of "
            "env.kwargs."
        )
    return functools.partial(_make, name)


def _make(name: str, /, num_envs: int, seed: int, **kwargs: Any) -> Any:
    try:
        import envpool
    except ModuleNotFoundError as error:
        if error.name != "envpool":
            raise
        raise InputError(
            f"{ENVPOOL}{name} needs the extra `envpool`: in Forge's folder, pip install "
            '".[envpool]".'
        ) from None
    if name not in (names := envpool.list_all_envs()):
        nearest = ", ".join(difflib.get_close_matches(name, names, cutoff=0))
        raise InputError(f"EnvPool has no {name!r}. The nearest of its names are {nearest}.")
    # A worker has one core. EnvPool's own default is a thread for each that the machine has.
    options = {"num_threads": 1, **kwargs}
    env = envpool.make_gymnasium(name, num_envs=num_envs, seed=seed, **options)
    with warnings.catch_warnings():  # It builds its spaces once, from bounds of float64.
        warnings.filterwarnings("ignore", ".*precision lowered")
        _ = env.observation_space, env.action_space
    return env


def is_pool(env: Any) -> bool:
    return any(kind.__module__.startswith("envpool.") for kind in type(env.unwrapped).__mro__)


def reseeded(env: Any, seed: int) -> Any:
    """`env` with a new pool inside its wrappers, as EnvPool takes a seed only when it is made.

    Otherwise all workers and evaluations would play the same episodes.
    """
    *wrappers, old = layers(env)
    kind = type(old.spec)
    pool = type(old)(kind(kind.gen_config(**old.config | {"seed": seed, "env_seed": []})))
    vars(pool).update({k: v for k, v in vars(old).items() if k.startswith("_render")})
    if wrappers:
        wrappers[-1].env = pool
        return env
    close(env)
    return opened(lambda: pool)


def check_pool(env: Any) -> None:
    config = env.unwrapped.config
    if config["max_num_players"] > 1:
        raise InputError(
            "This EnvPool environment has several players. Forge takes those with one."
        )
    if config["batch_size"] not in (0, config["num_envs"]):
        raise InputError(
            "Forge steps all of an EnvPool's worlds at once. Leave out its batch_size."
        )
