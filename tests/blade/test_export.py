import functools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import forge
from forge import InputError
from forge.blade.export import parallel_env
from tests.toys import train_toy

SMALL = {"size": 32, "border": 4, "agents": 16, "combat": True}


def test_gymnasiums_checks_pass():
    check_env(gymnasium.make("forge/Survival-v0", render_mode="rgb_array", **SMALL).unwrapped)


def test_pettingzoos_checks_pass():
    checks = pytest.importorskip("pettingzoo.test")
    checks.parallel_api_test(parallel_env(max_cycles=100, **SMALL), num_cycles=120)
    checks.parallel_seed_test(functools.partial(parallel_env, **SMALL), num_cycles=100)


def test_a_life_ends_as_the_rules_say_and_the_next_begins():
    env = gymnasium.make("forge/Survival-v0", others="still", water_gain=0, food_gain=0, **SMALL)
    for seed in (0, None, None):
        observation, _ = env.reset(seed=seed)
        steps = [env.step(np.array([0, 0])) for _ in range(35)]
        assert [step[1:3] for step in steps] == [(0, False)] * 34 + [(-1, True)]
        assert all(env.observation_space.contains(seen) for seen, *_ in [(observation,), *steps])
    with pytest.raises(InputError, match="No life is under way"):
        env.step(np.array([0, 0]))


def test_each_life_has_a_name_and_quotas_hold():
    pytest.importorskip("pettingzoo")
    env = parallel_env(members=2, max_cycles=80, render_mode="rgb_array", **SMALL)
    first, _ = env.reset(seed=1)
    assert list(first) == ["member0_0", "member1_1"]
    before, ends, most = env.render(), [], 0
    while env.agents:
        most = max(most, sum(name.startswith("member0") for name in env.agents))
        _, rewards, died, cut_short, _ = env.step({})
        ends += [name for name in died if died[name] or cut_short[name]]
        assert rewards == {name: -float(dead) for name, dead in died.items()}
    assert most == 8 and len(ends) == len(set(ends)) > 16
    assert before.shape == (192, 192, 3) and (before != env.render()).any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"agent": 3}, "Did you mean 'agents'"), ({"others": "forger"}, "Did you mean 'forager'")],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        gymnasium.make("forge/Survival-v0", **settings)


def test_a_missing_pettingzoo_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    monkeypatch.delitem(sys.modules, "forge.blade.export.parallel", raising=False)
    with pytest.raises(InputError, match="missing.*pettingzoo"):
        parallel_env()


def test_a_trained_member_plays_the_exported_world(unbroken):
    env = gymnasium.make("forge/Survival-v0", view=7, **SMALL)
    policy, (observation, info) = forge.load_policy(unbroken, member=2), env.reset(seed=0)
    for _ in range(20):
        assert env.action_space.contains(action := policy(observation))
        assert info["action_mask"][1][action[1]]


def test_forge_trains_on_its_own_export_by_team(tmp_path):
    pytest.importorskip("pettingzoo")
    settings = {"env.kwargs": {"members": 2, **SMALL}, "env.assign": "team", "run.worlds": 1}
    run = train_toy(tmp_path, "forge.blade.export:parallel_env", 8, settings)
    assert set(run.lives.member) == {0, 1} and set(run.lives.reward) == {-1}


@pytest.mark.slow
def test_stable_baselines3_trains_on_it_unchanged():
    from stable_baselines3 import PPO

    model = PPO("MultiInputPolicy", gymnasium.make("forge/Survival-v0"), n_steps=512, seed=0)
    before = model.policy.parameters_to_vector()
    model.learn(1024)
    assert len(model.ep_info_buffer) > 10 and {life["r"] for life in model.ep_info_buffer} == {-1}
    assert (model.policy.parameters_to_vector() != before).any()
