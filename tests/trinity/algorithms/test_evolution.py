"""What holds for every algorithm that evolves, and for ES and the GA."""

import shutil

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import forge
from forge import InputError
from forge.ethyr.workers.inline import InlineWorkers
from forge.trinity import Algorithm, God, Sword, Trinity
from forge.trinity.algorithms.ga import GeneticAlgorithm
from forge.trinity.algorithms.learning import Learning
from tests.devices import DEVICES, open_device
from tests.helpers import assert_same_run, contents, resume, saved, train_small
from tests.toys import Cue, Noise, Teams, train_toy

BUSY = {"pbt.interval": 3, "selection.grace": 16, "selection.extinction": 0.95, "ga.crossover": 0.5}
TWO = {"run.workers": 2, "run.backend": "inline"}


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ["es", "cmaes", "pgpe", "ars", "ga", "pbt", "selection"])
def test_resume_is_exact_on_a_gpu(tmp_path, algo):
    changes = {**BUSY, **TWO, "algo.name": algo, "run.device": "cuda"}
    whole = train_small(tmp_path / "whole", 10, **changes)
    parts = train_small(tmp_path / "parts", 0, **changes)
    for updates in (4, 10):
        parts = resume(parts, updates=updates)
    assert_same_run(parts, whole)
    assert len(whole.lineage) > 3 and parts.events.empty and (whole.updates.diversity > 0).all()


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("algo", ["es", "cmaes", "ga", "pbt"])
def test_a_device_evolves_as_the_cpu_does(tmp_path, algo, device):
    open_device(device)
    settings = {**BUSY, "NPOP": 4, "run.worlds": 32, "algo.minibatches": 1, "pbt.interval": 1}
    run = train_toy(tmp_path, Cue, 2, settings, algo=algo, device=device)
    assert len(run.lineage) > 4 and saved(run)["params"].isfinite().all()


@pytest.mark.parametrize(
    "settings",
    [
        {"algo.name": "es", "es.sigma": 0.3, "optim.lr": 0.1},
        {"algo.name": "ga", "ga.sigma": 0.3},
        {"algo.name": "ga", "ga.sigma": 0.3, "ga.selection": "tournament", "ga.crossover": 0.5},
    ],
    ids=["es", "truncation", "tournament"],
)
def test_it_improves(tmp_path, settings):
    run = train_toy(tmp_path, Cue, 15, {"NPOP": 16, "run.worlds": 128, **settings})
    assert run.updates.score.iloc[0] < 0.65 and run.updates.score.tail(3).mean() > 0.8


def test_a_generation_is_one_episode_in_each_world_and_long_ones_are_cut(tmp_path):
    run = train_toy(tmp_path, Noise, 5, {"algo.episode_ticks": 4}, algo="ga")
    assert run.lives.groupby(["update", "world"]).size().tolist() == [1] * 20
    assert run.lives.lifetime.sum() == run.updates.agent_steps.iloc[-1] and run.living.empty
    assert run.lives.truncated.dtype == bool
    assert set(run.lives.lifetime[run.lives.truncated]) == {run.lives.lifetime.max()} == {4}


def test_es_sends_the_centre_and_a_seed_and_stores_the_centre(tmp_path, monkeypatch):
    sent, played, call_each = [], [], InlineWorkers.call_each

    def spy(self, method, arguments):
        replies = call_each(self, method, arguments)
        sent.append((method, arguments[0], replies[0]))
        return replies

    class Watched(Sword):
        def recvUpdate(self, weights):
            played.append(weights.clone())
            super().recvUpdate(weights)

    monkeypatch.setattr(InlineWorkers, "call_each", spy)
    run = train_small(tmp_path, 1, Trinity(sword=Watched), algo__name="es", NPOP=4)
    (((centre, perturbation, *_), reply),) = [call[1:] for call in sent if call[0] is Sword.compete]
    assert len(centre) == 1 and not reply.gradients and perturbation.seed == run.updates.es_seed[0]
    best, latest = saved(run, "bests"), saved(run)
    torch.testing.assert_close(best["params"], played[0].mean(0).expand(4, -1))
    assert (latest["params"] == latest["params"][0]).all()
    assert (latest["opt"]["state"]["step"] == 1).all()
    assert not torch.equal(latest["params"], best["params"])
    result = forge.evaluate(run, ticks=40, trinity=Trinity(sword=Watched))
    assert result["members"] == [result["score"]] * 4


