"""Running statistics of observations and returns, kept for each member."""

from collections.abc import Mapping

import numpy as np

LIMIT = 10.0
"""Normalised observations and rewards are clipped to plus or minus this."""

_SMALLEST_VARIANCE = 1e-8


def empty_moments(members: int, widths: Mapping[str, int]) -> np.ndarray:
    """`[P, 3, features + 1]`: counts, sums and sums of squares. The last column is the return's.

    Moments are merged by adding them.
    """
    return np.zeros((members, 3, sum(widths.values()) + 1))


class Normaliser:
    """A worker's view: the server's moments, fixed for an update, and those that it gathers.

    `widths` names the observations to normalise, and says how many numbers each holds.
    """

    def __init__(self, members: int, widths: Mapping[str, int], slots: int = 0) -> None:
        ends = np.cumsum([0, *widths.values()])
        self._columns = {name: slice(*ends[i : i + 2]) for i, name in enumerate(widths)}
        self.returns = np.zeros(slots)
        """Each slot's discounted sum of rewards so far."""
        self.load(empty_moments(members, widths))

    def load(self, moments: np.ndarray) -> None:
        self._known, self.gathered = moments.copy(), np.zeros_like(moments)
        self._mean, self._scale = _mean_and_scale(moments)

    def apply(self, seen: Mapping[str, np.ndarray], members: np.ndarray) -> dict[str, np.ndarray]:
        result = dict(seen)
        for name, columns in self._columns.items():
            values = seen[name].reshape(len(members), -1) - self._mean[members, columns]
            values = (values * self._scale[members, columns]).clip(-LIMIT, LIMIT)
            result[name] = values.astype(np.float32).reshape(seen[name].shape)
        return result

    def gather(self, seen: Mapping[str, np.ndarray], members: np.ndarray) -> None:
        for name, columns in self._columns.items():
            self._add(seen[name].reshape(len(members), -1), members, columns)

    def gather_rewards(
        self, slots: np.ndarray, members: np.ndarray, rewards: np.ndarray, discounts: np.ndarray
    ) -> None:
        self.returns[slots] = discounts * self.returns[slots] + rewards
        self._add(self.returns[slots, None], members, slice(-1, None))

    def reward_scale(self) -> np.ndarray:
        """`[P]`. It counts the rollout in hand, so that even the first is learned from at scale."""
        return _mean_and_scale(self._known + self.gathered)[1][:, -1]

    def _add(self, values: np.ndarray, members: np.ndarray, columns: slice) -> None:
        """`members` is sorted."""
        starts = np.flatnonzero(np.concatenate([[True], members[1:] != members[:-1]]))
        powers = np.empty((len(values), 3, values.shape[1]))
        powers[:, 0], powers[:, 1] = 1, values
        np.square(powers[:, 1], out=powers[:, 2])
        self.gathered[members[starts], :, columns] += np.add.reduceat(powers, starts)


def _mean_and_scale(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = np.maximum(moments[:, 0], 1)
    mean = moments[:, 1] / count
    variance = np.where(count > 1, moments[:, 2] / count - mean**2, 1)
    return mean, 1 / np.sqrt(np.maximum(variance, _SMALLEST_VARIANCE))
