"""The studies, at a size that shows nothing but that they run, skip and resume."""

import runpy
import sys

import pytest

import forge
from tests.helpers import ROOT, contents

STUDIES = ROOT / "experiments" / "studies"


@pytest.mark.slow
def test_the_studies_draw_skip_what_is_finished_and_resume_the_rest(tmp_path, monkeypatch, capsys):
    def study(name, steps=50):
        flags = f"--seeds 2 --maps 1 --worlds 2 --ticks 30 --steps {steps} --folder".split()
        monkeypatch.setattr(sys, "argv", [name, *flags, str(tmp_path)])
        runpy.run_path(str(STUDIES / f"{name}.py"))
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(STUDIES)
    monkeypatch.delitem(sys.modules, "common", raising=False)
    assert study("tournaments").count("Training") == 10
    assert study("niches").count("Training") == 4
    assert "Training" not in study("exploration")

    before = contents(tmp_path)
    monkeypatch.setattr(forge, "tournament", None)
    assert "ing " not in study("tournaments") and contents(tmp_path) == before

    assert study("niches", steps=500).count("Resuming") == 2 * 4
    run = tmp_path / "maps1-agents128-members8-seed1"
    assert forge.status(run)["agent_steps"] >= 8 * 500
