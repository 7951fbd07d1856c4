import numpy as np
import pytest
import torch

import forge
from forge import InputError
from forge.blade.world import World
from forge.trinity import God, NaturalSelection, Sword, Trinity
from tests.helpers import saved, small_config, train_small


class Careful(Sword):
    """Members 1 and 2 stand still, and so outlive member 0, which walks into the lava."""

    def decide(self, observations, members):
        decision = super().decide(observations, members)
        decision.actions[members > 0] = 0
        return decision


def select(folder, updates, **changes):
    changes = {"run.worlds": 16, "selection.learner": "none", "selection.grace": 32, **changes}
    trinity = Trinity(sword=Careful)
    return train_small(folder, updates, trinity, recipe="forage-selection", **changes)


def test_births_follow_the_shares_and_respect_the_cap(tmp_path):
    config = small_config(tmp_path, run__worlds=400, world__agents=2)
    world = World(config.world, range(400), 0)
    god = NaturalSelection(config, None, world, np.random.default_rng(0))
    god.shares = np.array([0.75, 0, 0.25])
    world.reset()
    world.member.reshape(400, 2)[:100] = 1
    births = god.spawn()
    assert (births[:100] == -1).all()
    assert np.bincount(births[100:].ravel()) / 300 == pytest.approx(god.shares, abs=0.07)


def test_the_short_lived_get_fewer_births(tmp_path):
    lives = select(tmp_path, 30, selection__extinction=0).lives
    early, late = (lives.member[lives.birth.between(t, t + 30)] == 0 for t in (0, 170))
    assert early.mean() > 0.25 and late.mean() < 0.1


def test_one_that_dies_out_becomes_a_mutated_copy_of_one_that_thrives(tmp_path):
    run = select(tmp_path, 20, selection__sigma=0.01)
    last, weights = run.lineage.iloc[-1], saved(run)["params"]
    assert set(run.lineage.member[3:]) == {0} and last.origin == "mutation"
    assert (weights[0] - weights[last.parent]).std() == pytest.approx(0.01, rel=0.05)
    assert np.diff(run.lineage["update"][3:]).min(initial=4) >= 4
    assert min(forge.evaluate(run, ticks=60, trinity=Trinity(sword=Careful))["members"]) > 0


@pytest.mark.parametrize("learner", ["none", "pg", "ppo"])
def test_gradient_learning_is_on_or_off(tmp_path, learner):
    run = select(tmp_path, 2, **{"selection.learner": learner})
    start = saved(run, "snapshots/models-000000000")["params"]
    assert torch.equal(saved(run)["params"], start) == (learner == "none")


def test_an_own_god_must_be_of_its_kind(tmp_path):
    class Other(God):
        pass

    with pytest.raises(InputError, match="must subclass NaturalSelection"):
        train_small(tmp_path, 1, Trinity(god=Other), algo__name="selection")
