"""The scripts in `experiments/ideas`, as a user would run them."""

import ast
import runpy
import sys

import pytest

import forge
from tests.helpers import ROOT, run_python
from tests.public_names import recorded

IDEAS = sorted((ROOT / "experiments" / "ideas").glob("*.py"))
OPTUNA = ROOT / "experiments" / "ideas" / "with_optuna.py"


@pytest.mark.parametrize("script", IDEAS, ids=lambda path: path.stem)
def test_it_imports_only_public_names(script):
    public, used = recorded(), []
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("forge"):
            used += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "forge":
            used.append(("forge", node.attr))
        elif isinstance(node, ast.Attribute):
            assert node.attr.startswith("__") or not node.attr.startswith("_")
    assert used and all(f"{module}.{name}" in public for module, name in used), used


@pytest.mark.slow
@pytest.mark.parametrize("script", [s for s in IDEAS if s != OPTUNA], ids=lambda path: path.stem)
def test_it_leaves_a_run(script, tmp_path):
    run_python(script, "--updates", 2, "--run", tmp_path / "run")
    assert forge.status(tmp_path / "run")["updates"] == 2


@pytest.mark.slow
def test_optuna_prunes_poor_trials_early_and_they_are_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--trials=6", "--updates=6", f"--run={tmp_path}"])
    trials = runpy.run_path(str(OPTUNA))["study"].trials
    runs = {trial.number: forge.load_run(tmp_path / f"trial-{trial.number}") for trial in trials}
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    assert min(len(run.updates) for run in runs.values()) < 6
    for trial in trials:
        run = runs[trial.number]
        assert run.config["optim"]["lr"] == trial.params["lr"]
        assert run.updates.smoothed_score.iloc[-1] == trial.value
        assert ("stop" in set(run.events.kind)) == (trial.state.name == "PRUNED")
