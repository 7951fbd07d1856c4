"""With no member named, the policy that is handed out is the best that the run has."""

import shutil
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from torch import nn

import forge
from forge.trinity import Callback, Strategy, Sword, Trinity
from forge.trinity.checkpoints import saved_policy
from forge.trinity.checkpoints.member_scores import MemberScores

SEEN = np.zeros(1, np.float32)
SETTINGS = {"run.worlds": 4, "run.workers": 1, "algo.horizon": 8, "network.compiled": False}
SETTINGS |= {"env.normalize_observations": False}


class Levers(gymnasium.Env):
    """One step, which pays the number of the lever. A frame shows the last lever pulled."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(4)
    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 5}
    filmed: ClassVar = []

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        return SEEN, {}

    def step(self, action):
        if self.render_mode:
            self.filmed.append(int(action))
        return SEEN, float(action), True, False, {"lever": action}

    def render(self):
        return np.full((8, 8, 3), 60 * len(self.filmed) % 256, np.uint8)


class Net(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.logits, self.value = nn.Parameter(torch.zeros(4)), nn.Linear(1, 1)

    def forward(self, x):
        return self.logits + 0 * x, self.value(x)


OWN = {"env": Levers, "network": Net, "progress": False}


def pulling(*levers):
    return np.pad(50 * np.eye(4, dtype=np.float32)[list(levers)], ((0, 0), (0, 2)))


def train(path, levers=(0, 1, 3, 2), settings=(), **more):
    more = {"updates": 2, "members": len(levers), "weights": pulling(*levers)} | OWN | more
    return forge.train(run=path, settings=SETTINGS | dict(settings), **more)


def exported_lever(source, **options):
    return int(forge.export(source, network=Net, **options)(torch.zeros(1, 1))[0])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("champion") / "run")


def test_eval_scores_all_members_or_the_one_that_is_named(run):
    scores = [
        forge.evaluate(run, member=member, episodes=2, **OWN)["score"]
        for member in (None, "champion", 1, "3")
    ]
    assert scores == [1.5, 3, 1, 2]
    for source, member, message in [(run, 4, "0 to 3"), ("scripted:random", 0, "is a script")]:
        with pytest.raises(forge.InputError, match=message):
            forge.evaluate(source, member=member, **OWN)


def test_export_and_status_take_the_fittest_member(run):
    assert [exported_lever(run), exported_lever(run, best=True)] == [3, 3]
    assert exported_lever(run, member=0) == 0
    assert forge.load_policy(run, network=Net)(SEEN, {}) == 3
    status = forge.status(run)
    assert (status["champion"], status["best_member"]) == ("member 2", 2)


@pytest.mark.parametrize("file", ["models.pth", "bests.pth"])
def test_a_copied_checkpoint_knows_its_champion(run, tmp_path, file):
    copy = shutil.copy(run.path / file, tmp_path / "copy.pth")
    assert exported_lever(copy) == 3
    new = forge.train(start=copy, run=tmp_path / "new", members=2, updates=0, **OWN)
    assert new.provenance[0]["start"]["members"] == [2, 3]


@pytest.mark.parametrize("members", [4, 8])
def test_a_new_run_keeps_its_sources_champion_until_its_members_play(run, tmp_path, members):
    options = {"members": members, "settings": {"run.worlds": 8}} | OWN
    new = forge.train(start=run, run=tmp_path, updates=0, **options)
    assert exported_lever(new) == 3


def test_the_best_from_before_a_strategy_took_over_gives_its_fittest_member(tmp_path):
    run = train(tmp_path, (0, 3, 3, 3))
    run = forge.resume(run, algo="es", settings={"es.sigma": 1e4}, updates=3, **OWN)
    assert forge.status(run)["best_update"] < 3 and exported_lever(run, best=True) == 3


def test_a_run_of_an_earlier_release_is_ranked_by_its_log(run, tmp_path):
    old = shutil.copytree(run.path, tmp_path / "old")
    saved = torch.load(old / "models.pth", weights_only=True)
    del saved["companions"]["scores"], saved["about"]["champion"]
    torch.save(saved, old / "models.pth")
    assert exported_lever(old) == 3


def test_a_clip_of_one_agent_shows_the_champion(run, tmp_path):
    Levers.filmed.clear()
    forge.replay(run, env=Levers, network=Net, ticks=6, out=tmp_path / "clip.gif")
    assert set(Levers.filmed) == {3}


@pytest.mark.parametrize("elites", [0, 1])
def test_a_child_that_has_not_played_is_never_the_champion(tmp_path, elites):
    wild = {"ga.sigma": 1e4, "ga.elites": elites}
    run = train(tmp_path / "run", settings=wild, algo="ga", updates=1)
    champion = saved_policy.read(run.path, best=False).champion()
    np.testing.assert_array_equal(champion.weights, pulling(3))


def test_an_archives_champion_is_its_best_elite(tmp_path):
    archive = {"measures": ["info_lever"], "low": [0], "high": [4], "cells": [4]}
    settings = {"archive": archive, "map_elites.sigma": 100.0}
    run = train(tmp_path / "run", (0,) * 4, settings, algo="map-elites", updates=6)
    assert forge.status(run)["champion"] == "elite 3"
    assert [exported_lever(run), exported_lever(run, best=True)] == [3, 3]
    new = forge.train(start=run, run=tmp_path / "new", algo="es", updates=0, **OWN)
    assert exported_lever(new) == 3


class Still(Strategy):
    def ask(self):
        return self.rng.normal(self.centre, 100, self.net.params.shape)

    def tell(self, rows, fitness):
        pass


def test_a_strategy_of_ones_own_starts_from_the_champion_and_stands_by_its_centre(run, tmp_path):
    new = forge.train(start=run, run=tmp_path / "new", algo=Still, updates=2, **OWN)
    assert (forge.status(new)["champion"], exported_lever(new)) == ("centre", 3)


def test_an_exploiter_is_never_the_champion(run, tmp_path):
    saved = torch.load(run.path / "models.pth", weights_only=True)
    config = saved_policy.read(run.path, best=False).config
    league = {"algo.name": "league", "league.exploiters": 2, "opponents.share": 0.5}
    saved["about"]["config"] = config.updated(league).stored()
    torch.save(saved, tmp_path / "league.pth")
    assert exported_lever(tmp_path / "league.pth") == 1


class Duel(ParallelEnv):
    """Each agent is paid the number of its lever, and blue gets 10 more."""

    metadata: ClassVar = {}
    possible_agents = ("red_0", "blue_0")

    def observation_space(self, agent):
        return Levers.observation_space

    def action_space(self, agent):
        return Levers.action_space

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.each(SEEN), self.each({})

    def step(self, actions):
        self.agents = []
        pay = {name: lever + 10.0 * (name == "blue_0") for name, lever in actions.items()}
        return self.each(SEEN), pay, self.each(True), self.each(False), self.each({})


def test_each_team_has_its_own_champion(tmp_path):
    run = train(tmp_path / "run", (0, 3, 2, 1), {"env.assign": "team"}, env=Duel)
    assert [exported_lever(run), exported_lever(run, agent="blue_0")] == [2, 3]
    new = forge.train(start=run, run=tmp_path / "new", members=2, updates=0, **OWN | {"env": Duel})
    assert new.provenance[0]["start"]["members"] == [2, 1]


def test_a_callback_sees_the_present_weights_of_every_species(tmp_path):
    seen = []

    def look(training):
        seen.append([own["updates"] for own in forge.status(tmp_path)["species"].values()])

    settings = SETTINGS | {"env.assign": "species", "checkpoint.seconds": 600}
    forge.train(run=tmp_path, settings=settings, updates=2, callbacks=look, **OWN | {"env": Duel})
    assert [sum(updates) for updates in seen] == [1, 2, 3, 4]


def test_one_lucky_episode_does_not_beat_a_long_record():
    scores = MemberScores.blank(2)
    for score in (80, 120, 90, 110, 70, 130, 100, 100):
        scores.record(np.array([[score, 1], [0, 0]]), smoothing=0.9)
    scores.record(np.array([[100, 1], [115, 1]]), smoothing=0.9)
    assert scores.ranking(np.arange(2)).tolist() == [0, 1]
    for _ in range(8):
        scores.record(np.array([[100, 1], [115, 1]]), smoothing=0.9)
    assert scores.ranking(np.arange(2)).tolist() == [1, 0]


class AlwaysFirst(Sword):
    def decide(self, observations, members):
        decision = super().decide(observations, members)
        return decision._replace(actions=decision.actions * 0)


class Generous(Sword):
    def reward(self, env, step):
        return step.reward + 1


def test_a_run_is_not_exported_without_the_sword_that_chose_its_actions(tmp_path):
    run = train(tmp_path / "run", (3,), trinity=Trinity(sword=AlwaysFirst))
    for source in (run, shutil.copy(run.path / "bests.pth", tmp_path / "copy.pth")):
        with pytest.raises(forge.InputError, match=r"your own Sword.*AlwaysFirst.*network_only"):
            exported_lever(source)
    assert exported_lever(run, network_only=True) == 3
    with pytest.raises(forge.InputError, match="your own Sword"):
        forge.train(start=run, run=tmp_path / "new", updates=0, **OWN)
    with pytest.raises(forge.InputError, match="your own Sword"):
        opponents = {"opponents.runs": [str(run.path)], "opponents.share": 0.5}
        train(tmp_path / "new", settings=opponents, env=Duel)


def test_a_sword_that_only_changes_the_reward_is_not_needed_to_act(tmp_path):
    assert exported_lever(train(tmp_path / "run", trinity=Trinity(sword=Generous))) == 3


class Counter(Callback):
    count = 0

    def on_update(self, training):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_callbacks_state_outlasts_resumes_without_it(tmp_path):
    run, again = train(tmp_path / "run", callbacks=Counter()), Counter()
    forge.resume(run, updates=3, **OWN)
    forge.resume(run, updates=4, **OWN)
    forge.resume(run, updates=5, callbacks=again, **OWN)
    assert again.count == 3
