"""The statistics of Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

A variant's scores are one array for each task, with an item for each seed. Intervals are at 95%.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.stats import norm, trim_mean

Scores = Sequence[np.ndarray]

RESAMPLES = 10_000
FEWEST_SEEDS = 5
"""With fewer, even the whole range of the runs misses their median in one case of eight or more."""
_AT_ONCE = 500


class Estimate(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan
    """Both ends are NaN if there are too few seeds for an interval."""


def has_enough_seeds(sizes: Sequence[int]) -> bool:
    """Each task needs two. Together they must show as much spread as one task's `FEWEST_SEEDS`."""
    return min(sizes) > 1 and sum(sizes) - len(sizes) >= FEWEST_SEEDS - 1


def trimmed_mean(scores: np.ndarray, axis: int = 0) -> np.ndarray:
    return trim_mean(scores, 0.25, axis)


def interquartile_mean(scores: Scores) -> Estimate:
    """The mean of all runs but the lowest and the highest quarter.

    The interval is the percentiles of a stratified bootstrap, which draws each task's seeds anew.
    """
    value = float(trimmed_mean(np.concatenate(scores)))
    if not has_enough_seeds(list(map(len, scores))):
        return Estimate(value)
    rng = np.random.default_rng(0)  # The same runs give the same report.
    resampled = [
        trimmed_mean(np.hstack([rng.choice(own, (_AT_ONCE, len(own))) for own in scores]), 1)
        for _ in range(RESAMPLES // _AT_ONCE)
    ]
    return Estimate(value, *np.percentile(resampled, (2.5, 97.5)).tolist())


def probability_of_improvement(ours: Scores, theirs: Scores) -> Estimate:
    """That a run of ours beats one of theirs, on a task chosen at random. A tie counts half.

    The interval holds each probability under which the estimate is within 1.96 standard errors
    (Newcombe, 2006). A bootstrap would give 1 to 1 whenever a few runs all happen to win.
    """
    wins = [(np.sign(x[:, None] - y) + 1) / 2 for x, y in zip(ours, theirs, strict=True)]
    value = float(np.mean([own.mean() for own in wins]))
    m, n = np.transpose([own.shape for own in wins])
    if not (has_enough_seeds(m.tolist()) and has_enough_seeds(n.tolist())):
        return Estimate(value)
    limit = norm.isf(0.025) ** 2

    def excess(p: float) -> float:
        shared = ((m + n) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))
        variance = p * (1 - p) * ((1 + shared) / (m * n)).sum() / len(wins) ** 2
        return (value - p) ** 2 - limit * variance

    inside = min(max(value, 1e-9), 1 - 1e-9)
    low, high = (end if end == value else brentq(excess, inside, end) for end in (0.0, 1.0))
    return Estimate(value, low, high)
