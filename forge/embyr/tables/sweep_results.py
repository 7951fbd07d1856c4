"""A sweep's folder as scores and their statistics, with all that had to be left out."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from forge.blade.lib import run_files, sweep_files
from forge.blade.lib.sweep_files import Champion, CurvePoint, Entry, column_of, spelled
from forge.core.cells import as_cell
from forge.core.errors import InputError, unknown
from forge.embyr.tables import aggregates
from forge.embyr.tables.aggregates import FEWEST_SEEDS, Estimate, has_enough_seeds
from forge.embyr.tables.comparison import as_text, experiment
from forge.embyr.tables.curves import LIFETIME, measure, pooled_scores
from forge.embyr.tables.run import Run, is_of_a_function

TASK = "env.id"
MOST_COMPARED = 20

_LAST_PART = 10  # A training score is that of the last of this many stretches.
_BY_TRAINING = (
    "These runs are ranked by their mean training score in their last tenth, and not by what they "
    "found, as their champions have not been played. Give the sweep's command again: it plays "
    "them, and trains no finished run."
)
_FEW_SEEDS = 10
_MOST_NAMED = 10
_COLUMNS = ["statistic", "variant", "against", "value", "low", "high", "runs"]
_COLUMNS += ["task", "seed", "agent_steps", "run", "measure", "unfinished", "cpu_seconds"]
_POINTS = 100
_UNEQUAL = 1.25  # A ratio of two variants' CPU time that is worth a note


class Results(NamedTuple):
    runs: pd.DataFrame
    """For each that counts: its `run`, `variant`, `task`, `seed`, `agent_steps`, `cpu_seconds`,
    `score` and `curve`, which is a table of the last three over training."""
    means: dict[str, Estimate]
    """Each variant's interquartile mean, from the highest down."""
    improvements: dict[tuple[str, str], Estimate]
    measure: str
    notes: list[str]


def results_by_species(folder: Path, metric: str | None = None) -> dict[str, Results]:
    """Rank each species separately. Runs without species are under the empty name."""
    runs = (folder / entry.name for entry in sweep_files.read(folder).runs)
    finished = (
        name
        for run in runs
        for name, own in run_files.populations(run).items()
        if sweep_files.finish_of(own)
    )
    return {name: results(folder, name, metric) for name in sorted(set(finished)) or [""]}


def results(folder: Path, species: str = "", metric: str | None = None) -> Results:
    listing, paths = sweep_files.read(folder), {}
    metric = listing.metric if metric is None else metric
    for entry in listing.runs:
        populations = run_files.populations(run := folder / entry.name)
        # A finished run of other species is no part of this ranking. An unfinished one is named.
        if species in populations or not any(map(sweep_files.finish_of, populations.values())):
            paths[entry.name] = populations.get(species, run)
    played = any((own := sweep_files.finish_of(path)) and own.champion for path in paths.values())
    entries = [entry for entry in listing.runs if entry.name in paths]
    read = {e.name: _read(folder, e, paths[e.name], played, metric) for e in entries}
    lacking = [paths[name] for name, own in read.items() if own == _lack_of(metric)]
    if lacking and all(isinstance(own, str) for own in read.values()):
        logged = Run(lacking[0]).updates.dropna(axis=1, how="all").columns
        raise unknown("metric", str(column_of(metric)), [sweep_files.CHAMPION, *logged])
    reasons = dict.fromkeys(own for own in read.values() if isinstance(own, str))
    notes = [
        f"Left out, as {reason}: {_some([name for name, own in read.items() if own == reason])}."
        for reason in reasons
    ]
    runs = pd.DataFrame([own for own in read.values() if not isinstance(own, str)])
    if len(runs):
        tasks = runs.task.nunique()
        whole = runs.groupby("variant").task.transform("nunique") == tasks
        if not whole.all():
            partial = _some(list(runs.variant[~whole].unique()))
            notes.append(f"Left out, for want of a run in every environment: {partial}.")
        runs = runs[whole]
    if not len(runs):
        raise InputError(" ".join([f"The sweep in {folder} has nothing to compare yet.", *notes]))
    notes += _caveats(runs, listing.varied)
    measured, scaled = " or ".join(runs.measure.unique()), runs.score
    if tasks > 1:
        measured = "normalised score"
        low, high = (runs.groupby("task").score.transform(end) for end in ("min", "max"))
        scaled = ((runs.score - low) / (high - low)).fillna(0.5)
        notes.append("In each environment, the sweep's worst run counts as 0 and its best as 1.")
    scores = {
        str(variant): [task.to_numpy() for _, task in own.groupby(runs.task)]
        for variant, own in scaled.groupby(runs.variant, sort=False)
    }
    means = {variant: aggregates.interquartile_mean(own) for variant, own in scores.items()}
    means = dict(sorted(means.items(), key=lambda item: -item[1].value))
    if len(means) > MOST_COMPARED:
        notes.append(f"Only the best {MOST_COMPARED} variants are drawn, and compared in pairs.")
    improvements = {}
    for one, other in itertools.combinations(list(means)[:MOST_COMPARED], 2):
        better = aggregates.probability_of_improvement(scores[one], scores[other])
        improvements[one, other] = better
        improvements[other, one] = Estimate(1 - better.value, 1 - better.high, 1 - better.low)
    return Results(runs, means, improvements, measured, notes)


