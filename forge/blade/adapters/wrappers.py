"""Finding what an environment offers behind its wrappers, and in a vector environment's copies."""

from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

SCRIPTS = "scripted_agents"


def layers(env: Any) -> Iterator[Any]:
    """Its wrappers, from the outermost, and then the environment inside them."""
    core = getattr(env, "unwrapped", env)
    while env is not core and env is not None:
        yield env
        env = getattr(env, "__dict__", {}).get("env")
    yield core


def attribute(env: Any, name: str) -> Any:
    """From the outermost of its `layers` that has it, or `None`."""
    found = (getattr(layer, name, None) for layer in layers(env))
    return next((value for value in found if value is not None), None)


def copies_have(env: Any, name: str) -> bool:
    """Whether `env` is a vector of single environments that all have an attribute."""
    core = getattr(env, "unwrapped", env)
    if isinstance(core, SyncVectorEnv):
        return all(attribute(copy, name) is not None for copy in core.envs)
    return isinstance(core, AsyncVectorEnv) and all(core.call("has_wrapper_attr", name))


def scripts_of(env: Any) -> Mapping[str, Any]:
    """Its `scripted_agents`, or those of its first copy."""
    scripts = attribute(env, SCRIPTS)
    if scripts is None and copies_have(env, SCRIPTS):
        if isinstance(core := env.unwrapped, SyncVectorEnv):
            return scripts_of(core.envs[0])
        local = core.env_fns[0]()  # A process cannot send most functions.
        scripts = scripts_of(local)
        local.close()
    return scripts if isinstance(scripts, Mapping) else {}
