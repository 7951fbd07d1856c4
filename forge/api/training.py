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
    """Start a run, and return it when it stops.

    With no limit, training goes on until it is interrupted. Your own code may be given as the
    object or as `"module:name"`. In a run of species, `algo`, `network`, `loss` and `weights` may
    each be a mapping from a species' name to its own.

    Args:
        recipe: A recipe's name, a TOML file or a `Config`. The default is `forage`, or `general`
            if you give another environment.
        run: The run's folder. The default is a new one under `logs/`.
        seed: The seed of every random generator.
        updates: Stop when the run has made this many updates.
        steps: Stop when its agents have taken this many steps in all.
        seconds: Stop after this much training in this call.
        until_score: Stop when the smoothed score reaches this.
        members: The size of the population.
        algo: An algorithm's name, or your subclass of `Learner` or `Algorithm`.
        workers: How many workers share the worlds.
        backend: Where the workers run: `inline`, `process` or `ray`.
        ray_address: The Ray cluster to join, as `HOST:PORT` or `auto`.
        device: `cpu`, `cuda` or `cuda:N`.
        settings: Changes to any settings, as in `{"optim.lr": 0.01}`.
        env: `"compiled:NAME"`, `"gym:ID"`, `"envpool:ID"`, a subclass of `CompiledEnv`, or a
            function or class that makes an environment.
        network: Makes a module from an observation space and an action space.
        loss: A function of a `Minibatch`, to minimise in place of the learner's loss.
        measures: A function of `lives` that gives further columns for `archive.measures` to name.
        assign: `assign(agent, world)` gives the member that plays a PettingZoo agent.
        weights: What the members start from: a run, a checkpoint file, a module or rows of
            weights. Species that it has nothing for start from new weights.
        start: A run or checkpoint file to build on. Unlike `weights`, it also brings the state
            of the optimiser and, unless you give a recipe, its settings.
        best: Take the best checkpoint of `start`, in place of its latest.
        trinity: Your subclasses of `Pantheon`, `God` and `Sword`.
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
    """Continue a run exactly where its latest checkpoint left it, and return it when it stops.

    The arguments that are not listed here are as for `train`. `updates` and `steps` are totals for
    the run, and with no limit given the last ones apply. A run holds no code, so give it your own
    `env`, `network`, `loss`, `measures`, `assign`, `algo`, `trinity` and `callbacks` again.

    Args:
        run: The run's folder.
        best: Go on from the weights and optimiser of its best checkpoint.
        settings: Changes for the rest of the run. They are logged among its events.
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
    """How a run stood at its latest checkpoint. It may still be training.

    Args:
        run: The run's folder. A run of species gives totals, and each one's status in `species`.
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
    """A run's `config`, and its `lives` and `updates` as pandas tables. It needs no torch.

    Args:
        run: The run's folder.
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
