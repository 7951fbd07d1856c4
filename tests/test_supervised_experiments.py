"""The experiments that show the parameter server's clients, and Trainer."""

import runpy

import pytest

import forge
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def run(script, arguments):
    return runpy.run_path(str(ROOT / "experiments" / script))["main"](arguments.split())


def test_each_client_reads_digits_with_two_workers():
    accuracies = run("digits.py", "--workers 2 --backend inline")
    assert list(accuracies) == ["SyncedModel", "shared_tensor", "ServerOptimizer"]
    assert min(accuracies.values()) >= 0.93


def test_a_population_started_from_the_clone_outlives_a_random_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = run(
        "clone_forager.py", "--out runs --rounds 2 --worlds 10 --updates 1 --eval-ticks 200"
    )
    assert min(scores["clone"]) > 2 * max(scores["random"])
    assert forge.status("runs/clone")["updates"] == 1
