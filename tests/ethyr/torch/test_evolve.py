import numpy as np
import pytest
import torch

from forge.ethyr.torch import evolve
from forge.ethyr.torch.optim import ManualAdam, ManualSGD


def test_es_matches_the_analytic_gradient_of_a_quadratic():
    centre, peak = torch.tensor([1.0, -2.0, 0.5]), torch.tensor([0.0, 1.0, 2.0])
    curvature = torch.tensor([1.0, 0.5, 2.0])
    slope = -2 * curvature * (centre - peak)
    perturbation = evolve.Perturbation(seed=0, sigma=0.1, members=40_001)
    fitness = -(curvature * (perturbation.around(centre) - peak) ** 2).sum(1).numpy()
    torch.testing.assert_close(perturbation.gradient(fitness, centre), slope, atol=0.2, rtol=0)
    ranked = perturbation.gradient(evolve.centred_ranks(fitness), centre)
    assert torch.cosine_similarity(ranked, slope, 0) > 0.999


def test_samples_are_mirrored_and_an_odd_one_is_the_centre():
    rows = evolve.Perturbation(1, 0.5, 5).around(torch.ones(1, 4000))
    torch.testing.assert_close(rows[0:4:2] + rows[1:4:2], torch.full((2, 4000), 2.0))
    assert (rows[4] == 1).all() and not torch.equal(rows[0], rows[2])
    assert (rows[0] - 1).std() == pytest.approx(0.5, rel=0.05)


def test_ranks_are_centred_ties_share_one_and_nan_is_worst():
    ranks = evolve.centred_ranks(np.array([7, np.nan, 1e9, 7, -1e9]))
    assert ranks.tolist() == [0.125, -0.5, 0.5, 0.125, -0.25]
    assert evolve.centred_ranks(np.ones(4)).tolist() == [0] * 4
    order = evolve.ranking(np.array([np.nan, 2, -5, 9]), np.random.default_rng(0))
    assert order.tolist() == [3, 1, 2, 0]


def test_diversity_is_the_deviation_between_members():
    assert evolve.diversity(torch.tensor([[1.0, 10.0], [5.0, 14.0]])) == 2
    assert evolve.diversity(torch.tensor([[1.0, 10.0]])) == 0


@pytest.mark.parametrize("kind", [ManualAdam, ManualSGD])
@pytest.mark.parametrize("rows", [None, [0, 2]])
def test_a_rate_for_each_row_equals_an_optimiser_for_each(kind, rows):
    rates, start, grads = np.array([0.0, 0.1, 0.3]), torch.randn(3, 5), torch.randn(4, 3, 5)
    together, apart = start.clone(), [row[None].clone() for row in start]
    one = kind([together], lr=rates, weight_decay=0.1)
    each = [kind([row], lr=rate, weight_decay=0.1) for row, rate in zip(apart, rates, strict=True)]
    for gradient in grads:
        one.step(gradient, rows)
        for row in rows or range(3):
            each[row].step(gradient[row, None])
    torch.testing.assert_close(together, torch.cat(apart))
    assert torch.equal(together[0], start[0])
