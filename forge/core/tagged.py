"""Python's plain values in a form that TOML, JSON and checkpoints all give back unchanged.

Those formats have no tuples, no `None` and only text as keys. Such a value is written as a table
with one reserved name, as in `{"__tuple__": [1, 2]}`. All other data is written as it is.
"""

import base64
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from forge.core.errors import InputError, brief

_LONGEST_READABLE = 256  # A larger array is written as its bytes, which is far quicker.
_LARGEST_ARRAY = 2**24  # In bytes. Each checkpoint holds a copy of the settings.
_COLLECTIONS = (tuple, set, frozenset)
_NUMPY_KINDS = "biufU"


def encode(name: str, value: Any, keep: type = str) -> Any:
    """A copy of numbers, text, booleans, lists and tables alone.

    `name` is for the error. Text of the type `keep` is left as it is.
    """
    kind = type(value)
    if kind in (bool, int, float, str, keep):
        return value
    if value is None:
        return {"__none__": True}
    if isinstance(value, Mapping) and not hasattr(value, "__missing__"):
        if all(type(key) is str for key in value):
            return {key: encode(f"{name}.{key}", item, keep) for key, item in value.items()}
        return {"__dict__": encode(name, [list(pair) for pair in value.items()], keep)}
    if kind is list:
        return [encode(name, item, keep) for item in value]
    if kind in _COLLECTIONS:
        items = list(value) if kind is tuple else sorted(value, key=repr)
        return {f"__{kind.__name__}__": encode(name, items, keep)}
    if kind is range:
        return {"__range__": [value.start, value.stop, value.step]}
    if kind is bytes:
        return {"__bytes__": base64.b64encode(value).decode()}
    if isinstance(value, PurePath):
        return {"__path__": str(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and _is_simple(value.dtype):
        return {"__array__" if kind is np.ndarray else "__scalar__": _encoded_array(name, value)}
    if isinstance(value, np.dtype) and _is_simple(value):
        return {"__dtype__": value.str}
    if kind is type and issubclass(value, np.generic) and _is_simple(np.dtype(value)):
        return {"__numpy_type__": np.dtype(value).str}
    raise InputError(
        f"{name} cannot be stored with a run, as it holds the {kind.__name__} {brief(value)}. Give "
        "numbers, text, booleans, None, paths or NumPy arrays, in lists, tuples, sets and dicts. "
        "For any other object, write a function that makes the environment with it."
    )


def decode(name: str, value: Any) -> Any:
    """What was given to `encode`. Values that were never encoded pass through."""
    if type(value) is list:
        return [decode(name, item) for item in value]
    if type(value) is not dict:
        return value
    if len(value) != 1 or (tag := next(iter(value))) not in _DECODERS:
        return {key: decode(f"{name}.{key}", item) for key, item in value.items()}
    try:
        return _DECODERS[tag](decode(name, value[tag]))
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{name} holds a {tag} that is not valid: {error}.") from None


def _is_simple(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in _NUMPY_KINDS and dtype != np.longdouble


def _encoded_array(name: str, array: Any) -> dict[str, Any]:
    if array.nbytes > _LARGEST_ARRAY:
        raise InputError(
            f"{name} holds an array of {array.nbytes / 2**20:,.0f} MiB, and a run stores at most "
            f"{_LARGEST_ARRAY // 2**20} MiB. Write a function that loads it and makes the "
            "environment."
        )
    values = array.ravel().tolist() if array.size <= _LONGEST_READABLE else array.tobytes()
    return {"dtype": array.dtype.str, "shape": list(array.shape), "values": encode(name, values)}


def _dtype(text: str) -> np.dtype[Any]:
    if not _is_simple(dtype := np.dtype(text)):
        raise TypeError(f"{dtype} is no type of numbers or text")
    return dtype


def _array(stored: Mapping[str, Any]) -> np.ndarray:
    dtype, values = _dtype(stored["dtype"]), stored["values"]
    flat = np.frombuffer(values, dtype) if isinstance(values, bytes) else values
    return np.array(flat, dtype).reshape(stored["shape"])


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "__none__": lambda _: None,
    "__dict__": dict,
    "__tuple__": tuple,
    "__set__": set,
    "__frozenset__": frozenset,
    "__range__": lambda ends: range(*ends),
    "__bytes__": base64.b64decode,
    "__path__": Path,
    "__array__": _array,
    "__scalar__": lambda stored: _array(stored)[()],
    "__dtype__": _dtype,
    "__numpy_type__": lambda text: _dtype(text).type,
}
