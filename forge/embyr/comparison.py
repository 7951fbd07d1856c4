"""Several runs side by side. Those that differ only in their seed are one experiment."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from forge.core.errors import InputError
from forge.core.files import PathLike
from forge.core.intervals import half_width
from forge.core.settings import flatten
from forge.embyr.curves import learning_curve
from forge.embyr.run import Run, opened

Runs = PathLike | Iterable[PathLike]

# These say how long and where a run goes on, and leave the experiment as it is.
_INCIDENTAL = {"run.seed", "run.updates", "run.steps", "run.seconds", "run.backend", "run.device"}
_INCIDENTAL |= {"run.workers", "run.worker_timeout", "run.worker_restarts", "run.ray_address"}
_INCIDENTAL |= {"checkpoint.seconds", "checkpoint.snapshots"}
_LONGEST_LABEL = 48


class Group(NamedTuple):
    label: str
    runs: dict[str, Run]


def compare_runs(*runs: Runs, points: int = 100) -> pd.DataFrame:
    """For each `group` and `agent_steps`: the mean `score` over its `seeds`, from `low` to `high`.

    That is Student's 95% interval, and NaN for one seed. A group's rows cover the steps that all
    of its seeds have reached.
    """
    parts = [
        over_seeds(seed_curves(group, points), points).assign(group=group.label)
        for group in groups(named(runs))
    ]
    table = pd.concat(parts, ignore_index=True)
    return table[["group", "agent_steps", "score", "low", "high", "seeds"]]


def differing_settings(*runs: Runs) -> pd.DataFrame:
    """A row for each setting on which the runs differ, and a column for each run."""
    settings = {name: flat_settings(run) for name, run in named(runs).items()}
    rows = {
        key: [own.get(key) for own in settings.values()]
        for key in _differing([own for own in settings.values() if own])
    }
    table = pd.DataFrame(list(rows.values()), list(rows), list(settings), dtype=object)
    return table.rename_axis("setting")


def named(runs: Iterable[Runs]) -> dict[str, Run]:
    """Each run once, by the end of its path: the folder's name, or enough to tell it apart."""
    found: dict[tuple[str, ...], Run] = {}
    for given in runs:
        several = isinstance(given, Iterable) and not isinstance(given, str)
        for run in map(opened, given if several else [given]):  # type: ignore[arg-type]
            if not any(run.path.samefile(other.path) for other in found.values()):
                found[tuple(os.path.abspath(run.path).split(os.sep))] = run  # noqa: PTH100, PTH206
    if not found:
        raise InputError("Give at least one run.")
    length = 1
    while len({parts[-length:] for parts in found}) < len(found):
        length += 1
    # A file's name may be any bytes, and a page or a figure needs text.
    return {
        os.fsencode("/".join(parts[-length:])).decode(errors="backslashreplace"): run
        for parts, run in found.items()
    }


def groups(runs: Mapping[str, Run]) -> list[Group]:
    found: dict[str, dict[str, Run]] = {}
    for name, run in runs.items():
        key = json.dumps(_experiment(run), sort_keys=True, default=str) if run.config else name
        found.setdefault(key, {})[name] = run
    experiments = [_experiment(next(iter(own.values()))) for own in found.values()]
    keys = _differing(experiments)
    labels = [", ".join(f"{key} = {own.get(key)}" for key in keys) for own in experiments]
    readable = keys and max(map(len, labels)) <= _LONGEST_LABEL
    return [
        Group(label if readable and len(own) > 1 else _by_names(list(own)), own)
        for label, own in zip(labels, found.values(), strict=True)
    ]


def _by_names(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def seed_curves(group: Group, points: int) -> list[pd.Series]:
    """A curve for each seed. Runs of one seed are not independent, so only the longest counts."""
    longest: dict[Any, pd.Series] = {}
    for run in group.runs.values():
        curve = learning_curve(run, points=points, by_member=False).score.dropna()
        seed = flat_settings(run).get("run.seed")
        if len(curve) and (seed not in longest or curve.index[-1] > longest[seed].index[-1]):
            longest[seed] = curve
    return list(longest.values())


def over_seeds(curves: list[pd.Series], points: int) -> pd.DataFrame:
    steps = score = spread = np.zeros(0)
    if curves:
        start, end = max(own.index[0] for own in curves), min(own.index[-1] for own in curves)
        finest = max(
            (own.index[(own.index >= start) & (own.index < end)] for own in curves), key=len
        )
        steps = np.append(finest, end)[-points:]
        samples = np.array([np.interp(steps, own.index, own) for own in curves])
        score, spread = samples.mean(0), half_width(samples, lambda sample: sample.mean(0))
    columns = {"score": score, "low": score - spread, "high": score + spread}
    return pd.DataFrame({"agent_steps": steps.astype(int), **columns, "seeds": len(curves)})


def flat_settings(run: Run) -> dict[str, Any]:
    """With `code.god` and the like, for what the user gave the run that no setting names."""
    code = run.provenance[-1].get("code", {}) if run.provenance else {}
    return dict(flatten({**run.config, "code": code}))


def _experiment(run: Run) -> dict[str, Any]:
    return {key: value for key, value in flat_settings(run).items() if key not in _INCIDENTAL}


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if len({repr(own.get(key)) for own in settings}) > 1]
