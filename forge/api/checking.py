"""Trying your own environment and network."""

from collections.abc import Mapping
from typing import Any

from forge.api.arguments import BySpecies, OwnCode, count
from forge.api.changes import Changes
from forge.core.errors import InputError

_TICKS = 1000


def check(
    env: OwnCode,
    *,
    network: BySpecies = None,
    algo: BySpecies = None,
    ticks: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Test an environment before you train in it.

    Forge plays it with random actions, saves and restores it, and tries a network on its spaces.
    A fault raises an `InputError`. Otherwise the result is a dict that describes the environment,
    with a list of `warnings`.

    Args:
        env: The environment, as for `train`.
        network: Your network, as for `train`.
        algo: Your subclass of `Learner`, as for `train`.
        ticks: How many ticks to play. The default is 1,000.
        settings: Changes to the settings, such as `env.kwargs`.
    """
    changes, ticks = Changes.among(locals()), count("ticks", ticks) or _TICKS
    from forge.blade.info import RANDOM
    from forge.trinity.inspection import checkup
    from forge.trinity.species.populations import populations
    from forge.trinity.species.settings import settled
    from forge.trinity.task.basis import Basis

    if (config := changes.applied_to(changes.recipe_config(None))).env.dimensions:
        raise InputError("forge check is for environments. forge optimise checks a function.")
    if "" in (each := populations(settled(config))):
        return checkup.check(config, ticks)
    results = {
        name: checkup.check(own.with_code(basis=Basis(others=dict.fromkeys(each, RANDOM))), ticks)
        for name, own in each.items()
    }
    warnings = [f"{name}: {line}" for name, own in results.items() for line in own.pop("warnings")]
    return {"species": results, "warnings": warnings}
