"""The benchmarks' verdicts, on made-up results. Nothing here is timed."""

import importlib
import math
import sys
import tarfile
from xml.etree import ElementTree

import numpy as np
import pytest


@pytest.fixture
def script(monkeypatch):
    def imported(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return importlib.import_module(f"benchmarks.{name}")

    yield imported
    for name in [name for name in sys.modules if name.startswith("benchmarks")]:
        del sys.modules[name]  # The tests replace parts of them.


def failures(module):
    """The lines that a script's exit names."""
    try:
        module.main()
    except SystemExit as stop:
        return stop.code.partition("FAILED\n")[2].splitlines()
    return []


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([True, None], []),
        ([False, True, np.False_], ["part0: 3 (target: 4)", "part2: 3 (target: 4)"]),
        ([None], ["No target could be measured."]),
        ([True, ModuleNotFoundError(name="magent2")], []),
        ([ModuleNotFoundError(name="numba"), True], ["part0: Crashed: ModuleNotFoundError()"]),
        ([SystemExit(0), True], ["part0: Crashed: SystemExit(0)"]),
        ([KeyError(1), False], ["part0: Crashed: KeyError(1)", "part1: 3 (target: 4)"]),
    ],
)
def test_the_table_of_targets_names_each_miss_and_crash(script, capsys, outcomes, expected):
    targets = script("targets")

    def part(name, outcome):
        if isinstance(outcome, BaseException):
            raise outcome
        yield targets.Row(name, "3", "4", outcome)

    targets.PARTS = {f"part{n}": part(f"part{n}", o).__iter__ for n, o in enumerate(outcomes)}
    assert failures(targets) == expected
    printed = capsys.readouterr()
    assert printed.out.count("| part") == len(outcomes)
    assert None not in outcomes or "Not judged" in printed.err


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"rollbacks": []}, ["Seed 0 was never rolled back."]),
        ({"collapsed": 90}, ["Seed 0 did not collapse."]),
        ({"on": 20}, ["Rollback did not help the median seed."]),
    ],
)
def test_the_rollback_benchmark_fails_when_it_shows_nothing(script, changes, expected):
    rollback = script("reliability.rollback", "--seeds=1")
    rollback.trial = lambda seed: rollback.Trial(100, 10, 20, 105, [50])._replace(**changes)
    assert failures(rollback) == expected


def test_a_seed_that_never_solves_its_task_is_named(script):
    solve = script("scores.solve")
    costs = [(1.0, 100), (math.inf, math.inf), (2.0, 200)]
    assert solve.unreached("cartpole", 475, costs) == ["cartpole did not reach 475 with seed 1."]


def test_the_chart_shows_the_ratios_in_the_tables(script):
    chart = script("chart")
    groups = chart.bars(chart.PAGE.read_text())
    expected = [
        text
        for heading, bars in groups.items()
        for text in (heading, *(own for bar in bars for own in (bar.work, bar.ratio.split()[0])))
    ]
    drawn = [text.text for text in ElementTree.parse(chart.PICTURE).iterfind(".//{*}text")]
    assert groups and "\n".join(expected) in "\n".join(drawn), "Run python -m benchmarks.chart"


def test_the_gpus_venv_finds_the_machines_nvidia_wheels(script, tmp_path):
    pytest.importorskip("nvidia.cu13")
    check = script("gpu.check")
    check.VENV = tmp_path / "venv"
    check.make_venv()
    check.link_nvidia_wheels()
    find = "import cuda.pathfinder as p; print(p.load_nvidia_dynamic_lib('nvvm').found_via)"
    outcome = check.run("find", ["-c", find], tmp_path, math.inf)
    assert outcome.passed and outcome.summary == "site-packages"


@pytest.mark.parametrize("last", ["benchmark", "combat"], ids=["whole", "interrupted"])
def test_make_gpu_trains_first_goes_on_past_a_failure_and_leaves_one_archive(
    script, tmp_path, last
):
    check = script("gpu.check", "--logs", str(tmp_path))

    def run(name, arguments, logs, deadline):
        if name == last != "benchmark":
            raise KeyboardInterrupt
        (logs / f"{name.replace('/', '.')}.log").write_text(" ".join(arguments))
        return check.Outcome(name, name != "combat", "")

    check.run, check.make_venv, check.link_nvidia_wheels = run, list, list
    with pytest.raises(SystemExit if last == "benchmark" else KeyboardInterrupt) as stop:
        check.main()
    (path,) = tmp_path.iterdir()
    with tarfile.open(path) as archive:
        lines = archive.extractfile(path.name.replace(".tar.gz", "/summary.txt")).readlines()
        assert len(archive.getnames()) == 2 + len(lines)
    names = [line.decode().split()[1].rstrip(":") for line in lines]
    if last == "combat":
        assert names == ["gpu", "install"]
        return
    first = ["gpu", "install", *check.FIRST_RUNS, *check.FIRST_TESTS]
    assert stop.value.code and names[: len(first)] == first and names[-1] == "benchmark"
    assert all((check.ROOT / name).is_file() for name in names[-2 : len(check.FIRST_RUNS) + 1 : -1])
