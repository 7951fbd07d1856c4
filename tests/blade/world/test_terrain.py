import numpy as np
import pytest

from forge.blade.world import World, WorldConfig, terrain
from forge.blade.world import layout as L


def maps(worlds, seed=0, **options):
    world = World(WorldConfig(), worlds, seed, **options)
    world.reset()
    return world.tiles


def test_terrain_has_the_statistics_of_v1():
    inner = maps(range(128))[:, 10:70, 10:70]
    published = {L.WATER: (0.076, 0.013), L.GRASS: (0.447, 0.025)}
    published |= {L.FOREST: (0.286, 0.011), L.STONE: (0.191, 0.032)}
    for material, (mean, deviation) in published.items():
        shares = (inner == material).mean((1, 2))
        assert shares.mean() == pytest.approx(mean, abs=deviation)
        assert shares.std() == pytest.approx(deviation, rel=0.5)
    assert (inner[:, 1:] == inner[:, :-1]).mean() == pytest.approx(0.49, abs=0.01)


def test_terrain_lies_in_a_ring_of_grass_in_lava():
    (tiles,) = maps(range(1))
    assert tiles.shape == (80, 80)
    assert np.count_nonzero(tiles == L.LAVA) == 80**2 - 62**2
    assert (tiles[[9, 70], 9:71] == L.GRASS).all() and (tiles[9:71, [9, 70]] == L.GRASS).all()


def test_a_map_depends_on_the_seed_and_the_worlds_number_alone():
    assert np.array_equal(maps(range(4))[2:], maps(range(2, 4)))
    every = [*maps(range(4)), *maps(range(4), seed=1), *maps(range(4), held_out=True)]
    assert len({tiles.tobytes() for tiles in every}) == 12


def test_the_cache_is_used_and_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("FORGE_CACHE", str(tmp_path))
    first = terrain.terrain(WorldConfig(), 5)
    (cached,) = (tmp_path / "maps").iterdir()
    cached.write_bytes(b"rubbish")
    assert np.array_equal(terrain.terrain(WorldConfig(), 5), first)
    assert not np.array_equal(terrain.terrain(WorldConfig(water_below=0.5), 5), first)
    monkeypatch.setattr(terrain, "generate", None)
    assert np.array_equal(terrain.terrain(WorldConfig(), 5), first)
