"""Calling the function that a run optimises, whether it takes many rows at once or a single row."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from forge.blade.env import Columns
from forge.core.errors import InputError, brief
from forge.core.signatures import parameters_of
from forge.trinity.config import Config

FITNESS = "fitness"
_OUR_COLUMNS = ("update", "worker", "member", "lifetime", "reward")
_AGREEMENT = 1e-5  # A function that works in float32 rounds a batch and a row differently.


class Objective:
    """The user's function of `[N, D]` rows or of one `[D]` row. The first call finds out which.

    Trial calls leave `rng` as they found it, so that a resumed run, which makes them again, draws
    the same noise.
    """

    def __init__(
        self, config: Config, changes: Mapping[str, Any], rng: np.random.Generator
    ) -> None:
        self.function, self._rng = bound(config, changes, rng), rng
        self._may_batch, self._is_tried = config.env.vector, False
        self._stand_in = next(iter(config.nsga2.objectives), FITNESS)
        self.batched: bool | None = None
        """Whether it is given all rows at once, or `None` while each batch is checked. A value
        from before a resume is kept if the function, which may have been edited since, can be
        called in both ways."""

    def __call__(self, rows: np.ndarray) -> Columns:
        """`fitness` and any other columns, with a number for each row."""
        if not self._may_batch:
            return self._one_by_one(rows)
        if self._is_tried:
            return self._together(rows) if self.batched else self._one_by_one(rows)
        columns = self._first_call(rows)
        if self.batched and len(rows) > 1 and (rows == rows[0]).all():
            self.batched = None  # Equal rows can hide that it mixes them up, so it is tried again.
        self._is_tried = self.batched is not None
        return columns

    def _together(self, rows: np.ndarray) -> Columns:
        columns = _columns(self.function(rows.copy()), self._stand_in)  # It may edit its rows.
        for name, column in columns.items():
            if column.shape != (len(rows),):
                raise InputError(
                    f"The function is given {len(rows)} rows at once, so its {name} must have "
                    f"shape ({len(rows)},), not {column.shape}."
                    + " Return several objectives as a mapping, by name."
                    * (column.ndim > 1)
                )
        return columns

    def _alone(self, row: np.ndarray) -> Columns:
        columns = _columns(self.function(row.copy()), self._stand_in)
        for name, column in columns.items():
            if column.size != 1:
                raise InputError(
                    f"The function is given one row, so its {name} must be one number, not an "
                    f"array of shape {column.shape}."
                )
        return columns

    def _one_by_one(self, rows: np.ndarray) -> Columns:
        results = [self._alone(row) for row in rows]
        names = dict.fromkeys(name for result in results for name in result)
        return {
            name: np.array([own[name].item() if name in own else np.nan for own in results])
            for name in names
        }

    def _first_call(self, rows: np.ndarray) -> Columns:
        before = self._rng.bit_generator.state
        try:
            together = self._together(rows)
        except Exception as error:
            self._rng.bit_generator.state = before
            if isinstance(alone := self._trial(self._alone, rows[-1]), Exception):
                if repr(alone) != repr(error):
                    error.add_note(f"With a single row, it fails too: {alone}")
                raise
        else:
            self.batched = self._is_batched(rows, together[FITNESS])
            if self.batched is not False:
                return together
        self.batched, self._rng.bit_generator.state = False, before
        return self._one_by_one(rows)

    def _is_batched(self, rows: np.ndarray, fitness: np.ndarray) -> bool | None:
        """Test a function that returned a number for each row, as that can happen by accident.

        `None` means that these numbers are right, but those of another batch may not be.
        """
        count, size = rows.shape
        is_declared = list(parameters_of(self.function))[:1] == ["rows"]
        like_a_row = abs(count - size) <= 1
        if is_declared and not like_a_row:
            return True
        alone = self._trial(self._alone, rows[-1])
        if isinstance(alone, Exception) or alone[FITNESS].ndim:
            return True
        # `sum(x ** 2)` adds the rows up, and gives as many numbers as a row has.
        others = np.resize(rows, (3 if count == 2 else 2, size))
        if like_a_row and isinstance(self._trial(self._together, others), Exception):
            return False
        if self.batched is not None:
            return self.batched
        if is_declared:
            return True
        if np.isclose(alone[FITNESS], fitness[-1], _AGREEMENT, 0, equal_nan=True):
            return None  # A penalty that mixes the rows up may not have been active yet.
        # The function is noisy, or mixes the rows up as `x @ c - np.sum(x ** 2)` does. Single rows
        # are then right, unless it compares rows on purpose and gives every lone row one value.
        each = self._trial(self._one_by_one, rows)
        return isinstance(each, Exception) or (
            len(np.unique(each[FITNESS])) == 1 < len(np.unique(fitness))
        )

    def _trial(
        self, call: Callable[[np.ndarray], Columns], given: np.ndarray
    ) -> Columns | Exception:
        before = self._rng.bit_generator.state
        try:
            return call(given)
        except Exception as error:
            return error
        finally:
            self._rng.bit_generator.state = before


def bound(
    config: Config, changes: Mapping[str, Any], rng: np.random.Generator | None = None
) -> Callable[[np.ndarray], Any]:
    """The function with its own copy of `env.kwargs` and their `changes`, and `rng` if it asks."""
    function, kwargs = config.own_code("env"), copy.deepcopy({**config.env.kwargs, **changes})
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # A built-in function may have none.
        return functools.partial(function, **kwargs)
    if "rng" in signature.parameters:
        kwargs.setdefault("rng", rng)
    try:
        signature.bind(None, **kwargs)
    except TypeError as error:
        raise InputError(
            f"The function {config.env.id} is called with the rows and env.kwargs: {error}."
        ) from None
    return functools.partial(function, **kwargs)


def _columns(result: Any, stand_in: str) -> Columns:
    """Copies of what the function returned, by name. With no fitness, `stand_in` serves as it."""
    given = result if isinstance(result, Mapping) else {FITNESS: result}
    if FITNESS not in given and stand_in not in given:
        raise InputError(f"The function returned {brief(list(given))}, and no {stand_in!r}.")
    columns = {name: _column(name, values) for name, values in given.items()}
    return columns if FITNESS in columns else columns | {FITNESS: columns[stand_in].copy()}


def _column(name: Any, values: Any) -> np.ndarray:
    if not (isinstance(name, str) and name.isidentifier()) or name in _OUR_COLUMNS:
        raise InputError(
            f"The function returned a column {brief(name)}. It needs a plain name, and none of "
            f"{', '.join(_OUR_COLUMNS)}."
        )
    try:
        column = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, RuntimeError):
        column = np.asarray(None)
    if column.dtype.kind not in "biuf":
        raise InputError(f"The function's {name} must be real numbers, not {brief(values)}.")
    return column.astype(float)
