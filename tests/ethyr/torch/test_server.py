import numpy as np
import pytest
import torch

from forge import InputError
from forge.ethyr.torch.optim import ManualAdam, ManualSGD
from forge.ethyr.torch.server import Gradients, ParameterServer


@pytest.fixture
def server():
    params = torch.zeros(3, 2)
    return ParameterServer(params, ManualSGD([params], lr=1), clip=5)


def test_it_averages_over_the_senders_and_then_clips(server):
    server.step(server.average([{0: [12, 1], 1: [-3, -9]}, {0: np.array([-4, 2])}, {}, None]))
    assert server.params.tolist() == [[-4, -1.5], [3, 5], [0, 0]]
    norms = np.hypot(4, 1.5) + np.hypot(3, 9)
    assert server.statistics() == pytest.approx({"grad_norm": norms / 2, "grad_clipped": 0.25})


def test_sample_counts_weight_the_average(server):
    pushes = [{0: [4, 4]}, {0: [0, 8]}]
    assert server.average(pushes, [{0: 3}, [1, 0, 0]])[0].tolist() == [3, 5]
    dense = [Gradients(torch.full((3, 2), x), np.array([n, 0, 0])) for x, n in [(4.0, 3), (8.0, 1)]]
    assert {m: row.tolist() for m, row in server.average(dense).items()} == {0: [5, 5]}


@pytest.mark.parametrize("samples", [{1: 2}, {0: -1}, {0: np.nan}])
def test_bad_sample_counts_are_refused(server, samples):
    with pytest.raises(InputError, match="Worker 0: member 0"):
        server.average([{0: [1, 1]}], [samples])


def test_huge_but_finite_gradients_are_clipped(server):
    server.step(server.average([{0: [3e38, 3e38]}]))
    assert server.params[0].tolist() == [-5, -5]


def test_dense_gradients_can_be_edited_like_a_dict():
    gradients = Gradients(torch.ones(3, 2), np.array([4, 0, 2]))
    gradients[0] *= 2
    gradients[1] = [7, 7]
    del gradients[2]
    assert {m: row.tolist() for m, row in gradients.items()} == {0: [2, 2], 1: [7, 7]}
    assert gradients.samples.tolist() == [4, 1, 0] and -1 not in gradients


def test_a_copied_row_takes_its_optimiser_state_along():
    params = torch.zeros(3, 2)
    server = ParameterServer(params, ManualAdam([params]), clip=None)
    server.step(server.average([{0: [1, -2]}]))
    server.copy_rows([0], [2])
    server.step(server.average([{0: [-1, 5], 2: [-1, 5]}]))
    assert params[0].all() and torch.equal(params[0], params[2])
