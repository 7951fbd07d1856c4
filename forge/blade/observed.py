"""What watching a population yields: arrays that `trinity` computes and `embyr` draws."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forge.blade import palette
from forge.blade.env import CAUSES, NOBODY, Columns

MATERIAL_NAMES = ("lava", "water", "grass", "scrub", "forest", "stone")
STYLE_NAMES = ("melee", "ranged", "mage")
ALIVE = NOBODY
"""The `cause` of a life that had not ended."""
FIELD = "field-"
"""What a variant's field has before its name in a recording, so that it clashes with nothing."""


class Legend(NamedTuple):
    """The names that a world's numeric codes index, such as those of its materials."""

    materials: tuple[str, ...]
    colours: tuple[str, ...]
    styles: tuple[str, ...]
    causes: tuple[str, ...]


STOCK = Legend(MATERIAL_NAMES, palette.MATERIALS, STYLE_NAMES, CAUSES)


@dataclass(frozen=True, repr=False)
class Survey:
    """What `forge.survey` returns: what P members did in W survival worlds, and their values."""

    members: int
    ticks: int
    terrain: np.ndarray
    """`[W, rows, columns]`: indices into `legend.materials`, before play."""
    walkable: np.ndarray
    """`[W, rows, columns]`: whether an agent can live on the tile."""
    lives: Columns
    """A row for each life: its `world`, `member`, and `cause` of death or `ALIVE`."""
    visits: Columns
    """A row for each tile that a life stood on: `life`, `row`, `column` and `ticks`."""
    attacks: np.ndarray | None
    """`[P, styles, side, side]`: attacks, by the target's offset. `None` without combat."""
    sightings: np.ndarray | None
    """`[P, side, side]`: how often another agent was seen at each of those offsets."""
    values: np.ndarray | None
    """`[up to 32 members, rows, columns]`: the value of a lone agent on each tile of world 0.

    It is NaN where the tile is not walkable, and `None` where no value was learned.
    """
    neighbour_values: np.ndarray | None
    """`[P, 2, view, view]`: the value added by another member's agent (0) or kin (1), by offset."""
    legend: Legend = STOCK

    def __repr__(self) -> str:
        return f"Survey(members={self.members}, worlds={len(self.terrain)}, ticks={self.ticks})"


@dataclass(frozen=True, repr=False)
class Recording:
    """One world, tick by tick. A frame is what stood when the agents chose their actions."""

    members: int
    ticks: int
    first_tick: int
    """The world's age at frame 0."""
    full: dict[str, int]
    """The most `health`, `food` and `water` that an agent can have, and of each field."""
    terrain: np.ndarray
    """`[rows, columns]` at frame 0."""
    changes: Columns
    """A tile that differs from the frame before: `frame`, `row`, `column`, `material`."""
    lives: Columns
    """`member`; `first` frame, and `age` in it; `frames`; `cause`; and at the life's end, `row`,
    `column`, `food` and `water`."""
    states: Columns
    """Each life's frames in turn: `row`, `column`, `freeze`, `value`, and all in `full`."""
    attacks: Columns
    """Those made after each `frame`, in order of frame: `attacker`, `target` (lives), `style`."""
    values: np.ndarray | None
    """As in `Survey`."""
    legend: Legend = STOCK
    marked: tuple[str, ...] = ()
    """The fields in `states` that are 0 at birth and rise above it, which marks the agent."""
    noun: str = "member"
    numbers: tuple[int, ...] = ()
    """What each member is called, if it is an elite or a point of a front: its cell or number."""

    def number_of(self, member: int) -> int:
        return self.numbers[member] if self.numbers else member
