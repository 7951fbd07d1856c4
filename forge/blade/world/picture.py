"""A world as an image."""

import numpy as np

from forge.blade import palette
from forge.blade.env import NOBODY
from forge.blade.world.world import World

_TILES, _MEMBERS = palette.as_bytes(palette.MATERIALS), palette.as_bytes(palette.MEMBERS)
_PIXELS = 6


def picture(world: World, index: int) -> np.ndarray:
    """`[rows, columns, 3]` bytes: the map, and each agent as a square in its member's colour."""
    image = _TILES[world.tiles[index]].repeat(_PIXELS, 0).repeat(_PIXELS, 1)
    for agent in world.state.agents[index][world.state.member[index] != NOBODY]:
        top, left = agent["row"] * _PIXELS, agent["column"] * _PIXELS
        square = image[top : top + _PIXELS, left : left + _PIXELS]
        square[:] = 0
        square[1:-1, 1:-1] = _MEMBERS[agent["member"] % len(_MEMBERS)]
    return image
