"""Starting, continuing and opening runs."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.api.arguments import Assign, BySpecies, OwnCode
from forge.api.changes import Changes, in_folder, with_defaults
from forge.api.own_code import for_each_species
from forge.blade.lib import run_files
from forge.core.errors import InputError
from forge.core.files import Anchored, PathLike

if TYPE_CHECKING:
    from forge.embyr.notebook import Run
    from forge.trinity import Callback, Config, Trinity
    from forge.trinity.smith import Native

    Algo = str | type
    OneCallback = Callback | type[Callback] | Callable[..., None] | str
    Callbacks = OneCallback | Sequence[OneCallback] | None

logger = logging.getLogger(__name__)


def train(
    recipe: PathLike | Config | None = None,
    *,
    run: PathLike | None = None,
    seed: int | None = None,
    updates: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    until_score: float | None = None,
    members: int | None = None,
    algo: Algo | Mapping[str, Algo] | None = None,
    workers: int | None = None,
    backend: str | None = None,
    ray_address: str | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    env: OwnCode = None,
    network: BySpecies = None,
    loss: BySpecies = None,
    measures: OwnCode = None,
    assign: Assign = None,
    weights: Any = None,
    start: PathLike | None = None,
    best: bool = False,
    trinity: Trinity | None = None,
    callbacks: Callbacks = None,
    progress: bool = True,
) -> Run:
    """Train a population of policies in a new run, and return the `Run` when training stops.

    Training stops at the first limit that it reaches: `updates`, `steps`, `seconds` or
    `until_score`. With no limit, it goes on until you interrupt it.

    You can give your own code as the object itself, or by its name, as `"module:name"`. In a run
    of several species, `algo`, `network`, `loss` and `weights` may each be a dict by species.

    Args:
        recipe: The settings to start from: a recipe's name, a TOML file or a `Config`. The
            default is `forage`, or `general` if you give an `env`.
        run: The folder for the checkpoints and the log. The default is a new one under `logs/`.
        seed: The seed of every random generator.
        updates: Stop after this many updates. An update is one rollout with its optimiser steps,
            or one generation of a search.
        steps: Stop after this many agent-steps, counted over all agents and worlds.
        seconds: Stop after this many seconds of training.
        until_score: Stop when the moving average of the score reaches this.
        members: The number of policies in the population.
        algo: An algorithm's name, such as `"ppo"`, or your subclass of `Learner` or `Algorithm`.
        workers: The number of workers, which play the worlds in parallel.
        backend: Where the workers run: `inline` (in this process), `process` or `ray`.
        ray_address: The Ray cluster to join, as `HOST:PORT` or `auto`.
        device: `cpu`, `cuda` or `cuda:N`.
        settings: Changes to the recipe's settings, as in `{"optim.lr": 0.01}`.
        env: The environment: `"compiled:NAME"`, `"gym:ID"`, `"envpool:ID"`, a subclass of
            `CompiledEnv`, or a function or class that makes an environment.
        network: Your network: a class or function that takes the observation space and the
            action space, and returns an `nn.Module`.
        loss: Your loss: a function of a `Minibatch`, which replaces the algorithm's loss.
        measures: For quality diversity: a function that takes the table of lives, and returns
            further columns that `archive.measures` can name.
        assign: A function `assign(agent, world)` that returns the number of the member that plays
            a PettingZoo agent.
        weights: The members' first weights: a run, a checkpoint file, a module, or an array with
            a row for each member. A species that is not in it starts from random weights.
        start: A run or checkpoint file to continue from, as a new run. Unlike `weights`, it also
            brings the optimiser's state and, unless you give a recipe, the old run's settings.
        best: Take the best checkpoint of `start`, in place of its latest.
        trinity: A `Trinity` of your subclasses of `Pantheon`, `God` and `Sword`.
        callbacks: A `Callback`, a function to call after each update, or a list of those.
        progress: Whether to show progress on standard error.
    """
    changes = Changes.among(locals())
    from forge.trinity.smith import Native
    from forge.trinity.species.populations import with_first_weights
    from forge.trinity.species.settings import settled

    if start is not None:
        if weights is not None:
            raise InputError("Give start= or weights=, not both.")
        config = _building_on(start, best, recipe, changes, trinity)
    elif best:
        raise InputError("--best (best=) chooses a checkpoint of --from (start=): give that.")
    else:
        config = settled(changes.applied_to(changes.recipe_config(recipe)))
        config = with_defaults(with_first_weights(config, weights), recipe, changes.names())
    return _run(Native(in_folder(config, run, recipe), None, trinity, callbacks), progress)


def resume(
    run: PathLike,
    *,
    best: bool = False,
    updates: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    until_score: float | None = None,
    workers: int | None = None,
    backend: str | None = None,
    ray_address: str | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    env: OwnCode = None,
    network: BySpecies = None,
    loss: BySpecies = None,
    measures: OwnCode = None,
    assign: Assign = None,
    algo: Algo | Mapping[str, Algo] | None = None,
    trinity: Trinity | None = None,
    callbacks: Callbacks = None,
    progress: bool = True,
) -> Run:
    """Continue a run exactly from its latest checkpoint, and return the `Run` when it stops.

    A run does not store code. If you trained it with your own `env`, `network`, `loss`, `measures`,
    `assign`, `algo`, `trinity` or `callbacks`, give them again. With no limit given, the limits of
    the last call apply. The other arguments are as for `train`.

    Args:
        run: The run's folder.
        best: Continue from the weights and optimiser of the best checkpoint.
        updates: Stop when the run has this many updates, the earlier ones included.
        steps: Stop when the run has this many agent-steps, the earlier ones included.
        seconds: Stop after this many further seconds of training.
        settings: Changes for the rest of the run. They are logged in the run's `events`.
    """
    changes = Changes.among(locals())
    from forge.trinity.runs.amendment import amendments, with_edits_as_given
    from forge.trinity.runs.folder import open_config
    from forge.trinity.runs.resume import without_outdated_settings
    from forge.trinity.smith import Native

    stored = with_edits_as_given(open_config(run))
    changes = changes._replace(code=for_each_species(run, changes.code, to_train=True))
    config = changes.applied_to(without_outdated_settings(stored, changes.applied_to(stored)))
    native = Native(config.updated({"LOAD": True, "BEST": best}), None, trinity, callbacks)
    native.amendments = amendments(stored, config, changes.settings)
    return _run(native, progress)


def status(run: PathLike) -> dict[str, Any]:
    """Return a summary of a run at its latest checkpoint. The run may still be training.

    Args:
        run: The run's folder.

    Returns:
        A dict with the `score`, the `best_score`, the totals `updates`, `agent_steps` and `lives`,
        and the time taken. A run of several species has the status of each in `species`.
    """
    from forge.trinity.runs import folder

    if not (each := {name: folder.status(own) for name, own in run_files.species(run).items()}):
        return folder.status(run)
    first = min(each.values(), key=lambda own: own["updates"])
    shared = {
        name: first[name] for name in ("env", "updates", "train_seconds", "train_cpu_seconds")
    }
    totals = {name: sum(own[name] for own in each.values()) for name in ("agent_steps", "lives")}
    return {"run": str(Path(run).expanduser()), **shared, **totals, "species": each}


def load_run(run: PathLike) -> Run:
    """Open a run's folder as a `Run`, which has its settings and its log. It does not need torch.

    Args:
        run: The run's folder. The run may still be training.
    """
    from forge.embyr.notebook import Run

    return Run(run)


def _building_on(
    start: PathLike,
    best: bool,
    recipe: PathLike | Config | None,
    changes: Changes,
    trinity: Trinity | None,
) -> Config:
    """Return the config of a new run whose populations begin as those of `start`."""
    from forge.trinity import Config, load_config
    from forge.trinity.runs.folder import open_config
    from forge.trinity.runs.origin import Origin
    from forge.trinity.species.populations import with_each_changed
    from forge.trinity.species.settings import settled

    origins = {name: Origin(own, best) for name, own in run_files.species(start).items()}
    origins = origins or {"": Origin(start, best)}
    if (first := next(iter(origins.values()))).classes and trinity is None:
        first.check_needs_no_sword()  # The other classes affect training, not the policy.
        used = " and ".join(first.classes.values())
        logger.warning("%s was trained with your own %s, which this run lacks.", start, used)
    if "" in origins or isinstance(recipe, Config):
        config = first.settings_for(recipe, changes.applied_to)
    else:
        config = open_config(start).updated({"MODELDIR": Config().MODELDIR})
        config = config if recipe is None else load_config(recipe, config)
    config = settled(changes.applied_to(config))
    if (config.env.assign == "species") == ("" in origins):
        raise InputError(f"A run from {start} has species if that has, and else none.")

    def begun(own: Config) -> Config:
        if (origin := origins.get("", origins.get(own.env.species))) is None:
            raise InputError(f"{start} has no species of that name.")
        return origin.start(own)

    return with_each_changed(config, begun)


def _run(native: Native, progress: bool) -> Run:
    from forge.core.jit import has_compiled
    from forge.embyr.text.progress import Progress
    from forge.ethyr.torch.device import gpu_present
    from forge.trinity.task import is_survival

    config = native.config
    if config.TEST:
        raise InputError("TEST=True trains nothing. Use `forge eval`, or forge.evaluate().")
    title = f"Training in {config.MODELDIR}. Ctrl-C saves and stops."
    if config.run.device == "cpu" and gpu_present():
        title += "\nThere is a GPU here: --device cuda would use it."

    def measure() -> str:
        return "lifetime" if native.pantheon.net.task.info.scoring.counts_steps else "score"

    best = "evaluation" if config.evaluation.interval else "average"
    best = "so far" if config.env.dimensions else best
    if progress and not has_compiled("world") and is_survival(config):
        print("Compiling kernels and making maps: a minute or two, once.", file=sys.stderr)
    place = Anchored(Path(config.MODELDIR))
    with Progress(title, measure, best) if progress else contextlib.nullcontext() as display:
        if display and not config.env.dimensions:
            native.before_workers = lambda: display.add_to_title(_paths_of(native))
        native.run(display and (lambda _: display.of_species(native.rows)))
    if progress and (advice := native.how_to_train_longer()):
        print(advice, file=sys.stderr)
    return load_run(place.shown)


def _paths_of(native: Native) -> str:
    from forge.trinity.inspection.paths import as_lines, describe_paths

    populations = {
        name: describe_paths(part.pantheon.net.task, part.plan.trinity, native.step_watchers)
        for name, part in native.parts.items()
    }
    return "\n".join(as_lines(populations))
