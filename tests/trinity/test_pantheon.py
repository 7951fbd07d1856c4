from types import SimpleNamespace

import numpy as np
import pytest

import forge
from forge import InputError
from forge.blade.lib.log import Quill
from forge.trinity import Config, Pantheon
from forge.trinity.pantheon import Model
from tests.helpers import contents, small_config


def test_a_script_for_v1s_server_works(tmp_path):
    args = object()
    pantheon = Pantheon(Config(NPOP=2, MODELDIR=tmp_path, SHAREINIT=True), args)
    before, size = pantheon.model, pantheon.net.nParams // 2
    lives = [SimpleNamespace(lifetime=12, annID=1)]
    after = pantheon.step([({1: [1.0] * size}, lives), ({}, [])])
    assert pantheon.args is args and (pantheon.tick, pantheon.quill.latest()) == (1, 12)
    assert np.array_equal(before[0], before[1]) and np.array_equal(after[0], before[0])
    np.testing.assert_allclose(after[1], before[1] - 0.001, atol=1e-6)

    again = Pantheon(Config(NPOP=2, MODELDIR=tmp_path), None)
    again.net.load()
    assert np.array_equal(again.step([({}, lives)]), after)
    assert forge.load_run(tmp_path).updates["update"].tolist() == [1, 2]


def test_rows_are_seeded_and_independent_unless_shared(tmp_path):
    model, twin = (Model(small_config(tmp_path), None) for _ in range(2))
    assert np.array_equal(model.model, twin.model)
    assert not np.array_equal(model.model, Model(small_config(tmp_path, run__seed=1)).model)
    assert [len(np.unique(rows, axis=0)) for rows in (model.shared(4), model.unshared(4))] == [1, 4]
    assert model.initModel().shape == (model.nParams // 3,)


def test_a_step_weights_by_samples_and_clips_to_five(tmp_path):
    config = small_config(tmp_path, optim__name="sgd", optim__lr=1, optim__anneal_updates=0)
    pantheon = Pantheon(config)
    before, ones = pantheon.model, np.ones(pantheon.model.shape[1])
    first = {0: 4 * ones, 1: 40 * ones}, [], {"samples": {0: 1, 1: 1}, "statistics": {"mood": 1}}
    second = {0: 0 * ones}, [], {"samples": {0: 3}, "statistics": {"mood": 2}}
    moved = before - pantheon.step([first, second])
    np.testing.assert_allclose(moved, np.outer([1, 5, 0], ones), atol=1e-5)
    assert forge.load_run(tmp_path).updates[["mood", "grad_clipped"]].iloc[0].tolist() == [1.5, 0.5]


def test_the_rate_falls_by_update_count_to_its_floor(tmp_path):
    config = small_config(tmp_path, optim__lr=1, optim__anneal_updates=2, optim__anneal_to=0.5)
    pantheon = Pantheon(config)
    for _ in range(4):
        pantheon.step([])
    assert forge.load_run(tmp_path).updates.lr.tolist() == [1, 0.75, 0.5, 0.5]


def test_a_world_that_is_still_filling_sets_no_unbeatable_best(tmp_path):
    pantheon = Pantheon(small_config(tmp_path))
    pantheon.step([({}, [], {"steps": np.array([300, 300, 400]), "births": 100})])
    assert (pantheon.quill.latest(), pantheon.net.saver.best) == (1000, 10)


@pytest.mark.parametrize(
    "recv", [None, ({},), ([1], []), ({}, [], 3), ({}, [], {"steps": [1]}), ({0: "text"}, [])]
)
def test_a_malformed_message_names_its_worker(tmp_path, recv):
    with pytest.raises(InputError, match="Worker 0"):
        Pantheon(small_config(tmp_path)).step([recv])
    assert not contents(tmp_path)


def test_a_new_server_harms_neither_a_run_nor_a_bare_log(trained, tmp_path):
    quill = Quill(tmp_path / "bare")
    quill.scrawl([{"lifetime": [1]}])
    quill.flush()
    before = contents(tmp_path)
    for folder in (trained, tmp_path / "bare"):
        with pytest.raises(InputError, match="already holds a run"):
            Pantheon(small_config(folder)).step([])
    assert contents(tmp_path) == before


def test_loading_the_best_in_mid_run_keeps_the_log_and_its_totals(tmp_path):
    pantheon = Pantheon(small_config(tmp_path))
    for lifetime in (9, 1, 1):
        pantheon.step([({}, {"lifetime": [lifetime]})])
        pantheon.net.load(best=True)
    assert forge.load_run(tmp_path).updates.agent_steps.tolist() == [9, 10, 11]
