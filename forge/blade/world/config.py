"""Every number in the survival world's rules."""

from dataclasses import dataclass

from forge.core.errors import InputError
from forge.core.settings import Section, setting

_MOST = 10_000  # Observations are 16-bit.

CHANGEABLE_RULES = (
    *("regrowth", "food_gain", "water_gain", "food_use", "water_use", "heal_above", "healing"),
    *("starvation", "death_reward", "melee_damage", "ranged_damage", "mage_damage"),
)
"""Those that a running world can take, as no array and no network depends on them."""


@dataclass(frozen=True)
class WorldConfig(Section):
    section = "world"

    combat: bool = setting(False, "Let agents attack each other")
    agents: int = setting(
        128, "The most agents that are alive in a world at once", low=1, high=1_000_000
    )
    random_cap: bool = setting(
        False, "Give each world its own limit, drawn from 1 to `agents`, as Neural MMO v1.0 did"
    )
    births: int = setting(
        1, "The most agents that are born in a world in one tick", low=1, high=_MOST
    )
    view: int = setting(
        15, "The width of the square that an agent sees, in tiles. It must be odd", low=3, high=101
    )
    agents_seen: int = setting(
        12, "How many agents an agent sees and can target, itself included", low=2, high=256
    )

    maps: tuple[str, ...] = setting(
        (), "Map files, which the worlds use in turn. With none, terrain is generated"
    )
    size: int = setting(
        80, "The width of a map, in tiles. Training on map files sets it", low=3, high=_MOST
    )
    border: int = setting(
        9, "The width of the lava around a map. Agents are born just inside it", low=0
    )
    terrain_scale: float = setting(
        5.0, "The wavelength of the terrain's coarsest noise, in tiles", low=0.01
    )
    octaves: int = setting(8, "The number of octaves of ridge noise in the terrain", low=1, high=16)
    water_below: float = setting(0.3, "Terrain below this height is water", low=0, high=1)
    grass_below: float = setting(0.57, "Other terrain below this height is grass", low=0, high=1)
    forest_below: float = setting(
        0.715, "Other terrain below this height is forest. The rest is stone", low=0, high=1
    )
    regrowth: float = setting(
        0.025, "Probability per tick that scrub becomes forest", low=0, high=1
    )

    health: int = setting(10, "Health at birth, and its maximum", low=1, high=_MOST)
    food: int = setting(32, "Food at birth, and its maximum", low=1, high=_MOST)
    water: int = setting(32, "Water at birth, and its maximum", low=1, high=_MOST)
    food_gain: int = setting(5, "The food that an agent gets from a forest tile", low=0, high=_MOST)
    water_gain: int = setting(
        5, "The water that an agent gets in a tick beside water", low=0, high=_MOST
    )
    food_use: int = setting(1, "Food used per tick", low=0, high=_MOST)
    water_use: int = setting(1, "Water used per tick", low=0, high=_MOST)
    heal_above: int = setting(
        16, "An agent heals while its food and water are both above this", low=0
    )
    healing: int = setting(1, "Health gained per tick of healing", low=0, high=_MOST)
    starvation: int = setting(
        1, "Health lost per tick without food, and again without water", low=0, high=_MOST
    )
    death_reward: float = setting(
        -1.0, "The reward for dying. Every other tick's reward is 0", low=-1e6, high=1e6
    )

    melee_range: int = setting(1, "The reach of a melee attack, in tiles", low=0, high=_MOST)
    melee_damage: int = setting(10, "The damage of a melee attack", low=0, high=_MOST)
    ranged_range: int = setting(2, "The reach of a ranged attack, in tiles", low=0, high=_MOST)
    ranged_damage: int = setting(2, "The damage of a ranged attack", low=0, high=_MOST)
    mage_range: int = setting(3, "The reach of a mage attack, in tiles", low=0, high=_MOST)
    mage_damage: int = setting(1, "The damage of a mage attack", low=0, high=_MOST)
    freeze: int = setting(
        3,
        "The freeze that a mage attack gives its target. It falls by 1 each tick, and the "
        "target cannot move until it is 0",
        low=0,
        high=_MOST,
    )
    immune_age: int = setting(15, "An agent younger than this loses no health to attacks", low=0)

    on_device: bool = setting(False, "When training on a GPU, simulate the worlds there too")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.view % 2 == 0:
            raise InputError(f"world.view must be odd, to have a centre, not {self.view}.")
        if not self.maps and self.size < 2 * self.border + 3:
            raise InputError(
                f"world.size {self.size} leaves no terrain inside a world.border of "
                f"{self.border}; it must be at least {2 * self.border + 3}."
            )
        if not self.water_below <= self.grass_below <= self.forest_below:
            raise InputError("world.water_below, grass_below and forest_below must not decrease.")
        if self.combat and max(self.ranges) > self.view // 2:
            raise InputError(
                f"An attack range of {max(self.ranges)} reaches beyond a world.view of {self.view}."
            )

    @property
    def ranges(self) -> tuple[int, int, int]:
        return self.melee_range, self.ranged_range, self.mage_range

    @property
    def damages(self) -> tuple[int, int, int]:
        return self.melee_damage, self.ranged_damage, self.mage_damage
