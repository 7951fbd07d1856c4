"""Comparing settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def same(first: Any, second: Any) -> bool:
    """`==` for plain data, but NaN is the same as NaN, and arrays are compared as wholes."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        both = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
        alike = both and (first.dtype, first.shape) == (second.dtype, second.shape)
        return alike and first.tobytes() == second.tobytes()
    if isinstance(first, list | tuple) or isinstance(second, list | tuple):
        alike = any(isinstance(first, kind) and isinstance(second, kind) for kind in (list, tuple))
        return alike and len(first) == len(second) and all(map(same, first, second))
    return bool(first == second or (first != first and second != second))
