"""The survival world, playing by a variant's rulebook as well as its own rules."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from forge.blade.env import NOBODY, Columns, Observations, Step
from forge.blade.variant import senses
from forge.blade.variant.rulebook import CompiledRules, Rulebook
from forge.blade.variant.views import COLUMNS, Arrays
from forge.blade.world import World, WorldConfig, tick
from forge.blade.world.layout import MATERIALS, TARGETS
from forge.blade.world.maps import depths
from forge.blade.world.senses import aim
from forge.blade.world.world import checked
from forge.core.errors import InputError, unknown
from forge.core.seeds import generator

_MOST_FREEZE = np.iinfo(np.int16).max  # It is observed.


class VariantWorld(World):
    """A batch of a `Variant`'s worlds, as `God.env` and in `Sword.reward`. It is a `World`."""

    def __init__(
        self, book: Rulebook, config: WorldConfig, worlds: range, seed: int = 0, **options: Any
    ) -> None:
        self.survival_additions = additions = book.additions
        for action in additions.actions:
            if action.reach > config.view // 2:
                raise InputError(
                    f"The action {action.name} has a reach of {action.reach}, which goes beyond a "
                    f"world.view of {config.view}."
                )
        super().__init__(config, worlds, seed, **options)
        self._compiled, fields = CompiledRules(book), additions.fields
        self._names = additions.columns
        self._start = [field.start for field in fields] + [0] * len(additions.actions)
        self._observed = np.flatnonzero([field.observed for field in fields])
        actions = [(TARGETS.index(action.target), action.reach) for action in additions.actions]
        self._actions = np.array(actions, np.int64).reshape(-1, 2)
        self._deeds = np.full((*self._shape, 2), NOBODY, np.int32)
        self._stats = book.stats

    def stats(self) -> Mapping[str, object]:
        return self._stats(self) if self._stats else {}

    def field(self, name: str) -> np.ndarray:
        """Return each agent's field `name`, or its count of that action, as `[worlds, seats]`."""
        if name not in self._names:
            raise unknown("field", name, self._names)
        return self.added[..., self._names.index(name)].copy()

    def change_settings(self, changes: Mapping[str, Any]) -> None:
        super().change_settings(changes)
        if hasattr(self, "_arrays"):  # Not before the first reset.
            self._arrays: Arrays = self._arrays._replace(rules=self._rules)

    def _planted(self, tiles: np.ndarray, seed: int) -> np.ndarray:
        tiles, inland = tiles.copy(), depths(tiles) > self.config.border
        for code, material in enumerate(self.survival_additions.materials, len(MATERIALS)):
            if code not in tiles:  # A map file may say where it is.
                drawn = generator(seed, "material", code).random(tiles.shape) < material.share
                tiles[drawn & inland & (tiles == material.replaces)] = code
        return tiles

    def _allocate(self, maps: Sequence[np.ndarray], rings: Sequence[np.ndarray]) -> None:
        super()._allocate(maps, rings)
        state, config, additions = self.state, self.config, self.survival_additions
        self.added[:] = self._start
        limits = {"health": config.health, "food": config.food, "water": config.water}
        most = [(limits | {"freeze": _MOST_FREEZE}).get(name, 0) for name in COLUMNS]
        self._arrays = Arrays(
            clocks=state.clocks,
            tiles=state.tiles,
            scrub=state.scrub,
            order=state.order,
            agents=state.agents.view(np.int32).reshape(*self._shape, -1),
            added=self.added,
            deeds=self._deeds,
            most=np.array(most + [field.most for field in additions.fields], np.int32),
            fault=np.zeros(2, np.int64),
            rules=self._rules,
            materials=additions.material_count,
        )

    def _sense(self, rows: np.ndarray, out: Observations) -> None:
        super()._sense(rows, out)
        parts = self.added, self._observed, self._actions
        senses.observe(self.state, *parts, rows, out["agents"], out["targets"])

    def _play(self, actions: np.ndarray, births: np.ndarray) -> None:
        actions, first = actions.copy(), len(self.survival_additions.fields)
        senses.aim(self.state, self._actions, first, actions, self._deeds)
        aim(self.state, self._rules, actions, self._orders)
        self._tick(self._orders, births)
        self._look_around()

    def force(self, orders: np.ndarray, births: np.ndarray) -> Step:
        self._deeds[:] = NOBODY
        return super().force(orders, births)

    def _tick(self, orders: np.ndarray, births: np.ndarray) -> None:
        # The last tick's dead have been logged, and an empty slot holds what a newborn has.
        self._by_slot()[np.flatnonzero(self.state.died)] = self._start
        tick.act(self.state, self._rules, orders)
        self._compiled.run(self._arrays)
        tick.finish(self.state, self._rules, births)

    def _by_slot(self) -> np.ndarray:
        return self.added.reshape(self.member.size, len(self._names))

    def ended_lives(self) -> Columns:
        added = self._by_slot()[np.flatnonzero(self.state.died)]
        return super().ended_lives() | dict(zip(self._names, added.T, strict=True))

    def _saved(self, world: int) -> dict[str, Any]:
        """Rules may have changed the tiles that the ring was found from."""
        saved = super()._saved(world)
        ring = self.state.ring[world, : self.state.clocks["ring_tiles"][world]]
        return saved | {"added": self.added[world, saved["agents"][:, 0]], "ring": ring.copy()}

    def _saved_ring(self, saved: dict[str, Any]) -> np.ndarray:
        ring = saved["ring"]
        return checked("the saved ring", ring, (len(ring), 2), 0, saved["tiles"].shape)

    def _restore(self, world: int, saved: dict[str, Any]) -> None:
        super()._restore(world, saved)
        self.added[world, saved["agents"][:, 0]] = saved["added"]
