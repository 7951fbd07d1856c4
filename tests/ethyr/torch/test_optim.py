import numpy as np
import pytest
import torch

from forge import InputError
from forge.ethyr.torch.optim import ManualAdam, ManualSGD

TWINS = [
    (ManualAdam, torch.optim.Adam, {"lr": 0.001, "weight_decay": 0.00001}),
    (
        ManualAdam,
        torch.optim.Adam,
        {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.3},
    ),
    (ManualSGD, torch.optim.SGD, {"lr": 0.1}),
    (ManualSGD, torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("ours", "theirs", "settings"), TWINS)
@pytest.mark.parametrize("sparse", [False, True])
def test_each_row_steps_as_in_torch(ours, theirs, settings, sparse):
    torch.manual_seed(0)
    params = torch.randn(4, 9, requires_grad=True)
    rows = [torch.nn.Parameter(row.detach().clone()) for row in params]
    opt, oracle = ours([params], **settings), theirs(rows, **settings)
    for _ in range(60):
        grads, active = torch.randn(4, 9), torch.rand(4) < (0.5 if sparse else 2)
        for row, grad, on in zip(rows, grads, active, strict=True):
            row.grad = grad.clone() if on else None
        opt.step(grads, rows=active.nonzero().flatten().tolist() if sparse else None)
        oracle.step()
    torch.testing.assert_close(params, torch.stack(rows), atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize(
    "rows", [[0, 2], [2, 0, 2], np.array([True, False, True]), torch.tensor([0, 2])]
)
def test_rows_are_indices_or_a_mask(rows):
    params = torch.zeros(3, 2)
    ManualSGD([params], lr=1).step(np.ones((3, 2)), rows=rows)
    assert params[:, 0].tolist() == [-1, 0, -1]


@pytest.mark.parametrize(
    ("shape", "rows"), [((2,), None), ((3, 2), [-1]), ((3, 2), [3]), ((3, 2), [0.5])]
)
def test_a_bad_step_changes_nothing(shape, rows):
    params = torch.zeros(3, 2)
    opt = ManualAdam([params])
    with pytest.raises(InputError):
        opt.step(torch.ones(shape), rows=rows)
    assert not params.any() and not opt.state["step"].any()


def test_another_optimisers_state_is_refused():
    with pytest.raises(InputError, match="ManualSGD.*does not fit"):
        ManualAdam([torch.zeros(3, 2)]).load_state_dict(ManualSGD([torch.zeros(3, 2)]).state_dict())
