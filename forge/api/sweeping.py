"""Training a grid of runs."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.api.arguments import Assign, BySpecies, OwnCode, as_list, count
from forge.api.changes import Changes, with_defaults
from forge.core.errors import InputError, brief, shortened
from forge.core.files import PathLike

if TYPE_CHECKING:
    from forge.api.training import Callbacks
    from forge.trinity import Config, Trinity

_MOST_RUNS = 10_000
_WORKERS = "run.workers"


def sweep(
    recipe: PathLike | Config | None = None,
    *,
    run: PathLike,
    seeds: int = 1,
    vary: Mapping[str, Sequence[Any]] | None = None,
    metric: str | None = None,
    jobs: int | None = None,
    seed: int | None = None,
    updates: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    until_score: float | None = None,
    members: int | None = None,
    algo: BySpecies = None,
    workers: int | None = None,
    backend: str | None = None,
    ray_address: str | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    env: OwnCode = None,
    network: BySpecies = None,
    loss: BySpecies = None,
    measures: OwnCode = None,
    assign: Assign = None,
    trinity: Trinity | None = None,
    callbacks: Callbacks = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Train a run for each seed and each combination of some settings' values.

    Called again, it skips the runs that are finished and resumes the others. The arguments that
    are not listed here are as for `train`, and the limits are each run's totals.

    Args:
        run: The folder that holds all the runs.
        seeds: How many seeds each combination is trained with.
        vary: The values to try, as in `{"optim.lr": [1e-3, 3e-3]}`. A setting of one species is
            named `species.NAME.SETTING`.
        metric: What the sweep's report ranks by, as for `report`. It is checked before training.
        jobs: How many runs train at once. The default is as many as the cores can hold.
        seed: The first seed.
        settings: Changes for every run, or a function that returns a run's changes when it is
            given that run's varied values and its `run.seed`.

    Returns:
        `runs`, each with its `run`, `seed`, `values`, `state` and `error`, and the folders of those
        that `failed`. A failure is logged as a warning, and not raised.
    """
    changes = Changes.among(locals())
    seeds, jobs = count("seeds", seeds) or 1, count("jobs", jobs)
    axes = _axes(vary, seeds)

    from forge.core.compare import same
    from forge.trinity.config.training import LIMITS
    from forge.trinity.species.settings import settled
    from forge.trinity.sweeps import effects, grid, listing
    from forge.trinity.sweeps.runner import train_all
    from forge.trinity.trinity import checked

    derive = settings if callable(settings) else None
    changes = changes._replace(settings={}) if derive else changes
    axes = grid.checked(axes, given := changes.names())
    if axes.keys() & (no_limits := {f"run.{limit}": None for limit in LIMITS}).keys():
        changes = changes._replace(limits=changes.limits or no_limits)

    @functools.cache
    def base(env_id: str | None) -> Config:
        """Return the base config for an environment, which chooses the default recipe."""
        own = changes._replace(
            settings={**changes.settings, **({"env.id": env_id} if env_id else {})}
        )
        return own.applied_to(own.recipe_config(recipe))

    def tell(news: str) -> None:
        if progress:
            print(news, file=sys.stderr, flush=True)

    def base_for(values: Mapping[str, Any]) -> Config:
        return base(str(values["env.id"]) if "env.id" in values else None)

    if not str(run).strip():
        raise InputError("A sweep needs a folder: --run DIR.")
    folder = Path(run).expanduser()
    points = list(grid.points(base_for, axes, seeds, folder.absolute(), derive))
    for index, point in enumerate(points):
        config = before = settled(point.config)
        fixed = [*given, *axes, *point.derived]
        if recipe is None and "algo.name" in axes and _WORKERS not in map(grid.true_name, fixed):
            # With the same number of cores, a limit in seconds is the same budget for every method.
            config = config.updated({_WORKERS: 1}).as_preset(config.given)
        config = with_defaults(config, recipe, fixed)
        old = before.flat()
        suited = [name for name, value in config.flat().items() if not same(value, old.get(name))]
        points[index] = point._replace(config=config, suited=suited)
    points = effects.checked(listing.with_defaults_as_begun(points), list(axes), checked(trinity))
    outcomes = train_all(folder, points, trinity, as_list(callbacks), jobs, tell, metric)
    runs = [
        {
            "run": str(folder / point.name),
            "seed": point.config.run.seed,
            "values": point.exact_values,
            "state": state,
            "error": error,
        }
        for point, (state, error) in zip(points, outcomes, strict=True)
    ]
    return {"runs": runs, "failed": [own["run"] for own in runs if own["state"] == "failed"]}


def _axes(vary: Any, seeds: int) -> dict[str, Sequence[Any]]:
    """Check `vary`, and refuse a grid that is too large before any of it is built."""
    if not isinstance(vary := {} if vary is None else vary, Mapping):
        raise InputError(f"vary maps settings to lists of values, and cannot be {brief(vary)}.")
    for name, values in vary.items():
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f"What is varied must be a setting's name, not {brief(name)}.")
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
            raise InputError(f"To vary {shortened(name)}, give a list, not {brief(values)}.")
        if not len(values):
            raise InputError(f"{shortened(name)} is varied over no values.")
    sizes = [len(values) for values in vary.values()]
    if (total := seeds * math.prod(sizes)) > _MOST_RUNS:
        factors = " x ".join([f"{seeds:,} seeds", *(f"{size:,} values" for size in sizes)])
        raise InputError(
            f"A sweep has at most {_MOST_RUNS:,} runs, and this has {total:,}: {factors}."
        )
    return {name: list(values) for name, values in vary.items()}