def rigged(*fitnesses):
    class Rigged(GeneticAlgorithm):
        def compete(self):
            return np.array(fitnesses[self.pantheon.tick], float), super().compete()[1]

    return Rigged


def test_an_elite_is_kept_as_it_is_but_only_while_it_wins(tmp_path):
    algo = rigged([0, 1000, 1, 2], [3, 0, 2, 1])
    run = train_toy(tmp_path, Noise, 0, {"NPOP": 4}, algo=algo)
    start = saved(run)["params"]
    run = resume(run, updates=1, env=Noise, algo=algo)
    assert (saved(run)["params"] == start).all(1).tolist() == [False, True, False, False]
    lineage = resume(run, updates=2, env=Noise, algo=algo).lineage[4:]
    assert lineage.member.tolist() == [0, 2, 3, 1, 2, 3]
    assert lineage.parent.tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("selection", ["truncation", "tournament"])
def test_a_nan_fitness_is_neither_an_elite_nor_a_parent(tmp_path, selection):
    settings = {"NPOP": 4, "ga.selection": selection, "ga.parents": 1, "ga.elites": 2}
    algo = rigged([np.nan, np.nan, -9, np.nan], [np.nan] * 4)
    lineage = train_toy(tmp_path, Noise, 2, settings, algo=algo).lineage[4:]
    assert lineage.member.tolist() == [0, 1, 3] and set(lineage.parent) == {2}


def test_fitness_follows_the_swords_reward_and_is_nan_for_a_member_that_sat_out(tmp_path):
    seen = []

    class Flat(Sword):
        def reward(self, env, step):
            return np.ones_like(step.reward)

    class Bench(God):
        def assign(self, name, world, seat):
            return 0

    class Look(Algorithm):
        def update(self):
            fitness, reports = self.compete()
            seen.extend(fitness)
            self.pantheon.step(reports)

    run = train_toy(tmp_path, Noise, 1, algo=Look, trinity=Trinity(god=Bench, sword=Flat))
    assert seen[0] == run.lives.lifetime.mean() and np.isnan(seen[1])


class Counting(Algorithm):
    count = 0

    def update(self):
        self.count += 1
        self.pantheon.step(self.compete()[1])
        self.pantheon.quill.row.update(count=self.count, pair=np.array([0, self.count]))

    def state_dict(self):
        return {"count": self.count, "kinds": [torch.ones(1), np.ones(1)]}

    def load_state_dict(self, state):
        assert list(map(type, state["kinds"])) == [torch.Tensor, np.ndarray]
        self.count = state["count"]


class Shelf:
    Counting = Counting


def test_an_own_algorithm_keeps_its_state_and_is_not_imported_on_a_runs_word(tmp_path):
    path = f"{__name__}:Counting"
    run = train_small(tmp_path, 2, algo__name=path)
    with pytest.raises(InputError, match=f"--algo {path}"):
        resume(run, updates=3)
    resume(run, updates=2, best=True, algo=Counting)
    run = resume(run, updates=4, algo=f"{__name__}:Shelf.Counting")
    assert run.updates["count"].tolist() == run.updates.pair_1.tolist() == [1, 2, 3, 4]
    assert run.events.kind.tolist() == ["branch"]
    assert forge.evaluate(run, ticks=20)["agent_steps"] > 0


class Idle(Algorithm):
    def update(self):
        pass


class Unborn(Counting):
    def __init__(self, pantheon, workers):
        raise KeyError("sigma")


class Needy(Counting):
    def __init__(self, pantheon, workers, sigma):
        super().__init__(pantheon, workers)


class Deaf(Counting):
    def load_state_dict(self):
        pass


