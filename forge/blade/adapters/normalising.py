"""Wrappers that normalise by running statistics, such as `NormalizeObservation`.

Left alone, each copy of such an environment would have statistics of its own, and an evaluation
would begin with none. So they are measured once, saved with the run, and fixed in every copy.
"""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from forge.blade.adapters.base import Adapter
from forge.blade.adapters.spaces import Spaces
from forge.blade.adapters.wrappers import copies_have, layers
from forge.blade.env import MASK, NOBODY
from forge.core.errors import InputError

Statistics = dict[str, dict[str, np.ndarray]]
"""A `mean` and a `var` for each wrapper. `obs_rms.0` is the outermost one for observations."""

MEASURED_STEPS = 2000
OF_OBSERVATIONS = "obs_rms"
_ATTRIBUTES = (OF_OBSERVATIONS, "return_rms", "ret_rms")  # In Gymnasium and Stable-Baselines3


class FixedStatistics:
    """Takes the place of a wrapper's `RunningMeanStd`."""

    count = MEASURED_STEPS

    def __init__(self, mean: np.ndarray, var: np.ndarray) -> None:
        self.mean, self.var = np.array(mean), np.array(var)

    def update(self, values: Any) -> None:
        """They stay as they are."""


def running_statistics(env: Any) -> dict[str, Any]:
    """The wrappers' own objects. In a vector environment, those of the first copy stand for all."""
    found: dict[str, Any] = {}
    for key, owner, name in _places(env):
        remote = isinstance(owner, AsyncVectorEnv)
        found.setdefault(key, owner.get_attr(name)[0] if remote else getattr(owner, name))
    return {key: own for key, own in found.items() if _is_statistics(own)}


def fix_statistics(env: Any, statistics: Statistics) -> None:
    if statistics:
        _replace(env, {key: FixedStatistics(**own) for key, own in statistics.items()})


def restore_wrappers(env: Any, statistics: Statistics) -> None:
    """`fix_statistics` for an environment that the user has made."""
    check_has_wrappers(running_statistics(env), statistics)
    fix_statistics(env, statistics)


def of_observations(statistics: Mapping[str, Any]) -> set[str]:
    return {key for key in statistics if key.startswith(OF_OBSERVATIONS)}


def check_has_wrappers(present: Mapping[str, Any], trained: Statistics) -> None:
    if of_observations(trained) - present.keys():
        raise InputError(
            "The policy was trained behind a NormalizeObservation wrapper, which this environment "
            "lacks, so its observations would mean something else. Wrap it as in training."
        )


def measure(adapter: Adapter, env: Any, spaces: Spaces) -> Statistics:
    """Let the wrappers of `env`, the one world of `adapter`, see some random play.

    Those that do not adapt, because the user has fixed them, are left out.
    """
    before = running_statistics(env)
    for own in before.values():
        if own.count < 1:  # A new wrapper's mean of 0 would distort readings that are far from it.
            own.mean, own.count = np.asarray(own.mean, float), 0
    counts = {key: own.count for key, own in before.items()}
    _replace(env, before)
    rng, slots = np.random.default_rng(0), np.arange(len(adapter.member))
    adapter.reset()
    for _ in range(MEASURED_STEPS):
        adapter.member[list(adapter.arrivals())] = 0
        actions = spaces.legal_actions(adapter.observe(slots)[MASK], rng)
        adapter.step(actions, np.full((1, 0), NOBODY))
    # What never varied is left unscaled, or its first change would be blown up 10,000 times.
    return {
        key: {"mean": np.array(own.mean, float), "var": np.where(own.var > 0, own.var, 1.0)}
        for key, own in running_statistics(env).items()
        if own.count != counts[key]
    }


def _replace(env: Any, objects: Mapping[str, Any]) -> None:
    for key, owner, name in _places(env):
        if key in objects and isinstance(owner, AsyncVectorEnv):
            owner.set_attr(name, objects[key])
        elif key in objects:
            setattr(owner, name, objects[key])


def _places(env: Any, outside: Mapping[str, int] = {}) -> Iterator[tuple[str, Any, str]]:
    """The key of each wrapper's statistics, the object that holds them, and their name in it."""
    counts = collections.Counter(outside)
    for layer in layers(env):
        remote = isinstance(layer, AsyncVectorEnv)
        for name in _ATTRIBUTES:
            if copies_have(layer, name) if remote else name in getattr(layer, "__dict__", ()):
                yield f"{name}.{counts[name]}", layer, name
                counts[name] += 1
        for copy in layer.envs if isinstance(layer, SyncVectorEnv) else ():
            yield from _places(copy, counts)


def _is_statistics(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("mean", "var", "count", "update"))
