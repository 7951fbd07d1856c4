"""The survival world for other libraries. Importing this registers `forge/Survival-v0`."""

from typing import Any

import gymnasium

from forge.core.errors import InputError

__all__ = ["parallel_env"]

gymnasium.register("forge/Survival-v0", f"{__name__}.single:SurvivalEnv", max_episode_steps=1000)


def parallel_env(**settings: Any) -> Any:
    """One world as a PettingZoo `ParallelEnv`; see `forge.blade.export.parallel`."""
    try:
        from forge.blade.export.parallel import SurvivalParallelEnv
    except ModuleNotFoundError as error:
        raise InputError(f"This needs a package that is missing: {error}.") from None
    return SurvivalParallelEnv(**settings)