def verdict(found: Results) -> str:
    """How sure it is that the top variant is the best, by its probabilities of improvement."""
    top, *rest = list(found.means)[:MOST_COMPARED]
    lows = {name: found.improvements[top, name].low for name in rest}
    kinds: dict[str, Callable[[float], Any]] = {
        "With 95% confidence for each pair, it is better than": lambda low: low > 0.5,
        "These seeds do not show that it is better than": lambda low: low <= 0.5,
        "There are too few seeds to say whether it is better than": np.isnan,
    }
    named = {words: [name for name in rest if test(lows[name])] for words, test in kinds.items()}
    sentences = [f"{words}: {_some(names)}." for words, names in named.items() if names]
    return " ".join([f"The top variant is {top}.", *sentences]) if rest else ""


def notes_of(by_species: Mapping[str, Results]) -> list[str]:
    """Return each note once. A note that does not apply to all species names its own."""
    notes = (
        note if all(note in own.notes for own in by_species.values()) else f"{name}: {note}"
        for name, found in by_species.items()
        for note in found.notes
    )
    return list(dict.fromkeys(notes))


def as_csv(by_species: Mapping[str, Results]) -> bytes:
    tables = {as_cell(name): _table(found) for name, found in by_species.items()}
    table = pd.concat(tables, names=["species"]).reset_index(0, drop=not any(by_species))
    return table.to_csv(index=False).encode(errors="backslashreplace")


def _table(found: Results) -> pd.DataFrame:
    counts = found.runs.variant.value_counts()
    rows = [
        {"statistic": "iqm", "variant": variant, **mean._asdict(), "runs": counts[variant]}
        for variant, mean in found.means.items()
    ]
    rows += [
        {"statistic": "improvement", "variant": one, "against": other, **better._asdict()}
        for (one, other), better in found.improvements.items()
    ]
    scores: Any = found.runs.rename(columns={"score": "value"}).assign(statistic="score")
    table = pd.DataFrame([*rows, *scores.to_dict("records")], columns=_COLUMNS, dtype=object)
    for column in ("variant", "against", "task"):
        table[column] = table[column].map(as_cell, na_action="ignore")
    return table


def _read(
    folder: Path, entry: Entry, path: Path, played: bool, metric: str | None
) -> dict[str, Any] | str:
    """Return the row of the run's population in `path`, or why it has none.

    `played` says whether any champion of the sweep has been scored.
    """
    failed = sweep_files.error_file(folder / entry.name).exists()
    if (finish := sweep_files.finish_of(path)) is None:
        return "failed" if failed else "not finished"
    try:
        run = Run(path)
        if max(run.updates["update"], default=0) != finish.updates:
            return "changed since the sweep finished with it"
        column, sign = column_of(metric), -1 if str(metric).startswith("-") else 1
        points = pd.DataFrame(sweep_files.curve_of(path), columns=CurvePoint._fields, dtype=float)
        curve = points = points[points["update"] <= finish.updates]
        if column:
            if column not in run.updates or not np.isfinite(run.updates[column]).any():
                return _lack_of(metric)
            curve = _logged_curve(run, sign * run.updates[column].astype(float), points)
            found: dict[str, Any] = {"score": curve.score.iloc[-1], "measure": metric}
            found["own_offset"] = column == "qd_score" and _has_own_offset(run)
        elif is_of_a_function(run):
            found = {"score": run.best_fitness if finish.updates else np.nan}
            curve = _logged_curve(run, run.updates.score.cummax(), points)
            found |= {"measure": "the best row's fitness"}
        elif finish.champion:
            found = _champions_score(run, finish.champion)
        elif played:
            return "failed" if failed else "not scored yet (give the sweep's command again)"
        else:
            found = _training_score(run)
    except InputError:
        return "damaged"
    if not np.isfinite(found["score"]):
        return "without a score"
    settings = experiment(run)
    values = {name: value for name, value in entry.values.items() if name != TASK}
    return {
        "run": entry.name,
        "path": path,
        "variant": ", ".join(f"{k} = {_shown(v)}" for k, v in values.items()) or "all runs",
        "task": as_text(settings.get(TASK)),
        "seed": entry.seed,
        "agent_steps": int(max(run.updates.agent_steps, default=0)),
        "cpu_seconds": points.cpu_seconds.max(),
        "curve": curve[(curve.cpu_seconds > 0) & (curve.agent_steps > 0) & curve.score.notna()],
        "limits": finish.limits,
        "settings": settings,
        **{"by_training": False, "early": False, "unfinished": 0, "own_offset": False} | found,
    }


