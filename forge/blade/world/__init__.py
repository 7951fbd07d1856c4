"""The survival world of Neural MMO v1.0."""

from forge.blade.world.config import WorldConfig
from forge.blade.world.maps import read_map
from forge.blade.world.world import World

__all__ = ["World", "WorldConfig", "read_map"]
