"""Reading what a vector environment says of itself, and of each of its worlds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from forge.blade.adapters.masks import INFO_KEYS
from forge.blade.adapters.nesting import row_of
from forge.core.errors import InputError

FINAL_OBSERVATION, FINAL_INFO = "final_obs", "final_info"


def autoreset_mode(env: Any) -> AutoresetMode:
    """Gymnasium guesses if it is not given, but a wrong guess would mix up episodes unnoticed."""
    mode = env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InputError(
            f'A vector environment says when it resets in metadata["autoreset_mode"], which is '
            f"{mode!r} in {type(env.unwrapped).__name__}. Set it to a "
            "gymnasium.vector.AutoresetMode: NEXT_STEP, SAME_STEP or DISABLED."
        ) from None


def by_key(infos: Any) -> Any:
    """Gymnasium's usual form, also of a list with an info for each world."""
    if not isinstance(infos, list):
        return infos
    joined: dict[str, Any] = {}
    for key in (*INFO_KEYS, FINAL_OBSERVATION, FINAL_INFO):
        values = np.empty(len(infos), object)
        for world, info in enumerate(infos):
            values[world] = info.get(key)
        if (given := np.array([value is not None for value in values])).any():
            joined |= {key: values, f"_{key}": given}
    return joined


def entry(infos: Any, key: str, world: int) -> Any:
    """One world's, or `None`."""
    if not infos or infos.get(key) is None or (f"_{key}" in infos and not infos[f"_{key}"][world]):
        return None
    return row_of(infos[key], world)


def final_info(infos: Any, world: int) -> Any:
    """What Forge reads of the info that came with a world's last observation."""
    if isinstance(last := infos.get(FINAL_INFO), Mapping):
        return {key: entry(last, key, world) for key in INFO_KEYS}
    return entry(infos, FINAL_INFO, world)
