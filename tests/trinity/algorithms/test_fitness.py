"""How a generation's fitness is gathered, and the linear policy."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import forge
from forge import InputError
from forge.trinity import Search
from tests.helpers import assert_same_run, resume, saved, train_small
from tests.toys import Cue, Noise, Teams, train_toy


class Lottery(gymnasium.Env):
    """Pays its seed, and then 1 in each of two more steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.rewards = [1.0, 1.0, float(seed or 0)]
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.rewards.pop(), not self.rewards, False, {}


class Still(Search):
    def ask(self):
        return self.net.model

    def tell(self, rows, fitness):
        self.pantheon.quill.row["fitness"] = fitness


def fitness_of(run):
    return run.updates.filter(like="fitness_").iloc[0].tolist()


def seeds_played(folder, **settings):
    """`[updates, members, episodes]`."""
    settings = {"NPOP": 3, "run.worlds": 6, "run.workers": 2, "algo": {"episodes": 2, **settings}}
    run = train_toy(folder, Lottery, 2, settings, algo=Still, backend="inline")
    lives = run.lives.sort_values(["update", "member", "reward"])
    return (lives.reward.to_numpy(float) - 2).reshape(2, 3, 4)


def test_every_episode_has_its_own_seed_by_default(tmp_path):
    assert len(np.unique(seeds_played(tmp_path))) == 24


def test_common_seeds_differ_by_episode_and_generation_but_not_by_member(tmp_path):
    seeds = seeds_played(tmp_path, common_seeds=True)
    assert (seeds == seeds[:, :1]).all() and len(np.unique(seeds)) == 8


def test_a_fixed_seed_is_the_environments_own_in_every_generation(tmp_path):
    assert (seeds_played(tmp_path, fixed_seed=52) == [52, 53, 54, 55]).all()


def test_fitness_is_the_mean_return_less_the_alive_bonus(tmp_path):
    algo = {"episodes": 2, "fixed_seed": 10, "alive_bonus": 1}
    run = train_toy(tmp_path, Lottery, 1, {"algo": algo}, algo=Still)
    assert run.updates.score[0] == 13.5
    assert fitness_of(run) == [10.5, 10.5]


@pytest.mark.parametrize("env", [Noise, Teams])
def test_common_seeds_resume_exactly(tmp_path, env, caplog):
    settings = {"algo.common_seeds": True, "algo.episodes": 2}
    whole = train_toy(tmp_path / "whole", env, 3, settings, algo="ga")
    train_toy(tmp_path / "parts", env, 2, settings, algo="ga")
    resume(tmp_path / "parts", updates=3, env=env)
    assert_same_run(tmp_path / "parts", whole.path)
    assert "not an exact" not in caplog.text


def vector_of_copies(num_envs):
    return gymnasium.vector.SyncVectorEnv([Noise] * num_envs)


def test_a_strategy_does_not_choose_common_seeds_for_a_vector_of_copies(tmp_path):
    run = train_toy(tmp_path, vector_of_copies, 1, {"NPOP": 4}, algo="cmaes")
    assert run.updates.score.notna().all()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (vector_of_copies, {"algo.common_seeds": True}, "are seeded together"),
        ("gym:CartPole-v1", {"algo.common_seeds": True}, "env.vector=false"),
        ("survival", {"algo.fixed_seed": 0}, "algo.fixed_seed needs a CompiledEnv"),
        (Noise, {"algo.common_seeds": True, "NPOP": 3}, "multiple of NPOP"),
        (Noise, {"network.critic": False, "algo.name": "ppo"}, "network.critic"),
        (Noise, {"network.linear": True, "network.id": "tests.toys:Own"}, "default network"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, env, settings, message):
    with pytest.raises(InputError, match=message):
        train_toy(tmp_path / "run", env, 1, {"algo.name": "ga"} | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("compiled", [True, False])
def test_the_linear_policy_is_one_matrix(tmp_path, compiled):
    network = {"linear": True, "critic": False, "compiled": compiled}
    settings = {"network": network, "env.normalize_observations": False, "algo.greedy": True}
    assert not saved(train_toy(tmp_path / "0", Cue, 0, settings, algo=Still).path)["params"].any()

    weights = [[1, 0, 0, 1], [0, 1, 1, 0]]
    run = train_toy(tmp_path / "1", Cue, 1, settings, algo=Still, weights=weights)
    assert fitness_of(run) == [1, 0]
    assert forge.load_policy(run.path, greedy=True)(np.array([0, 9], np.uint8)) == 1


def test_ppo_takes_a_linear_policy_in_the_survival_world(tmp_path):
    run = train_small(tmp_path, 1, network__linear=True, network__compiled=False)
    assert list(saved(run.path)["about"]["parameters"]) == [
        f"network.{name}" for name in ("actor.weight", "critic.weight", "critic.bias")
    ]
