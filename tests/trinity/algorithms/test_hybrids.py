"""`cem-rl` and PGA-MAP-Elites: searches whose actors share TD3's critics and replay memory."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import forge
from forge import InputError
from forge.trinity import SAC, TD3
from forge.trinity.algorithms.cem_rl import CEMRL
from forge.trinity.algorithms.hybrid import Hybrid
from tests.pairs import compiled_toy
from tests.trinity.learners.test_fused_update import assert_same_runs, step_by_step

SMALL = {"NPOP": 4, "run.worlds": 4, "run.workers": 1, "network.hidden": 16}
SMALL |= {"own.warm_up": 8, "own.batch_size": 32, "optim.lr": 0.01}
PGA = {"map_elites.learner": "td3", "archive.measures": ["info_first"], "archive.low": [-1]}
HYBRIDS = {"cem-rl": SMALL, "map-elites": SMALL | PGA}


def train(folder, env, updates, settings, algo):
    options = {"env": env, "algo": algo, "settings": settings, "progress": False}
    return forge.train(run=folder, updates=updates, **options)


class Aim(gymnasium.Env):
    """Pays for an action near to half the observation, for 20 steps."""

    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.actions = []
        return self.look(), {}

    def look(self):
        self.seen = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.seen

    def step(self, action):
        reward = -abs(action - self.seen / 2).item()
        self.actions.append(action.item())
        return self.look(), reward, len(self.actions) == 20, False, {"first": self.actions[0]}


def spy(monkeypatch, kind, method, after):
    original = getattr(kind, method)

    def call(self, *arguments):
        before = {name: np.copy(own) for name, own in vars(self).items() if name in SPIED}
        result = original(self, *arguments)
        after(self, before, arguments, result)
        return result

    monkeypatch.setattr(kind, method, call)


SPIED = "centre", "least_variance", "lead"


def test_the_gaussian_is_refitted_as_by_the_authors(tmp_path, monkeypatch):
    floors = []

    def check(search, before, arguments, _):
        (rows, fitness), actor = arguments, search.is_actors
        best, second = rows[np.argsort(fitness)[:-3:-1]][:, actor].astype(float)
        first_weight = np.log(3) / (np.log(3) + np.log(3 / 2))
        weights, old = (first_weight, 1 - first_weight), before["centre"][actor]
        floors.append(0.95 * before["least_variance"] + 0.05 * 0.003**2)
        spread = weights[0] * (best - old) ** 2 + weights[1] * (second - old) ** 2
        variance = spread / 2 + floors[-1]
        np.testing.assert_allclose(search.centre[actor], weights[0] * best + weights[1] * second)
        np.testing.assert_allclose(search.variance[actor], variance)
        assert not search.variance[~actor].any() and (rows[:, ~actor] == search.lead[~actor]).all()

    spy(monkeypatch, CEMRL, "tell", check)
    train(tmp_path, Aim, 3, SMALL, algo="cem-rl")
    assert len(floors) == 3 and floors[0] == pytest.approx(0.95 * 0.03**2 + 0.05 * 0.003**2)


def test_half_of_the_samples_take_gradient_steps(tmp_path, monkeypatch):
    moved = []

    def note(search, before, _, rows):
        moved.append((np.abs(rows - before["centre"])[:, search.is_actors].max(1) > 1e-4).tolist())

    spy(monkeypatch, CEMRL, "ask", note)
    run = train(
        tmp_path, Aim, 2, SMALL | {"cem_rl.sigma": 1e-9, "cem_rl.final_sigma": 0}, algo="cem-rl"
    )
    assert moved == [[False] * 4, [True, True, False, False]]
    steps = torch.load(run.path / "models.pth")["opt"]["state"]["step"]
    assert steps.max() == 4 * 20  # The critics took one for each step of the first generation.


@pytest.mark.parametrize("algo", HYBRIDS)
def test_gradients_alone_solve_a_task_by_one_critic_and_memory(tmp_path, monkeypatch, algo):
    def check(search, before, arguments, rows):
        assert (rows[:, ~search.is_actors] == before["lead"][~search.is_actors]).all()

    spy(monkeypatch, Hybrid, "improved", check)
    still = {"cem_rl.sigma": 1e-3} if algo == "cem-rl" else {"map_elites.sigma": 0.0}
    run = train(tmp_path, Aim, 10, HYBRIDS[algo] | still | {"algo.discount": 0.0}, algo=algo)
    assert run.updates.score[0] < -4 and forge.evaluate(run, env=Aim, episodes=8)["score"] > -2
    saved = torch.load(run.path / "models.pth")
    assert not [name for name in saved["state"] if "target" in name]
    (memory,) = saved["extra"]["runner"]["workers"][0]["learners"]["shared"].values()
    generations = 10 + (algo == "map-elites")  # An archive's normaliser is measured first.
    assert memory["steps"]["added"] == generations * 4 * 20


@pytest.mark.parametrize("algo", HYBRIDS)
def test_many_steps_at_once_give_the_same_run(tmp_path, monkeypatch, caplog, algo):
    ours = train(tmp_path / "at once", Aim, 3, HYBRIDS[algo], algo=algo)
    assert "plain torch" not in caplog.text and ours.updates["q"].notna().sum() == 2
    step_by_step(monkeypatch)
    assert_same_runs(ours, train(tmp_path / "one by one", Aim, 3, HYBRIDS[algo], algo=algo))


def test_members_that_a_kernel_would_play_in_turns_store_their_own_rewards(tmp_path, monkeypatch):
    settings = SMALL | {"env.kwargs.actions": "box"}
    together = train(tmp_path / "together", compiled_toy.Episodes, 2, settings, algo="cem-rl")
    monkeypatch.setattr("forge.trinity.acting.fused.collector.BLOCK", 2)
    ours = train(tmp_path / "in turns", compiled_toy.Episodes, 2, settings, algo="cem-rl")
    assert_same_runs(ours, together)


def test_an_elite_acts_as_it_was_measured_even_from_the_warm_up(tmp_path):
    run = train(tmp_path, Aim, 1, SMALL | PGA | {"own.warm_up": 1000}, algo="map-elites")
    policy, seen = forge.load_policy(run), np.ones(1, np.float32)
    assert policy(seen) == policy(seen)


class Lazy(TD3):
    def actor_loss(self, batch):
        loss = batch.outputs.raw.square().mean()
        return loss, {"size": loss}


def test_the_learner_may_be_a_subclass_of_td3_and_no_other(tmp_path):
    run = train(tmp_path / "lazy", Aim, 3, SMALL | {"cem_rl.learner": Lazy}, algo="cem-rl")
    assert run.updates["size"].count() == 2 and "actor_loss" not in run.updates
    with pytest.raises(InputError, match="must be td3 or a subclass"):
        train(tmp_path / "sac", Aim, 1, SMALL | {"cem_rl.learner": SAC}, algo="cem-rl")


def test_a_subclass_of_an_algorithm_is_played_by_the_learner_that_it_inherits(tmp_path):
    class Mine(CEMRL):
        pass

    ours = train(tmp_path / "mine", Aim, 2, SMALL, algo=Mine)
    theirs = train(tmp_path / "stock", Aim, 2, SMALL, algo="cem-rl")
    seen = np.ones(1, np.float32)
    assert forge.load_policy(ours, algo=Mine)(seen) == forge.load_policy(theirs)(seen)


def test_settings_of_td3_that_have_no_effect_are_named(tmp_path, caplog):
    train(tmp_path, Aim, 0, SMALL | {"own.policy_delay": 3, "own.shared_memory": True}, "cem-rl")
    assert "own.policy_delay does nothing" in caplog.text
    assert "own.shared_memory does nothing" in caplog.text
