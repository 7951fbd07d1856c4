"""Compiled twins of the pieces that networks share: layers, sampling and the loss.

`forge.ethyr.torch.categorical` and `forge.ethyr.torch.loss` define what these compute.
"""

import math

import numpy as np

from forge.core.jit import inlined, kernel
from forge.core.simd import LANES, ROOMY, load, multiply_add, splat, store, where_less
from forge.ethyr.torch.loss import Objective


@kernel
def add_product(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """`out += a @ b`. `a` may have any strides; the others are whole vectors wide."""
    rows, inner = a.shape
    fours = rows - rows % 4 if ROOMY else 0
    for lane in range(0, b.shape[1], LANES):
        # Rows taken together share each load of `b`, while their sums fit in the registers.
        for i in range(0, fours, 4):
            sum0, sum1 = load(out, (i, lane)), load(out, (i + 1, lane))
            sum2, sum3 = load(out, (i + 2, lane)), load(out, (i + 3, lane))
            row0, row1, row2, row3 = a[i], a[i + 1], a[i + 2], a[i + 3]
            for k in range(inner):
                vector = load(b, (k, lane))
                sum0 = multiply_add(splat(row0[k]), vector, sum0)
                sum1 = multiply_add(splat(row1[k]), vector, sum1)
                sum2 = multiply_add(splat(row2[k]), vector, sum2)
                sum3 = multiply_add(splat(row3[k]), vector, sum3)
            store(out, (i, lane), sum0)
            store(out, (i + 1, lane), sum1)
            store(out, (i + 2, lane), sum2)
            store(out, (i + 3, lane), sum3)
        for i in range(fours, rows - 1, 2):
            sum0, sum1, row0, row1 = load(out, (i, lane)), load(out, (i + 1, lane)), a[i], a[i + 1]
            for k in range(inner):
                vector = load(b, (k, lane))
                sum0 = multiply_add(splat(row0[k]), vector, sum0)
                sum1 = multiply_add(splat(row1[k]), vector, sum1)
            store(out, (i, lane), sum0)
            store(out, (i + 1, lane), sum1)
        for i in range(rows - rows % 2, rows):
            sum0 = load(out, (i, lane))
            for k in range(inner):
                sum0 = multiply_add(splat(a[i, k]), load(b, (k, lane)), sum0)
            store(out, (i, lane), sum0)


@kernel
def linear(x: np.ndarray, layer: np.ndarray, y: np.ndarray, relu: bool) -> None:
    """`y = x @ weight + bias`, where `layer[inputs + 1, outputs]` has the bias as its last row."""
    inputs, outputs = x.shape[1], layer.shape[1]
    for row in range(len(x)):
        for lane in range(0, outputs, LANES):
            store(y, (row, lane), load(layer, (inputs, lane)))
    add_product(x, layer, y)
    for row in range(len(x) if relu else 0):
        for lane in range(0, outputs, LANES):
            value = load(y, (row, lane))
            store(y, (row, lane), where_less(value, splat(0), splat(0), value))


@kernel
def linear_gradient(x: np.ndarray, d_y: np.ndarray, d_layer: np.ndarray) -> None:
    """Add the gradient of `linear` with respect to its layer."""
    add_product(x.T, d_y, d_layer)
    for lane in range(0, d_layer.shape[1], LANES):
        d_bias = load(d_layer, (x.shape[1], lane))
        for row in range(len(x)):
            d_bias += load(d_y, (row, lane))
        store(d_layer, (x.shape[1], lane), d_bias)


@kernel
def relu_gradient(y: np.ndarray, d_y: np.ndarray) -> None:
    """Zero `d_y` wherever the rectified output `y` is 0."""
    for row in range(len(y)):
        for lane in range(0, y.shape[1], LANES):
            passed = where_less(splat(0), load(y, (row, lane)), load(d_y, (row, lane)), splat(0))
            store(d_y, (row, lane), passed)


@inlined
def softmax(logits: np.ndarray, probs: np.ndarray) -> None:
    """Turn `logits` into log-probabilities, and fill `probs`."""
    if len(logits) == 1:
        logits[0], probs[0] = 0, 1
        return
    highest = logits[0]
    for index in range(1, len(logits)):
        highest = max(highest, logits[index])
    mass = np.float32(0)
    for index in range(len(logits)):
        probs[index] = math.exp(logits[index] - highest)
        mass += probs[index]
    shift, scale = highest + np.float32(math.log(mass)), np.float32(1) / mass
    for index in range(len(logits)):
        logits[index] -= shift
        probs[index] *= scale


@inlined
def choose(probs: np.ndarray, noise: float) -> int:
    """The first choice whose running total passes `noise`; if none does, the likeliest."""
    running, passed = np.float32(0), 0
    for index in range(len(probs)):
        running += probs[index]
        passed += running <= noise
    if passed < len(probs):
        return passed
    likeliest = 0
    for index in range(len(probs)):
        if probs[index] > probs[likeliest]:
            likeliest = index
    return likeliest


@inlined
def surrogate_gradient(
    objective: Objective, log_ratio: float, advantage: float, statistics: np.ndarray
) -> float:
    """The slope of the policy loss in the action's log-probability. Adds to `statistics`."""
    ratio = math.exp(np.float64(log_ratio))  # As wide as `bounded`, or the two would differ.
    bounded = min(max(ratio, 1 - objective.clip), 1 + objective.clip)
    statistics[0] -= min(ratio * advantage, bounded * advantage)
    statistics[3] += ratio - 1 - log_ratio
    statistics[4] += ratio != bounded
    return 0.0 if bounded * advantage < ratio * advantage else -ratio * advantage


@kernel
def value_gradient(objective: Objective, error: float, statistics: np.ndarray) -> float:
    statistics[1] += 0.5 * error * error
    return objective.value_weight * error


@inlined
def logit_gradient(
    objective: Objective,
    log_probs: np.ndarray,
    probs: np.ndarray,
    chosen: int,
    d_log_prob: float,
    statistics: np.ndarray,
) -> None:
    """Replace `probs` by the loss's gradient in the logits of one part of the action."""
    entropy = 0.0
    for index in range(len(probs)):
        entropy -= probs[index] * log_probs[index]
    statistics[2] += entropy
    for index in range(len(probs)):
        d_entropy = -probs[index] * (log_probs[index] + entropy)
        d_chosen = (index == chosen) - probs[index]
        probs[index] = d_log_prob * d_chosen - objective.entropy_weight * d_entropy
