"""Confidence intervals over independent samples, such as worlds or seeds."""

from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit


def half_width(samples: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Half the 95% interval of `statistic(samples)`, by the jackknife over the first axis.

    For a mean this is Student's interval. It is NaN with fewer than two samples.
    """
    if (count := len(samples)) < 2:
        return np.full(np.shape(statistic(samples)), np.nan)
    without = np.array([statistic(np.delete(samples, index, 0)) for index in range(count)])
    return stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * without.var(0))
