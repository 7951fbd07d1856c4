import os
import random
import signal
import sys
import threading

import numpy as np
import psutil
import pytest
import torch

from forge import InputError
from forge.ethyr.torch.client import NonFiniteError, ParameterServer, WorkerLostError, launch
from tests.clusters import address_for
from tests.helpers import wait_until

ELSEWHERE = [pytest.param(name, marks=pytest.mark.slow) for name in ("process", "ray")]


def inline(fn, workers=2, **options):
    return launch(fn, workers, "inline", **{"timeout": 60, **options})


def test_rounds_average_or_sum_and_start_from_worker_0():
    def work(worker):
        worker.create("mean", value=[10.0 + worker.index], updater="sgd", lr=0.5)
        worker.create("sum", (), int, reduce="sum")
        seen = [worker.pull("mean").item()]
        gradient = torch.tensor([2.0 * worker.index])
        calls = [lambda: worker.push("mean", gradient), lambda: worker.add("sum", 1)]
        for call in calls[:: -1 if worker.index else 1]:  # The order of tables is free.
            call()
        gradient += 100  # Too late to matter.
        return worker.index, worker.count, [*seen, worker.pull("mean").item(), worker.pull("sum")]

    assert inline(work, 3) == [(index, 3, [10, 9, 3]) for index in range(3)]


@pytest.mark.parametrize("meet", [False, True])
def test_workers_with_fewer_steps_hold_nobody_up(meet):
    def work(worker):
        worker.create("t", ())
        for _ in range(1 + 2 * worker.index):
            worker.add("t", 2 + 2 * worker.index)
        if meet:
            worker.barrier()
            worker.add("t", 100 * worker.index)
        return worker.pull("t").item()

    assert inline(work) == ([3 + 4 + 4 + 50] * 2 if meet else [3, 3 + 4 + 4])


@pytest.mark.parametrize("staleness", [0, 1, 3, None])
def test_the_fastest_worker_reaches_the_staleness_bound_and_never_passes_it(staleness):
    def work(worker):
        worker.create("clocks", 2, int, reduce="sum")
        leads = []
        for _ in range(12):
            for _ in range(30 * worker.index):  # Each request gives the other worker a turn.
                worker.pull("clocks")
            worker.add("clocks", np.eye(2)[worker.index])
            fast, slow = worker.pull("clocks").tolist()
            leads.append(fast - slow)
        return max(leads)

    assert inline(work, staleness=staleness)[0] == (12 if staleness is None else staleness)


def test_dcasgd_corrects_for_what_each_worker_has_not_seen():
    def work(worker):
        worker.create("w", value=[1.0], updater="dcasgd", lr=0.5, lam=0.25)
        for turn in range(2):
            if turn == worker.index:
                worker.push("w", [2.0])
            worker.barrier()
        return worker.pull("w").item()

    assert inline(work, staleness=None) == [0 - 0.5 * (2 + 0.25 * 4 * (0 - 1))] * 2


def test_a_refused_push_moves_no_clock():
    def work(worker):
        worker.create("t", 2)
        if worker.index:
            with pytest.raises(InputError, match="shape"):
                worker.add("t", [1, 2, 3])
            with pytest.raises(InputError, match="Unknown table 'u'"):
                worker.add("u", [1, 2])
            with pytest.raises(NonFiniteError):
                worker.push("t", [1, np.nan])
            with pytest.raises(InputError, match="exists already"):
                worker.create("t", 2)
        worker.add("t", [worker.index, 1])
        return worker.pull("t").tolist()

    assert inline(work) == [[0.5, 1]] * 2


def test_a_round_that_overflows_is_undone_and_reported():
    def work(worker):
        worker.create("t", 1, "half", reduce="sum")
        with pytest.raises(NonFiniteError, match="overflow float16"):
            worker.add("t", [40_000])
            worker.pull("t")
        return worker.pull("t").item()

    assert inline(work) == [0, 0]
    server = ParameterServer()
    server.create("t", 1, "half", reduce="sum")
    with pytest.raises(NonFiniteError):  # Even if nobody asks again.
        inline(lambda worker: worker.add("t", [40_000]), server=server)


def test_workers_must_agree_on_a_table():
    with pytest.raises(InputError, match=r"\(2,\).*worker 1 has float32 \(3,\)"):
        inline(lambda worker: worker.create("t", 2 + worker.index))


