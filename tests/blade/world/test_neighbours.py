import numpy as np
import pytest

from forge.blade.world import World, WorldConfig
from tests.blade.world.test_invariants import play


@pytest.mark.parametrize(
    ("agents", "view", "agents_seen"), [(5, 3, 2), (64, 7, 12), (65, 15, 12), (300, 9, 100)]
)
def test_each_agent_sees_the_nearest_that_a_plain_search_finds(agents, view, agents_seen):
    sizes = {"agents": agents, "births": agents, "view": view, "agents_seen": agents_seen}
    world, rng = World(WorldConfig(size=20, border=0, **sizes), range(2)), np.random.default_rng(0)
    world.reset()
    for _ in range(12):
        play(world, rng)
    state = world.state
    for index, clock in enumerate(state.clocks):
        living = state.order[index, : clock["living"]]
        rows, columns = (state.agents[index, living][name] for name in ("row", "column"))
        assert len(living) > agents // 2
        for slot, row, column in zip(living, rows, columns, strict=True):
            distances = np.maximum(abs(rows - row), abs(columns - column))
            order = np.lexsort((rows, distances, living != slot))  # Ties go by row, then by age.
            nearest = living[order][distances[order] <= view // 2].tolist()
            assert state.seen[index, slot].tolist() == (nearest + [-1] * agents_seen)[:agents_seen]


@pytest.mark.parametrize("view", [3, 7, 9, 15, 17])
def test_a_view_of_any_size_is_the_map_around_the_agent(view):
    config = WorldConfig(size=12, border=0, view=view, births=40)
    world, rng = World(config, range(2)), np.random.default_rng(0)
    world.reset()
    play(world, rng)
    slots = rng.permutation(np.flatnonzero(world.member >= 0))
    for slot, tiles in zip(slots, world.observe(slots)["tiles"], strict=True):
        index, agent = slot // world.seats, world.state.agents.reshape(-1)[slot]
        around = world.state.tiles[index, agent["row"] :, agent["column"] :][:view, :view]
        assert np.array_equal(tiles, around)
