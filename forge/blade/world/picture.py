"""A world as an image."""

import colorsys

import numpy as np

from forge.blade.env import NOBODY
from forge.blade.world.world import World

TILE_COLOURS = np.array(  # In the order of `MATERIALS`.
    [(150, 45, 20), (55, 105, 190), (150, 190, 110), (170, 160, 100), (40, 110, 55), (115,) * 3],
    np.uint8,
)
_PIXELS = 6
_GOLDEN = 0.618034  # Steps of this share of the colour wheel keep any number of hues apart.


def picture(world: World, index: int) -> np.ndarray:
    """`[rows, columns, 3]` bytes: the map, and each agent as a square in its member's colour."""
    image = TILE_COLOURS[world.tiles[index]].repeat(_PIXELS, 0).repeat(_PIXELS, 1)
    for agent in world.state.agents[index][world.state.member[index] != NOBODY]:
        top, left = agent["row"] * _PIXELS, agent["column"] * _PIXELS
        square = image[top : top + _PIXELS, left : left + _PIXELS]
        square[:] = 0
        square[1:-1, 1:-1] = colorsys.hsv_to_rgb(agent["member"] * _GOLDEN % 1, 0.7, 255)
    return image