@pytest.mark.parametrize("actor", [0, 1])
def test_one_worker_can_create_save_and_load_for_all(actor, tmp_path):
    def work(worker):
        if worker.index == actor:
            worker.create("t", (), updater="momentum", lr=1, mom=0.5)
        worker.barrier()
        worker.push("t", 2 * worker.index)
        if worker.index == actor:
            worker.save(tmp_path / "t.pth")
        worker.push("t", 1)
        first = worker.pull("t").item()
        if worker.index == actor:
            worker.load(tmp_path / "t.pth")
        worker.barrier()
        worker.push("t", 1)
        return first, worker.pull("t").item()

    assert inline(work) == [(-2.5, -2.5)] * 2


def test_workers_that_wait_for_each_other_are_told_at_once():
    def work(worker):
        for name in "ab":
            worker.create(name, ())
        worker.add("ab"[worker.index], 1)
        worker.pull("ab"[worker.index])

    with pytest.raises(InputError, match="Worker 0 waits for worker 1 to push to 'a'"):
        inline(work, timeout=10**6)


@pytest.mark.parametrize(
    ("end", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: sys.exit(3), WorkerLostError)]
)
def test_the_first_error_is_raised_and_the_others_are_told(end, error, tmp_path):
    def work(worker):
        if worker.index == 1:
            end()
        with pytest.raises(WorkerLostError) as told:
            worker.barrier()
        (tmp_path / str(worker.index)).write_text(str(told.value))

    with pytest.raises(error) as raised:
        inline(work, 3)
    assert "worker 1" in raised.value.__notes__[0]
    assert all(str(raised.value) in (tmp_path / name).read_text() for name in "02")


@pytest.mark.parametrize("backend", ["inline", ELSEWHERE[0]])
def test_a_wait_has_a_time_limit(backend, tmp_path):
    told, released = tmp_path / "told", tmp_path / "released"

    def work(worker):
        while worker.index and not released.exists():
            threading.Event().wait(0.05)
        try:
            worker.barrier()
        except WorkerLostError:
            told.touch()

    try:
        with pytest.raises(WorkerLostError, match="1 seconds for worker 1 to reach the barrier"):
            launch(work, 2, backend, timeout=1)
        assert told.exists()
    finally:
        released.touch()
    wait_until(lambda: not any(t.name.startswith("worker ") for t in threading.enumerate()))


@pytest.mark.parametrize("backend", ELSEWHERE)
def test_a_worker_that_dies_at_a_barrier_gives_the_other_an_error(backend, request, tmp_path):
    def work(worker):
        worker.create("pids", 2, int, reduce="sum")
        worker.add("pids", np.eye(2, dtype=int)[worker.index] * os.getpid())
        other = worker.pull("pids")[1].item()
        if worker.index == 0:
            threading.Event().wait(0.5)  # It holds as well if worker 1 has yet to arrive.
            os.kill(other, signal.SIGKILL)
        try:
            worker.barrier()
        except WorkerLostError as error:
            (tmp_path / "told").write_text(f"{os.getpid()} {error}")

    with pytest.raises(WorkerLostError, match="Worker 1 was"):
        launch(work, 2, backend, timeout=10**6, ray_address=address_for(backend, request))
    pid, told = (tmp_path / "told").read_text().split(maxsplit=1)
    assert told.startswith("Worker 1 was")
    wait_until(lambda: not psutil.pid_exists(int(pid)))


def test_inline_workers_have_their_own_closures_and_random_streams():
    mine = []

    def work(worker):
        draws = []
        for _ in range(2):
            mine.append(worker.index)
            draws += [torch.rand(()).item(), np.random.rand(), random.random()]
            worker.barrier()
        return mine, draws

    def run(workers, seed):
        torch.manual_seed(seed)
        return inline(work, workers)

    numpy_state = np.random.get_state()[1].copy()
    first, second = run(2, seed=0)
    assert (mine, first[0], second[0]) == ([], [0, 0], [1, 1])
    assert len({*first[1], *second[1]}) == 12
    assert run(1, seed=0) == [first] != run(1, seed=1)
    assert (np.random.get_state()[1] == numpy_state).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 0}, "at least 1"),
        ({"workers": 1.5}, "whole number"),
        ({"backend": "proces"}, "Did you mean 'process'"),
        ({"staleness": -1}, "at least 0"),
        ({"timeout": 0}, "above 0"),
        ({"timeout": None}, "finite number"),
        ({"ray_address": "127.0.0.1:1"}, "needs the backend ray"),
        ({"server": {}}, "ParameterServer"),
        ({"fn": None}, "takes a function"),
        ({"fn": threading.Lock().acquire}, "cannot be copied"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        launch(**{"fn": print, "backend": "inline", **options})


def test_a_connection_ends_with_its_launch():
    (worker,) = inline(lambda worker: worker, 1)
    with pytest.raises(WorkerLostError, match="has ended"):
        worker.barrier()
