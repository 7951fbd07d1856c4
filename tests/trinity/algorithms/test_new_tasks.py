"""Archives and searches keep no fitness that an earlier task earned."""

import numpy as np
import pandas as pd
import pytest

import forge
from forge.trinity import Search
from tests.helpers import assert_same_run, resume, saved
from tests.toys import train_toy
from tests.trinity.algorithms.test_quality_diversity import WALK, Walk, played, search


def hill(rows, height=100.0, side=1.0):
    return {"fitness": height - np.square(rows).sum(1), "x": side * rows[:, 0], "y": rows[:, 1]}


def valley(rows):
    return hill(rows + 1, -50)


def lower(training):
    if training.update == 3:
        training.set("env.kwargs.height", -50.0)
        training.set("env.kwargs.side", -1.0)


def assert_elites_are_of(run, function):
    archive, now = run.archive, function(np.array([*forge.load_elites(run).values()]))
    assert len(archive) > 3 and all(archive[name].tolist() == now[name].tolist() for name in now)
    assert run.updates.best_fitness.iloc[-1] == archive.fitness.max()


@pytest.mark.parametrize("algo", ["map-elites", "cma-mae", "cmaes", "es"])
def test_elites_are_measured_again_in_a_new_lesson_and_that_resumes_exactly(tmp_path, algo):
    options = {"function": hill, "callbacks": lower, "members": 6}
    settings = {"archive.cells": [40]}
    whole = search(tmp_path / "whole", algo, 5, settings, **options)
    assert_elites_are_of(whole, lambda rows: hill(rows, -50, -1))
    assert whole.updates.elites[3] >= whole.updates.elites[2] > 6
    parts = search(tmp_path / "parts", algo, 3, settings, **options)
    parts = resume(parts, updates=5, env=hill, callbacks=lower)
    assert_same_run(parts, whole)
    pd.testing.assert_frame_equal(parts.archive, whole.archive)


def test_emitters_go_on_improving_after_a_resume_with_a_lower_function(tmp_path):
    run = search(tmp_path, "cma-mae", 3, {"cma_mae": {"rate": 1, "parents": "improving"}}, hill)
    run = resume(run, updates=6, env=valley)
    assert_elites_are_of(run, valley)
    assert run.updates.restarts.iloc[-1] == 0


class Paid(Walk):
    def __init__(self, pay=10.0):
        self.pay = pay

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + self.pay, *rest


@pytest.mark.parametrize("algo", ["map-elites", "ppo"])
def test_elites_follow_a_resume_in_another_environment_under_any_algorithm(tmp_path, algo):
    settings = WALK | {"network.greedy": False, "algo.greedy": True}
    run = train_toy(tmp_path, Paid, 2, settings, algo="map-elites")
    run = resume(run, updates=3, env=Paid, algo=algo, settings={"env.kwargs.pay": 0.0})
    assert len(run.archive) > 2
    for elite in run.archive.head(3).itertuples():
        policy = forge.load_policy(run.elite(elite.cell), greedy=True)
        assert played(policy, Paid(0.0))[0] == pytest.approx(elite.fitness, abs=1e-4)


class Elitist(Search):
    def start(self, rows):
        self.row, self.best = rows[0], -np.inf

    def ask(self):
        return self.rng.normal(self.row, 0.1, self.net.params.shape)

    def tell(self, rows, fitness):
        if fitness.max() > self.best:
            self.row, self.best = rows[fitness.argmax()], fitness.max()


def test_a_search_of_your_own_starts_again_on_another_function(tmp_path):
    run = search(tmp_path, Elitist, 3, {"archive.measures": []}, hill, size=2)
    assert resume(run, updates=20, env=valley, algo=Elitist).best_row == pytest.approx(-1, abs=0.1)


def test_cmaes_learns_though_every_generation_is_cut_short_by_a_new_lesson(tmp_path):
    def drift(training):
        training._algorithm.restarts = 2  # A generation would take four updates.
        training.set("env.kwargs.height", -100.0 * training.update)

    options = {"algo": "cmaes", "updates": 30, "callbacks": drift, "progress": False}
    run = forge.optimise(hill, start=[3, 3], run=tmp_path, **options)
    assert saved(run)["params"][0].numpy() == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(("algo", "settings"), [("cmaes", {}), ("es", {"optim.lr": 0})])
def test_a_strategy_takes_over_from_the_best_member(tmp_path, algo, settings):
    rows = np.array([[9.0, 9], [7, 7], [1, 1], [8, 8]])
    options = {"algo": "ga", "members": 4, "settings": {"ga.elites": 3}, "progress": False}
    run = forge.optimise(hill, start=rows, run=tmp_path, updates=1, **options)
    run = resume(run, updates=2, env=hill, algo=algo, settings={f"{algo}.sigma": 1e-3} | settings)
    assert saved(run)["params"].numpy() == pytest.approx(1, abs=0.01)
