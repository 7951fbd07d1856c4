"""Running means and variances, which stay precise for numbers far from 0 or very close to it.

An array of *moments* is `[..., 3, columns]`: each column's count, mean and variance. Sums of
squares would be simpler to add up, but they lose a spread of 10 around 1.7e9 to rounding.
"""

from collections.abc import Sequence

import numpy as np

COUNT, MEAN, VARIANCE = range(3)


def pooled(parts: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """The moments of all the parts' numbers together. Their shapes must broadcast."""
    stack = parts if isinstance(parts, np.ndarray) else np.stack(np.broadcast_arrays(*parts))
    counts, means, variances = (stack[..., row, :] for row in (COUNT, MEAN, VARIANCE))
    total = counts.sum(0)
    shares = counts / np.maximum(total, 1)
    # Measured from one part's mean, a column that never varies keeps a variance of exactly 0.
    origin = np.take_along_axis(means, counts.argmax(0)[None], 0)[0]
    mean = origin + (shares * (means - origin)).sum(0)
    variance = (shares * (variances + (means - mean) ** 2)).sum(0)
    return np.stack([total, mean, variance], -2)


def from_shifted_sums(sums: np.ndarray) -> np.ndarray:
    """Moments from `[..., 4, columns]`: the count, an origin near the numbers, and the sums of
    their distances from it and of those distances' squares."""
    count, origin, total, squares = (sums[..., row, :] for row in range(4))
    divisor = np.maximum(count, 1)
    offset = total / divisor
    return np.stack([count, origin + offset, np.maximum(squares / divisor - offset**2, 0)], -2)


def mean_and_scale(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What standardises each column. One that has never varied is centred, and not scaled."""
    variance = moments[..., VARIANCE, :]
    return moments[..., MEAN, :].copy(), 1 / np.sqrt(np.where(variance > 0, variance, 1))
