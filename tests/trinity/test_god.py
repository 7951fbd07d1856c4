import numpy as np
import pytest

from forge.blade.world import World
from forge.trinity import Config, God


def make_god(**settings):
    config = Config(**settings)
    world = World(config.world, range(config.run.worlds))
    world.reset()
    return God(config, None, world, np.random.default_rng(0))


def test_a_birth_is_uniform_over_the_members_under_quota():
    god = make_god(NPOP=4, world={"agents": 16})
    god.env.state.member[:, :7] = [0, 0, 0, 0, 1, 1, 1]
    births = np.concatenate([god.spawn().ravel() for _ in range(100)])
    assert np.bincount(births) / len(births) == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.03)


def test_many_births_in_a_tick_keep_to_the_quotas():
    births = make_god(NPOP=2, world={"agents": 4, "births": 5}).spawn()
    assert (np.sort(births) == [-1, 0, 0, 1, 1]).all()


def test_random_caps_differ_by_world_and_are_kept_to():
    god = make_god(world={"agents": 16, "random_cap": True})
    for _ in range(20):
        god.env.step(np.zeros((len(god.env.member), 2), int), god.spawn())
    living = (god.env.state.member >= 0).sum(1)
    assert living.tolist() == god.caps.tolist()
    assert len(set(living)) > 8 and living.min() >= 1
