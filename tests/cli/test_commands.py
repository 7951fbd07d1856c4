import hashlib
import json

import pytest
import torch
from click.testing import CliRunner

import forge
from forge.blade.world import maps as map_files
from forge.cli import main
from forge.core import jit
from tests.helpers import assert_same_run, contents, run_python, set_flags, train_small


def invoke(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def as_json(*args):
    result = invoke(*args, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_command_starts_no_thread_and_so_forks_its_workers(tmp_path, monkeypatch):
    """NumPy and torch start threads if they are used too early. Workers then take seconds."""
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)  # An earlier `invoke` has set it.
    script = "import os, forge.cli; os.register_at_fork(before=lambda: print('forked'))"
    flags = "--workers=2", "--updates=1", f"--run={tmp_path}", "--set=run.backend=process"
    shown = run_python("-u", "-c", f"{script}; forge.cli.main()", "train", "cartpole", *flags)
    assert shown.count("forked") == 2


def test_train_resume_and_status(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = invoke("train", "combat", "--updates", "5e0", *set_flags())
    (folder,) = (tmp_path / "logs").glob("combat-*")
    assert "update 5" in result.stderr and "params sha256" in result.stdout
    status = as_json("resume", folder, "--updates", 12)
    assert_same_run(folder, unbroken)

    weights = torch.load(folder / "models.pth", weights_only=True)["params"].numpy()
    assert status == as_json("status", folder)
    assert status["params_sha256"] == hashlib.sha256(weights).hexdigest()
    assert status["train_seconds"] == forge.load_run(folder).updates.seconds.iloc[-1]
    assert status["train_cpu_seconds"] > 0
    world = {"agents": 12, "members": 3, "view": 7, "agents_seen": 12, "regrowth": 0.025}
    assert status["world"] == {**world, "combat": True}


def test_flags_reach_the_config(tmp_path):
    (tmp_path / "é 1.txt").write_text("...\n.F.\n...")
    flags = ["--seed", 4, "--members", 2, "--algo", "PG", "--workers", 1, "--updates", 0]
    for setting in [" Optim.LR = 1e-2 \r\n", f"world.maps={tmp_path}/é 1.txt", "world.border=0"]:
        flags += ["--set", setting]
    as_json("train", "--run", tmp_path / "run", *flags)
    config = forge.load_run(tmp_path / "run").config
    assert (config["run"]["seed"], config["NPOP"], config["algo"]["name"]) == (4, 2, "pg")
    assert (config["optim"]["lr"], config["world"]["maps"]) == (0.01, [f"{tmp_path}/é 1.txt"])


def test_a_map_file_is_read_once(tmp_path, monkeypatch):
    path, reads, read_map = tmp_path / "map.txt", [], map_files.read_map
    path.write_text("\n".join(["." * 12] * 12))
    monkeypatch.setattr(map_files, "read_map", lambda *args: reads.append(args) or read_map(*args))
    as_json("train", "--run", tmp_path / "run", "--updates", 1, *set_flags(world__maps=path))
    assert len(reads) == 1
    as_json("eval", tmp_path / "run", "--ticks", 5, "--maps", path)
    assert len(reads) == 2


def test_a_runs_config_repeats_the_run(unbroken, tmp_path):
    as_json("train", unbroken / "config.toml", "--run", tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_a_trinity_comes_from_a_flag(tmp_path):
    flag = ["--trinity", "tests.trinity.test_subclassing:FAVOURITISM"]
    as_json("train", "--run", tmp_path, "--updates", 3, *set_flags(), *flag)
    assert as_json("eval", tmp_path, "--ticks", 50, *flag)["members"][0] is None


def test_eval_is_seeded_and_heeds_its_flags(unbroken, tmp_path):
    def score(*flags):
        return as_json("eval", unbroken, "--ticks", 60, *flags)

    result = score()
    assert result == score() and result["score"] == result["agent_steps"] / result["lives"]
    assert len(result["members"]) == 3
    assert result["members"][result["best_member"]] == max(result["members"])
    maps = [tmp_path / name for name in "abc"]
    for path in maps:
        path.write_text("\n".join(["." * 12] * 12))
    on_maps = score("--maps", *maps, "--seed", 0)
    others = [score("--seed", 1), score("--greedy"), score("--best"), on_maps]
    assert len({other["score"] for other in [result, *others]}) == 5 and on_maps["worlds"] == 18
    assert as_json("eval", unbroken, "--episodes", 600)["lives"] >= 3 * 600


@pytest.mark.parametrize(
    ("env", "low", "high"), [("CartPole-v1", 18, 27), ("Pendulum-v1", -1400, -1050)]
)
def test_the_random_script_is_scored_in_any_environment(env, low, high):
    result = as_json("eval", "scripted:random", "--env", f"gym:{env}", "--episodes", 8)
    assert low < result["score"] < high and result["lives"] == 8 * len(result["members"])


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("cartpole --algo es", "cartpole-es"),
        ("pendulum --algo ga", "cartpole-ga --env compiled:Pendulum-v1"),
    ],
)
def test_evolving_one_member_says_what_to_type(tmp_path, command, advice):
    flags = ["--run", tmp_path, "--updates", 0, "--workers", 1]
    result = invoke("train", *command.split(), *flags)
    assert result.exit_code == 2 and f"`forge train {advice}`" in result.stderr
    assert as_json("train", *advice.split(), *flags)["world"]["members"] > 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train forrage", "Unknown recipe 'forrage'. Did you mean 'forage'?"),
        ("train missing.toml", "Cannot read the config missing.toml"),
        ("train --set optim.lrr=1", "Did you mean 'optim.lr'?"),
        ("train --set optim.lr", "section.key=value"),
        ("train --set algo.discount=2", "algo.discount must be between 0 and 1"),
        ("train --set world.maps=[none.txt]", "Cannot read the map none.txt"),
        ("train --set TEST=true", "trains nothing"),
        ("train --set LOAD=true", "no run to load"),
        ("train --members 0", "NPOP must be at least 1"),
        ("train --members 1 --algo pbt", "`forge train forage-pbt`, or add `--members 8`"),
        ("train --updates soon", "run.updates must be a whole number"),
        ("train --backend cloud", "Unknown run.backend 'cloud'"),
        ("train --device cuda:99", "absent"),
        ("train --trinity nowhere:T", "No module named 'nowhere'"),
        ("train --run trained", "trained already holds a run"),
        ("train --run trained/config.toml", "Cannot use trained/config.toml as a run folder"),
        ("resume nowhere", "no run in nowhere"),
        ("resume trained --workers 9", "9 workers cannot share 4 worlds"),
        ("status nowhere", "no run in nowhere"),
        ("eval nowhere", "no run in nowhere"),
        ("eval trained --ticks 0", "ticks must be at least 1"),
        ("eval trained --ticks 1 --episodes 1", "not both"),
        ("eval trained --maps trained/config.toml", "line 1, column 2: unknown character"),
        ("eval scripted:forager --env gym:CartPole-v1", "Choose from: random"),
        ("replay scripted:random --env gym:CartPole-v1", "Only the survival world has a map"),
        ("eval scripted:forger", "Did you mean 'forager'?"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(trained, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    result = invoke(*command.split())
    assert result.exit_code == 2 and message in result.stderr and not result.stdout
    assert contents(tmp_path) == before and not (tmp_path / "logs").exists()


@pytest.mark.parametrize(("name", "flags"), [("models.pth", []), ("bests.pth", ["--best"])])
@pytest.mark.parametrize("command", ["resume", "eval"])
def test_a_checkpoint_of_another_shape_changes_no_file(trained, tmp_path, command, name, flags):
    other = train_small(tmp_path / "other", 2, NPOP=2).path
    (other / name).replace(trained / name)
    before = contents(trained)
    result = invoke(command, trained, *flags)
    assert result.exit_code == 2 and "weights of shape (2, " in result.stderr
    assert contents(trained) == before


def test_a_first_run_says_that_it_compiles_and_what_the_best_is(tmp_path, monkeypatch):
    shown = invoke("train", "--run", tmp_path / "warm", "--updates", 1, *set_flags()).stderr
    assert "(best average" in shown and jit.has_compiled()
    monkeypatch.setattr(jit, "_cache_for_sources", lambda: tmp_path / "empty")
    shown = invoke(
        "train", "--run", tmp_path / "cold", "--updates", 1, *set_flags(evaluation__interval=5)
    ).stderr
    assert shown.startswith("Compiling kernels") and "(best evaluation" in shown


def test_a_file_given_as_a_module_is_told_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corridor.py").touch()
    result = invoke("train", "--env", "corridor.py:Corridor")
    assert result.exit_code == 2 and "folder: corridor:Corridor." in result.stderr
