"""Searching for the best row of a plain function."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.api.training import load_run, train
from forge.core.errors import InputError, brief
from forge.core.files import PathLike
from forge.core.settings import to_number

if TYPE_CHECKING:
    import numpy as np

    from forge.api.training import Callbacks
    from forge.embyr.notebook import Run
    from forge.trinity import Config, Search


def optimise(
    function: str | Callable[..., Any],
    *,
    size: int | None = None,
    start: Any = None,
    bounds: Any = None,
    algo: str | type[Search] | None = None,
    members: int | None = None,
    settings: Mapping[str, Any] | None = None,
    recipe: PathLike | Config | None = None,
    run: PathLike | None = None,
    seed: int | None = None,
    updates: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    until_score: float | None = None,
    workers: int | None = None,
    backend: str | None = None,
    ray_address: str | None = None,
    callbacks: Callbacks = None,
    progress: bool = True,
) -> Run:
    """Maximise a function of a vector with a search, such as CMA-ES, and return the `Run`.

    The result is in `run.best_row` and `run.best_fitness`. A candidate vector is called a row. For
    the limits, an update is one generation and a step is one evaluation of a row. The logged score
    is a generation's best fitness.

    To continue the search, call `resume` with the function as `env`. The other arguments are as
    for `train`.

    Args:
        function: It takes `[N, size]` rows of float64 and returns their `[N]` fitnesses, or takes
            one row and returns its fitness. NaN marks a row that could not be evaluated. It may
            instead return a dict with `fitness` and further columns for the log's `lives`.
        size: The length of a row. You can leave it out if `start` or `bounds` shows it.
        start: Where to start: a row, a row for each member, a `.npy` file of either, or a run
            whose best row is taken. By default each number is drawn from the standard normal
            distribution, or uniformly between its bounds.
        bounds: `(low, high)`, where each is one number or an array of `size`, or a list of `size`
            such pairs. `None` or infinity means no bound. The function never gets a row outside.
        algo: The name of a search, such as `"cmaes"`, or your subclass of `Search`.
        members: The number of rows in a generation.
    """
    if not (callable(function) or (isinstance(function, str) and ":" in function)):
        raise InputError(f"Give a function of the rows, or MODULE:NAME, not {brief(function)}.")
    rows = None if start is None else _first_rows(start)
    limits = {} if bounds is None else _bounds(bounds)
    if size is not None:
        size = to_number("size", size, int)
    elif rows is None and (size := max(map(len, limits.values()), default=0)) < 2:
        raise InputError("Give the size of a row (--size), or a row to start from (--start).")
    if rows is not None and size not in (None, rows.shape[-1]):
        raise InputError(f"size is {size}, but the row to start from has {rows.shape[-1]} numbers.")
    size = size if rows is None else rows.shape[-1]
    return train(
        recipe,
        env=function,
        weights=rows,
        algo=algo,
        members=members,
        settings={**(settings or {}), **limits, "env.dimensions": size},
        run=run,
        seed=seed,
        updates=updates,
        steps=steps,
        seconds=seconds,
        until_score=until_score,
        workers=workers,
        backend=backend,
        ray_address=ray_address,
        callbacks=callbacks,
        progress=progress,
    )


def _bounds(given: Any) -> dict[str, list[float]]:
    """Return the settings `env.low` and `env.high`."""
    import numpy as np

    from forge.ethyr.search.bounds import UNBOUNDED

    try:
        sides: list[Any] = given.split(",") if isinstance(given, str) else list(given)
        if len(sides) != 2 or (all(np.shape(side) == (2,) for side in sides) and _are_pairs(given)):
            sides = list(zip(*sides, strict=True))
        low, high = (
            np.array([missing if own is None else own for own in np.ravel(side)], float)
            for side, missing in zip(sides, (-np.inf, np.inf), strict=True)
        )
        if len(low) and len(high) and not np.isnan([*low, *high]).any():
            limits = {"env.low": low, "env.high": high}
            return {name: own.clip(-UNBOUNDED, UNBOUNDED).tolist() for name, own in limits.items()}
    except InputError:
        raise
    except (TypeError, ValueError):
        pass
    raise InputError(
        "bounds must be (low, high), each a number or one for each of a row's, or a list of such "
        f"pairs, not {brief(given)}."
    )


def _are_pairs(given: Any) -> bool:
    """Whether two rows of two bounds are a pair for each number, and not the lows and the highs."""
    if isinstance(given, tuple) != isinstance(given[0], tuple):
        return isinstance(given[0], tuple)
    (first, second), (third, fourth) = given
    if None not in (first, second, third, fourth):
        as_pairs, as_sides = first < second and third < fourth, first < third and second < fourth
        if not (as_pairs and as_sides) or second == third:
            return as_pairs
    raise InputError(
        f"The bounds {brief(given)} can be read in two ways. Write a tuple of lists, "
        "([low, low], [high, high]), or a list of tuples, [(low, high), (low, high)]."
    )


def _first_rows(start: Any) -> np.ndarray:
    import numpy as np
    import torch

    from forge.trinity.checkpoints import elites, saved_policy

    if isinstance(start, str | os.PathLike) and Path(start).expanduser().is_dir():
        return load_run(start).best_row
    if isinstance(start, str | os.PathLike) and elites.split(start)[1]:
        rows = saved_policy.read(Path(start), best=False).weights.numpy()
        return rows if len(rows) > 1 else rows[0]
    try:
        given = start.detach().cpu() if torch.is_tensor(start) else start
        if isinstance(start, str | os.PathLike):
            named = os.fspath(start).lower().endswith(".npy")
            given = np.load(Path(start).expanduser()) if named else os.fspath(start).split(",")
        rows = np.asarray(given)
        if rows.ndim in (1, 2) and rows.size and rows.dtype.kind in "iufU":
            return rows.astype(float)
    except OSError as error:
        raise InputError(f"Cannot read {start}: {error.strerror}.") from None
    except (TypeError, ValueError, EOFError):
        pass
    raise InputError(
        f"start must be a row of numbers, rows, a .npy file of them, or a run, not {brief(start)}."
    )
