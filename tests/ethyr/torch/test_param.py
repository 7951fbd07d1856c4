from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from forge import InputError
from forge.ethyr.torch.param import getGrads, getParameters, setParameters, unflatten, zeroGrads


@given(st.lists(st.integers(1, 6), min_size=2, max_size=5), st.booleans())
def test_the_flat_layout_is_torchs_and_round_trips(widths, bias):
    ann = nn.Sequential(*(nn.Linear(a, b, bias) for a, b in pairwise(widths)))
    ann.gain = nn.Parameter(torch.tensor(1.0))
    flat = np.arange(len(getParameters(ann)), dtype=np.float32)
    setParameters(ann, flat)
    assert getParameters(ann).dtype == np.float32
    assert np.array_equal(getParameters(ann), flat)
    assert nn.utils.parameters_to_vector(ann.parameters()).tolist() == flat.tolist()
    population = unflatten(ann, torch.from_numpy(np.stack([flat, -flat])))
    for name, parameter in ann.named_parameters():
        assert torch.equal(population[name][1], -parameter)


def test_vectors_are_copied_not_shared():
    ann, flat = nn.Linear(2, 1, bias=False), np.ones(2, np.float32)
    setParameters(ann, flat)
    flat[:] = getParameters(ann)[:] = 7
    assert ann.weight.tolist() == [[1, 1]]


def test_gradients_are_read_and_zeroed():
    ann = nn.Linear(2, 1)
    (ann.weight * torch.tensor([2, 3])).sum().backward()
    assert getGrads(ann).tolist() == [2, 3, 0]
    zeroGrads(ann)
    assert getGrads(ann).tolist() == [0, 0, 0]


def test_a_vector_of_another_length_is_refused():
    with pytest.raises(InputError, match="3 weights"):
        setParameters(nn.Linear(2, 1), np.zeros(4))
