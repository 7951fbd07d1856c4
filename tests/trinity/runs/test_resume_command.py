"""The command that a stop suggests is run as it is printed."""

import functools
import os
import shlex
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import forge
from forge.cli import main
from forge.core.errors import InputError
from forge.trinity import God, Trinity
from forge.trinity.learners import PPO
from forge.trinity.loss import ppo_loss
from tests.helpers import assert_same_run
from tests.toys import QUICK, Cue, Noise, Own, Teams, train_toy


class Mine(PPO):
    pass


class Kind(God):
    pass


CLASSES = Trinity(god=Kind)


def loss(batch):
    return ppo_loss(batch)


def interrupt(training):
    # Each species calls it, and a second Ctrl-C would stop the run at once.
    if training.update == 2 and training.config.env.species != "blue":
        signal.raise_signal(signal.SIGINT)


def advice(text):
    return text.rpartition("To go on: ")[2].splitlines()[0]


def obey(command):
    program, *words = shlex.split(command)
    result = CliRunner().invoke(main, words)
    assert program == "forge" and result.exit_code == 0, result.output
    return result


def stopped(folder, caplog, env, **code):
    with pytest.raises(KeyboardInterrupt):
        train_toy(folder, env, callbacks=interrupt, **code)
    return advice(caplog.text)


@pytest.mark.parametrize(
    ("env", "code"),
    [
        (Cue, {"network": Own, "loss": loss}),
        (Cue, {"algo": Mine}),
        ("gym:CartPole-v1", {"settings": {"algo.name": "pbt", "pbt.learner": Mine}}),
        (Teams, {"algo": {"red": Mine}, "settings": {"env.assign": "species"}}),
    ],
)
def test_after_ctrl_c_the_printed_command_continues_exactly(tmp_path, caplog, env, code):
    obey(stopped(folder := tmp_path / "it's my $run", caplog, env, **code))
    whole = train_toy(tmp_path / "whole", env, **code)
    for name in whole.species or [""]:
        inner = f"species/{name}" if name else ""
        assert_same_run(folder / inner, whole.path / inner)


def test_at_a_limit_the_printed_command_trains_as_long_again(tmp_path):
    flags = [word for pair in QUICK.items() for word in ("--set", "{}={}".format(*pair))]
    code = ["--env", "tests.toys:Cue", "--trinity", f"{__name__}:CLASSES"]
    command = shlex.join(
        ["forge", "train", "--run", str(tmp_path), "--updates", "2", *code, *flags]
    )
    obey(advice(obey(command).stderr))
    assert forge.status(tmp_path)["updates"] == 4
    refusal = CliRunner().invoke(main, shlex.split(command)[1:]).stderr
    obey(refusal.partition("or resume it: ")[2])
    with pytest.raises(InputError, match="any code of your own that the run names"):
        train_toy(tmp_path, Noise)  # A command with this environment would change the run.


def test_objects_that_a_command_cannot_name_are_given_again_in_python(tmp_path, caplog):
    env = functools.partial(Cue, delay=1)
    call = f"forge.resume({str(tmp_path)!r}, env=..., network=..., callbacks=...)"
    assert stopped(tmp_path, caplog, env, network=Own).startswith(f"in Python, call {call}")
    run = forge.resume(tmp_path, env=env, network=Own, callbacks=interrupt, progress=False)
    assert len(run.updates) == 3


@pytest.mark.slow
def test_a_shell_finds_the_modules_that_lay_beside_a_script(tmp_path, caplog, monkeypatch):
    (code := tmp_path / "my code").mkdir()
    (code / "beside.py").write_text("from tests.toys import Cue\n\nclass Far(Cue):\n    pass\n")
    monkeypatch.syspath_prepend(code)
    command = stopped(tmp_path / "run", caplog, "beside:Far")
    (program := tmp_path / "forge").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m forge "$@"')
    program.chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(command, shell=True, check=True, env=os.environ | path)
    assert forge.status(tmp_path / "run")["updates"] == 3
