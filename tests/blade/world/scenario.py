"""One world, driven by hand."""

import numpy as np

from forge.blade.world import World, WorldConfig
from forge.blade.world.maps import parse_map

MEADOW = "\n".join(["." * 20] * 20)


class Scenario:
    def __init__(self, text=MEADOW, **settings):
        self.world = World(WorldConfig(**{"border": 0, "regrowth": 0, **settings}), range(1))
        self.world.reset([parse_map(text, "scenario")])

    def tick(self, orders=(), births=()):
        """`orders` is `{slot: (move, style, target)}`, and `births` `(member, row, column)`s."""
        slots = self.world.config.agents
        table = np.column_stack([np.zeros((slots, 2), int), np.arange(slots)])
        for slot, order in dict(orders).items():
            table[slot] = order
        return self.world.force(table[None], np.array(births, int).reshape(1, -1, 3))

    def place(self, *positions, **fields):
        """Agents of members 0, 1, ... in the first slots, with `fields` set by hand."""
        self.tick(births=[(member, *position) for member, position in enumerate(positions)])
        for name, value in fields.items():
            self.agents[name][: len(positions)] = value
        return self

    @property
    def agents(self):
        return self.world.state.agents[0]

    def read(self, slot, *names):
        return tuple(int(self.agents[name][slot]) for name in names)

    def observe(self, slot):
        return {name: rows[0] for name, rows in self.world.observe(np.array([slot])).items()}