@pytest.mark.parametrize(
    ("algo", "error", "cause"),
    [(Idle, InputError, "Idle.update must call Pantheon.step once"), (Unborn, KeyError, "sigma")],
)
def test_an_algorithm_that_ends_no_update_leaves_no_run(tmp_path, algo, error, cause):
    with pytest.raises(error, match=cause):
        train_toy(tmp_path, Noise, algo=algo)
    assert {path.name for path in contents(tmp_path)} <= {".lock"}
    assert len(train_toy(tmp_path, Noise, algo=Counting).updates) == 3


def test_a_broken_algorithm_costs_an_older_run_nothing(trained):
    before = forge.status(trained)
    with pytest.raises(KeyError):
        resume(trained, updates=13, algo=Unborn)
    assert forge.status(trained) == before
    assert len(resume(trained, updates=13, algo="ppo").updates) == 13


@pytest.mark.parametrize("algo", ["pbt", "selection"])
def test_a_return_to_the_best_forgets_what_other_weights_earned(tmp_path, algo):
    def state(run):
        (own,) = saved(run)["extra"]["runner"]["algorithm"].values()
        return own["totals" if algo == "pbt" else "ages"]

    at_once = train_small(tmp_path / "at once", 4, algo__name=algo)
    in_two = shutil.copytree(at_once, tmp_path / "in two")
    steps = resume(at_once, best=True, updates=5).updates.agent_steps.diff().iloc[-1]
    assert state(at_once).sum() == (steps if algo == "pbt" else 3 * 8)  # One update's worth

    resume(in_two, best=True, updates=4)
    assert torch.equal(state(resume(in_two, updates=5)), state(at_once))
    assert (state(resume(in_two, updates=6)) > state(at_once)).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"algo": "pbtt"}, "Did you mean"),
        ({"algo": dict}, "must subclass forge.trinity.Algorithm"),
        ({"algo": Algorithm}, "needs a method `update`"),
        ({"algo": Needy}, r"__init__\(self, pantheon, workers\): missing .* 'sigma'"),
        ({"algo": Deaf}, r"load_state_dict\(self, state\)"),
        ({"algo": "es", "members": 1}, "es needs 2 members or more"),
        ({"algo": "ga", "settings": {"ga.elites": 2}}, "leaves no member to replace"),
        ({"algo": "pbt", "settings": {"pbt.lr_min": 1}}, "above pbt.lr_max"),
        ({"algo": "ga", "env": Teams, "settings": {"env.assign": "team"}}, "the easier team"),
        ({"algo": "selection"}, "needs a world with births"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        train_toy(tmp_path / "run", **{"env": Noise, **options})
    assert not (tmp_path / "run").exists()


class Together:
    """Two agents share a reward: the number of them that chose 1."""

    possible_agents = ("left", "right")

    def observation_space(self, name):
        return Discrete(1)

    def action_space(self, name):
        return Discrete(2)

    def reset(self, seed=None):
        self.agents = self.possible_agents
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents = ()
        return *(dict.fromkeys(actions, part) for part in (0, sum(actions.values()), True)), {}, {}


@pytest.mark.parametrize("algo", ["es", "ga", "pbt"])
def test_members_take_every_role_and_learn_from_a_shared_reward(tmp_path, algo):
    settings = {"NPOP": 8, "run.worlds": 32, "optim.lr": 0.1, "pbt.lr_min": 0.01}
    run = train_toy(tmp_path, Together, 35, settings, algo=algo)
    roles = run.lives.query("update == 2").groupby(["member", "seat"]).size()
    assert len(roles) == 16 and run.updates.score.tail(3).mean() > 1.7


@pytest.mark.parametrize("vector", [True, False])
def test_generations_and_rollouts_may_take_turns(tmp_path, vector):
    class Both(Learning):
        def update(self):
            if self.pantheon.tick == 1:
                self.pantheon.step(self.compete()[1])
            else:
                super().update()

    options = {"env": "gym:CartPole-v1", "algo": Both, "settings": {"env.vector": vector}}
    whole, parts = (train_toy(tmp_path / str(n), updates=n, **options) for n in (8, 2))
    assert_same_run(resume(parts, updates=8, algo=Both), whole)
    assert (np.diff(whole.updates.agent_steps) > 0).all() and whole.lives.lifetime.min() >= 8
