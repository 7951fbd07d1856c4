import numpy as np
import pytest
import torch

import forge
from forge.ethyr.torch.param import getParameters
from forge.trinity import ANN
from tests.helpers import assert_same_run, resume, saved, small_config


def start(folder, weights, updates=0):
    return forge.train(small_config(folder), weights=weights, updates=updates, progress=False).path


@pytest.fixture
def net(tmp_path):
    torch.manual_seed(0)
    return ANN(small_config(tmp_path))


@pytest.mark.parametrize("form", ["module", "row", "tensor", "a row each"])
def test_members_start_from_the_weights_given(form, net, tmp_path):
    row = getParameters(net)
    rows = row + np.arange(3, dtype=np.float32)[:, None] * (form == "a row each")
    given = {
        "module": net,
        "row": row.astype(float),
        "tensor": torch.tensor(row),
        "a row each": rows,
    }
    np.testing.assert_array_equal(saved(start(tmp_path, given[form]))["params"], rows)


def test_training_leaves_them_alone_and_a_resume_needs_them_no_more(net, tmp_path):
    rows = np.tile(getParameters(net), (3, 1))
    whole = start(tmp_path / "whole", rows, updates=12)
    assert (rows == getParameters(net)).all() and (saved(whole)["params"].numpy() != rows).any()
    resume(start(tmp_path / "halves", net, updates=6), updates=12)
    assert_same_run(tmp_path / "halves", whole)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda row: row[1:], "shape"),
        (lambda row: np.stack([row, row]), "3 members"),
        (lambda row: torch.nn.Linear(2, 2), r"shape \(6,\)"),
        (lambda row: np.append(row[1:], np.nan), "finite"),
        (lambda row: np.append(row[1:], np.inf), "finite"),
        (lambda row: "bests.pth", "a module or an array"),
    ],
)
def test_bad_weights_are_refused_and_leave_no_run(spoil, words, net, tmp_path):
    with pytest.raises(forge.InputError, match=words):
        start(tmp_path / "run", spoil(getParameters(net)))
    assert not list(tmp_path.rglob("*.pth"))
    assert forge.status(start(tmp_path / "run", net))["updates"] == 0
