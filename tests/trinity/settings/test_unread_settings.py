"""Each part declares the settings that it reads. These tests hold the declarations to the truth."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import forge
from forge import InputError
from forge.blade.lib import stored_config
from forge.trinity import Config, Search, Sword, Trinity, load_config
from forge.trinity.recipes import RECIPES
from forge.trinity.runs import plan, unread
from forge.trinity.task import Task
from forge.trinity.task.given import starting_from
from tests.helpers import SMALL, saved

KUHN = "forge.blade.kuhn:KuhnPoker"
TINY = {"NPOP": 4, "run.worlds": 4, "run.workers": 1, "algo.horizon": 8, "network.hidden": 4}
TINY |= {"network.compiled": False, "algo.minibatches": 2, "algo.epochs": 2}


class Guess(gymnasium.Env):
    """Pays for the sign of what it shows, in episodes of three steps."""

    observation_space, action_space = Box(-9, 9, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ticks, self.seen = 0, self.np_random.normal(size=2).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        self.ticks += 1
        reward = float(self.seen[0] * (2 * action - 1))
        return self.seen, reward, self.ticks == 3, False, {}


class Net(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.act, self.value = nn.Linear(2, 2), nn.Linear(2, 1)

    def forward(self, x):
        return self.act(x), self.value(x)


def tiny(base=(), env=Guess):
    """As if it were a recipe, so that nothing in it counts as given."""
    return load_config("general").updated(TINY | dict(base)).using(env).as_preset()


def unread_in(config, names, trinity=None):
    config = plan.adapted(config, trinity := trinity or Trinity())
    return plan.unread_among(names, config, Task.of(config), trinity)


def train(folder, config, settings=(), **more):
    more = {"updates": 2, "progress": False} | more
    return forge.train(config, run=folder, settings=dict(settings), **more)


ARCHIVE = {"archive.measures": ["reward"], "archive.low": -9, "archive.high": 9}
OWN_NETWORK = {"network.id": f"{__name__}:Net"}
BASES = {
    **{name: {"algo.name": name} for name in ("ppo", "pg", "es", "ga", "cmaes", "pgpe", "ars")},
    "pbt": {"algo.name": "pbt", "pbt.interval": 1},
    "map-elites": {"algo.name": "map-elites", **ARCHIVE},
    "own network": OWN_NETWORK,
    "linear": {"network.linear": True},
    "scheduled": {"schedule.lr": "0:0.01"},
}
# For each kind of run: settings that change its weights, and settings that do not.
TRUTH = {
    "ppo": (
        {"algo.clip": 1e-4, "algo.epochs": 1, "env.normalize_rewards": False, "SHAREINIT": True},
        {"es.sigma": 2, "algo.sequence": 2, "algo.episodes": 2, "optim.anneal_to": 0.5}
        | {"algo.alive_bonus": 1, "algo.greedy": True, "network.embedding": 8}
        | {"env.vector": False, "opponents.interval": 1, "evaluation.ticks": 9}
        | {"checkpoint.reset_tol": 1, "archive.cells": 3, "league.reset": 1, "optim.fresh": True},
    ),
    "pg": (
        {"algo.discount": 0.1, "algo.entropy": 1, "optim.momentum": 0.1},
        {"algo.clip": 1e-4, "algo.gae_lambda": 0.1, "algo.epochs": 3, "algo.minibatches": 3},
    ),
    "es": (
        {"es.sigma": 2, "optim.lr": 0.5, "algo.episode_ticks": 1},
        {"algo.entropy": 1, "algo.horizon": 2, "env.normalize_rewards": False, "ga.sigma": 2},
    ),
    "ga": (
        {"ga.sigma": 2, "ga.parents": 1},
        {"ga.tournament": 9, "optim.lr": 0.5, "algo.discount": 0.1, "cmaes.sigma": 2},
    ),
    "cmaes": ({"cmaes.sigma": 2}, {"es.sigma": 2, "optim.lr": 0.5, "optim.weight_decay": 0.5}),
    "pgpe": ({"pgpe.momentum": 0.1}, {"optim.momentum": 0.1, "ars.step": 2}),
    "ars": ({"ars.step": 2}, {"optim.lr": 0.5, "pgpe.step": 1}),
    "pbt": (
        {"optim.lr": 0.5, "algo.entropy": 0.5, "algo.discount": 0.1, "pbt.lr_max": 1},
        {"selection.sigma": 1, "algo.episodes": 2},
    ),
    "map-elites": (
        {"map_elites.sigma": 2},
        {"map_elites.line_sigma": 2, "map_elites.variations": 0, "archive.centroids": 5}
        | {"optim.lr": 0.5},
    ),
    "own network": (
        {"env.normalize_observations": False},
        {"network.recurrent": True, "network.hidden": 8, "network.critic": False},
    ),
    "linear": ({"optim.anneal_updates": 1}, {"network.hidden": 8}),
    "scheduled": ({"algo.entropy": 1}, {"optim.lr": 0.5, "optim.anneal_updates": 1}),
}


@pytest.mark.parametrize(
    "kind", [k if k in ("ppo", "ga") else pytest.param(k, marks=pytest.mark.slow) for k in TRUTH]
)
def test_a_setting_is_named_if_and_only_if_it_leaves_the_weights_alone(tmp_path, caplog, kind):
    def weights(folder, settings):
        caplog.clear()
        return saved(train(tmp_path / folder, tiny(BASES[kind]), settings))["params"]

    read, idle = TRUTH[kind]
    plain = weights("plain", {})
    assert "does nothing" not in caplog.text
    assert torch.equal(weights("idle", idle), plain)
    assert [name for name in idle if caplog.text.count(f"{name} does nothing, as ") != 1] == []
    for name, value in read.items():
        assert not torch.equal(weights(name, {name: value}), plain), name
        assert "does nothing" not in caplog.text


def test_every_setting_is_read_in_some_run():
    """So a new setting fails here until a part declares it."""
    survival = load_config("combat").updated(SMALL)
    opposed = {"opponents.share": 0.5, "evaluation.interval": 1, "league.exploiters": 1}
    learning = {"map_elites": {"learner": "ppo", "variation": "iso-line"}}
    starts = {"optim.lr": 0.01, "algo.entropy": 0.01, "algo.discount": 0.9}
    configs = [
        *(tiny(base) for base in BASES.values()),
        tiny({"network.recurrent": True, "optim.anneal_updates": 1, "checkpoint.rollback": True}),
        tiny({"run.workers": 2, "run.device": "cuda"}, "gym:CartPole-v1"),
        tiny(env="compiled:CartPole-v1"),
        tiny({"algo.name": "ga", "ga.selection": "tournament"}),
        tiny({"algo.name": "neat"}),
        tiny({"algo.name": "cma-mae", "archive.kind": "cvt", **ARCHIVE}),
        tiny({"algo.name": "novelty", **ARCHIVE}),
        tiny({"algo.name": "novelty", "novelty.selection": "tournament", **ARCHIVE}),
        tiny({"algo.name": "nsga2"}),
        tiny({"algo.name": "nsga2", "env": {"dimensions": 2, "low": 0, "high": 1}}, np.sum),
        tiny(BASES["map-elites"] | learning),
        tiny(BASES["map-elites"] | {"map_elites.learner": "td3"}, "compiled:Pendulum-v1"),
        tiny({"algo.name": "cem-rl"}, "compiled:Pendulum-v1"),
        tiny(BASES["pbt"]).updated(starts),
        tiny(env=KUHN),
        survival.updated({"algo.name": "league", **opposed}),
        survival.updated({"algo.name": "selection"}),
    ]
    left = functools.reduce(lambda names, own: unread_in(own, names), configs, Config().flat())
    assert list(left) == ["optim.fresh"]  # The next test has it.


def test_a_start_from_another_run_and_a_resume_name_only_what_they_are_given(tmp_path, caplog):
    source = train(tmp_path / "source", tiny(), {"es.sigma": 2}, updates=1)
    caplog.clear()
    given = {"optim.fresh": True, "ga.sigma": 2}
    train(tmp_path / "next", None, given, start=source, env=Guess, updates=1)
    file = source.path / "config.toml"
    file.write_text(file.read_text().replace("doublings = 9", "doublings = 1"))
    forge.resume(source, env=Guess, settings={"ars.top": 1}, updates=2, progress=False)
    named = [line.split()[0] for line in caplog.messages if "does nothing" in line]
    assert named == ["ga.sigma", "cmaes.doublings", "ars.top"]


def test_a_recipes_settings_are_not_the_users():
    for config in map(load_config, RECIPES):
        assert not config.given and not Config().updated(config.stored()).given


def test_in_a_copy_of_a_runs_config_only_the_edits_are_the_users(tmp_path):
    stored_config.write(tmp_path, load_config("combat-qd").updated({"es.sigma": 2}).stored())
    assert load_config(tmp_path / "config.toml").given == {"es.sigma"}


def test_settings_are_the_users_however_they_were_given(tmp_path):
    (tmp_path / "mine.toml").write_text('recipe = "general"\n[es]\nsigma = 0.1')
    assert load_config(tmp_path / "mine.toml").given == {"es.sigma"}
    assert Config(es={"sigma": 2}).given == {"es.sigma"}
    assert load_config("general").updated({"ES": {"Sigma": 0.1}}).given == {"es.sigma"}
    assert unread.asked_for(Config().updated({"network.recurrent": False})) == []


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"algo.name": "selection", "selection.learner": "none"}, "shaping.kill"),
        ({"NPOP": 1}, "shaping.damage"),
        ({"world.combat": False}, "world.melee_damage"),
        ({}, "env.normalize_observations"),
        ({}, "network.critic"),
        ({}, "world.on_device"),
    ],
)
def test_what_the_survival_world_leaves_unread(settings, name):
    config = load_config("combat").updated(SMALL | settings)
    assert list(unread_in(config, [name, "world.food", "network.embedding"])) == [name]


class Climb(Search):
    def ask(self):
        return self.net.model + self.config.es.sigma

    def tell(self, rows, fitness):
        pass


class OwnSword(Sword):
    pass


def test_the_users_own_code_may_read_anything():
    names = ["es.sigma", "optim.lr", "algo.clip"]
    assert list(unread_in(tiny().using(algo=Climb), names)) == ["algo.clip"]  # It has no learner.
    assert not unread_in(tiny(BASES["ga"]), names, Trinity(sword=OwnSword))


def test_pbt_starts_around_a_rate_that_is_given_and_follows_it_on_a_resume(tmp_path, caplog):
    config = tiny({"algo.name": "pbt", "pbt.interval": 100})
    train(tmp_path, config, {"optim.lr": 0.5}, updates=1)
    forge.resume(tmp_path, env=Guess, updates=2, progress=False)
    assert not caplog.text
    around = 2 ** np.linspace(-1, 1, 4)
    assert sorted(saved(tmp_path)["companions"]["lr"]) == pytest.approx(0.5 * around)
    forge.resume(tmp_path, env=Guess, updates=3, settings={"optim.lr": 0.4}, progress=False)
    assert sorted(saved(tmp_path)["companions"]["lr"]) == pytest.approx(0.4 * around)


def test_pbt_keeps_the_rates_it_has_found_if_a_resume_repeats_the_recipes(tmp_path):
    config = tiny({"algo.name": "pbt", "pbt.interval": 100})
    rates = saved(train(tmp_path, config, updates=1))["companions"]["lr"]
    train(tmp_path, config, {"LOAD": True, "optim.lr": config.optim.lr})
    assert torch.equal(saved(tmp_path)["companions"]["lr"], rates)


def test_bounds_that_are_given_overrule_the_rate():
    config = tiny(BASES["pbt"]).updated({"optim.lr": 0.5, "pbt.lr_max": 0.01})
    assert "from 0.0001 to 0.01" in unread_in(config, ["optim.lr"])["optim.lr"]


@pytest.mark.slow
def test_a_central_critic_adds_no_weights_to_a_search(tmp_path, caplog):
    given = {"env": KUHN, "algo": "cmaes", "workers": 1, "updates": 1}
    settings = {"network.compiled": False}
    plain = train(tmp_path / "plain", None, settings, **given)
    run = train(tmp_path / "run", None, settings | {"network.central_critic": True}, **given)
    assert torch.equal(saved(run)["params"], saved(plain)["params"])
    assert "network.central_critic does nothing, as cmaes never reads it" in caplog.text


def test_weights_that_have_a_central_critic_keep_it_in_a_search(tmp_path):
    run = train(tmp_path, tiny({"network.central_critic": True}, KUHN), updates=1)
    shape = saved(run)["params"].shape
    assert saved(forge.resume(run, algo="ga", updates=2, progress=False))["params"].shape == shape


def test_a_sweep_refuses_to_vary_what_none_of_its_runs_reads(tmp_path):
    vary = {"algo.name": ["ppo", "ga"], "es.sigma": [0.1, 0.2]}
    with pytest.raises(InputError, match="Varying es.sigma.*ppo never reads it and ga never"):
        forge.sweep(tiny(), run=tmp_path / "sweep", vary=vary, updates=1)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_a_sweep_takes_what_some_of_its_runs_read(tmp_path, caplog, capfd):
    vary = {"algo.name": ["ppo", "es"], "es.sigma": [0.5]}
    settings = {"algo.clip": 0.1, "ga.sigma": 1}
    result = forge.sweep(tiny(), run=tmp_path, vary=vary, settings=settings, updates=1, jobs=1)
    assert not result["failed"] and "does nothing" not in capfd.readouterr().err
    assert [line.split()[0] for line in caplog.messages] == ["ga.sigma"]


def test_optimise_and_an_evaluator_name_them_too(tmp_path, caplog):
    given = {"settings": {"optim.lr": 0.5, "run.worlds": 3}, "updates": 1, "progress": False}
    forge.optimise(lambda rows: rows.sum(1), size=2, run=tmp_path / "function", **given)
    settings = {"ga.sigma": 1, "run.updates": 5, "algo.episodes": 2}
    forge.Evaluator(tiny(), run=tmp_path / "driven", settings=settings).close()
    named = [line.split()[0] for line in caplog.messages]
    assert named == ["run.worlds", "optim.lr", "run.updates", "ga.sigma"]


def test_one_agent_has_no_teams_to_assign(tmp_path, caplog):
    train(tmp_path, tiny(), {"env.assign": "team"}, updates=1)
    assert [line.split()[0] for line in caplog.messages] == ["env.assign"]


def test_a_callback_cannot_set_what_nothing_reads(tmp_path):
    config = tiny({"algo.name": "ga", "ga.selection": "tournament"})
    with pytest.raises(InputError, match="ga.parents would do nothing, as ga.selection is"):
        train(tmp_path, config, callbacks=lambda training: training.set("ga.parents", 0.5))


def test_eval_names_a_setting_that_only_training_reads(tmp_path, caplog):
    run = train(tmp_path, tiny(), {"es.sigma": 2}, updates=1)
    caplog.clear()
    settings = {"optim.lr": 1, "network.greedy": True}
    forge.evaluate(run, env=Guess, episodes=1, settings=settings, progress=False)
    assert caplog.messages == ["optim.lr does nothing, as only training reads it."]


@pytest.mark.slow
def test_a_setting_of_all_species_is_named_only_if_none_reads_it(tmp_path, caplog):
    config = load_config("tag").updated(TINY | {"species.agent.run.worlds": 4}).as_preset()
    settings = {"species.agent.algo.name": "pbt", "pbt.factor": 2, "optim.lr": 0.5}
    run = train(tmp_path, config, settings | {"ga.sigma": 1, "species.agent.es.sigma": 1})
    forge.resume(run, updates=3, progress=False)
    assert [line.split()[0] for line in caplog.messages] == ["ga.sigma", "species.agent.es.sigma"]
    assert saved(run.species["agent"])["companions"]["lr"].max() == 1


def test_a_module_given_as_weights_sees_raw_observations(tmp_path):
    config, module = tiny(OWN_NETWORK), Net(None, None)
    run = train(tmp_path / "raw", config, {"optim.lr": 0}, weights=module)
    seen = np.array([50.0, -3.0], np.float32)
    wanted = module(torch.from_numpy(seen))[0].softmax(0).detach().numpy()
    assert forge.load_policy(run, 0, network=Net).probabilities(seen) == pytest.approx(wanted, 1e-4)
    told = starting_from(config.updated({"env.normalize_observations": True}), module)
    assert told.env.normalize_observations