def _lack_of(metric: str | None) -> str:
    return f"they have not logged {column_of(metric)}"


def _logged_curve(run: Run, scores: pd.Series, points: pd.DataFrame) -> pd.DataFrame:
    """Some of the `scores`, which are by update, with the last. CPU time is known at `points`."""
    updates, known = run.updates, np.flatnonzero(np.isfinite(scores))
    if not len(known):
        return points[:0]
    rows = known[np.unique(np.geomspace(1, len(known), _POINTS).round().astype(int)) - 1]
    curve = updates.iloc[rows][["update", "agent_steps"]].assign(score=scores.iloc[rows])
    if points.empty:
        return curve.assign(cpu_seconds=np.nan)
    timed = np.interp(points["update"], updates["update"], updates.seconds)
    cpu = np.interp(updates.seconds.iloc[rows], [0, *timed], [0, *points.cpu_seconds])
    return curve.assign(cpu_seconds=cpu)


def _has_own_offset(run: Run) -> bool:
    """Whether the run's QD score may count from its own lowest fitness, and not from 0."""
    return "offset" not in run.config.get("archive", {}) and bool(run.updates.score.min() < 0)


def _champions_score(run: Run, champion: Champion) -> dict[str, Any]:
    what = "lifetime" if measure(run) == LIFETIME else "return"
    against = f" against {', '.join(champion.opponents)}" if champion.opponents else ""
    measured = f"the champion's mean {what}{against}"
    return {"score": champion.score, "measure": measured, "unfinished": champion.unfinished}


def _training_score(run: Run) -> dict[str, Any]:
    """All that can be said of a sweep that an earlier release stored."""
    curve = pooled_scores(run, _LAST_PART, by_member=False).score if len(run.updates) else None
    if curve is None or (scores := curve[np.isfinite(curve)]).empty:
        return {"score": np.nan}
    return {
        "score": float(scores.iloc[-1]),
        "measure": f"{measure(run)} in training",
        "by_training": True,
        "early": scores.index[-1] != curve.index[-1],
    }


def _shown(value: Any) -> str:
    """Text is quoted unless it is one word, so that no two values read the same."""
    plain = isinstance(value, str) and value.isidentifier()
    return value if plain and value not in ("true", "false", "null") else spelled(value)


def _caveats(runs: pd.DataFrame, varied: list[str]) -> list[str]:
    notes, cells = [_BY_TRAINING] * bool(runs.by_training.any()), runs.groupby(["variant", "task"])
    if unfinished := list(runs.run[runs.unfinished > 0]):
        notes.append(
            "Lives that outlasted the play count as they stood, so a lifetime is a lower bound and "
            f"a return is the return so far, for: {_some(unfinished)}."
        )
    if (runs.groupby("task").measure.nunique() > 1).any():
        measures = _some(list(runs.measure.unique()))
        notes.append(f"The variants are different games, and were scored differently: {measures}.")
    limits = {
        ", ".join(f"{limit:,.12g} {k}" for k, limit in own.items() if f"run.{k}" not in varied)
        for own in runs.limits
    }
    if len(limits) > 1:
        notes.append(f"The runs were trained to different limits: {_some(sorted(limits))}.")
    spent = runs.groupby("variant").cpu_seconds.mean()
    by_time = "run.seconds" not in varied and all("seconds" in own for own in runs.limits)
    if by_time and spent.max() > _UNEQUAL * spent.min():
        notes.append(
            f"In the same seconds, {spent.idxmax()} had {spent.max():,.3g} CPU-seconds a run and "
            f"{spent.idxmin()} had {spent.min():,.3g}. Their workers differ, some stopped early, "
            "or the machine was busy. Compare them on the curves against CPU time."
        )
    if runs.own_offset.any():
        notes.append(
            "These QD scores cannot be compared: fitness is negative, so each run counts from its "
            "own lowest. Set archive.offset to a fitness that is lower than any."
        )
    apart = {
        key
        for _, own in cells.settings
        for key in set().union(*own)
        if len({spelled(settings.get(key)) for settings in own}) > 1
    }
    if apart:
        notes.append(f"The seeds of a variant differ in {_some(sorted(apart))}.")
    if early := list(runs.run[runs.early]):
        notes.append(f"Scored earlier, for want of a score in the last tenth: {_some(early)}.")
    sizes = cells.size()
    if not sizes.groupby("variant").agg(lambda own: has_enough_seeds(list(own))).all():
        notes.append(f"Too few seeds give no interval. It takes {FEWEST_SEEDS} in one environment.")
    elif (fewest := sizes.min()) < _FEW_SEEDS:
        notes.append(f"With as few as {fewest} seeds, the means' intervals tend to be too narrow.")
    return notes


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
    return "; ".join(names[:_MOST_NAMED]) + rest
