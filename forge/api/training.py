"""The public functions. Each imports what it needs, so that `import forge` is instant."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.core.errors import InputError, unknown
from forge.core.files import PathLike
from forge.core.settings import to_number

if TYPE_CHECKING:
    from forge.embyr.run import Run
    from forge.trinity import Algorithm, Config, Trinity
    from forge.trinity.actor import Actor

OwnCode = str | Callable[..., Any] | None
Assign = Callable[[Any, int], int] | None

_SCRIPTED = "scripted:"


def train(
    recipe: PathLike | Config | None = None,
    *,
    run: PathLike | None = None,
    seed: int | None = None,
    updates: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    members: int | None = None,
    algo: str | type[Algorithm] | None = None,
    workers: int | None = None,
    backend: str | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    env: OwnCode = None,
    network: OwnCode = None,
    assign: Assign = None,
    trinity: Trinity | None = None,
    progress: bool = True,
) -> Run:
    """Start a run from a recipe's name, a TOML file or a `Config`, and return it when it stops.

    `run` is its folder, by default a new one under `logs/`. `settings` changes any setting, as
    in `{"optim.lr": 0.01}`. Without a limit, training goes on until it is interrupted.

    `env` is `"gym:ID"`, or makes an environment. `network` makes a module from an observation
    and an action space. Either may be `"module:callable"`. `assign(agent, world)` gives a
    PettingZoo agent its member. `algo` is an algorithm's name, or a subclass of `Algorithm`.
    With no recipe, `forage` is used, or `general` for another `env`.
    """
    from forge.trinity import Config, load_config
    from forge.trinity.recipes import default_recipe

    if isinstance(recipe, Config):
        config = recipe
    else:
        named = {k: v for k, v in _flat(settings).items() if k.strip().lower() == "env.id"}
        base = default_recipe(Config().updated(named).using(env))
        recipe = base if recipe is None else recipe
        config = load_config(recipe, base if env or named else None)
    config = _limited(config, updates, steps, seconds).updated(settings or {})
    config = config.using(env, network, assign, algo)
    options = {"seed": seed, "workers": workers, "backend": backend, "device": device}
    config = _given(config, {"NPOP": members, "run": options})
    if run is None and config.MODELDIR == Config().MODELDIR:
        run = _new_folder("run" if isinstance(recipe, Config) else Path(recipe).stem)
    return _run(
        config.updated({"MODELDIR": Path(run or config.MODELDIR).expanduser()}), trinity, progress
    )


def resume(
    run: PathLike,
    *,
    best: bool = False,
    updates: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    workers: int | None = None,
    backend: str | None = None,
    device: str | None = None,
    env: OwnCode = None,
    network: OwnCode = None,
    assign: Assign = None,
    algo: str | type[Algorithm] | None = None,
    trinity: Trinity | None = None,
    progress: bool = True,
) -> Run:
    """Continue a run from its latest checkpoint, or from the weights and optimiser of its best.

    `updates` and `steps` are totals for the run. With no limit given, the last ones apply. A
    run holds no code: give it your own `env`, `network`, `assign`, `algo` or `trinity` again.
    """
    from forge.trinity.folder import open_config

    config = _limited(open_config(run), updates, steps, seconds).using(env, network, assign, algo)
    options = {"workers": workers, "backend": backend, "device": device}
    return _run(_given(config, {"LOAD": True, "BEST": best, "run": options}), trinity, progress)


def status(run: PathLike) -> dict[str, Any]:
    """How a run stood at its latest checkpoint. It may still be training."""
    from forge.trinity import folder

    return folder.status(run)


def evaluate(
    run: PathLike,
    *,
    best: bool = False,
    maps: PathLike | Sequence[PathLike] | None = None,
    ticks: int | None = None,
    episodes: int | None = None,
    greedy: bool = False,
    seed: int = 0,
    device: str = "cpu",
    settings: Mapping[str, Any] | None = None,
    env: OwnCode = None,
    network: OwnCode = None,
    assign: Assign = None,
    trinity: Trinity | None = None,
) -> dict[str, Any]:
    """Play a run's members together, or `"scripted:NAME"`, and return their scores.

    Survival worlds use the `maps` files, or else terrain that no run trains on. Worlds last
    `ticks`, or until every member has ended `episodes` lives. Nothing is written to the run.
    """
    from forge.blade.scripted import SCRIPTS
    from forge.trinity import evaluation, folder, load_config
    from forge.trinity.config import SURVIVAL
    from forge.trinity.trinity import checked

    if ticks is not None and episodes is not None:
        raise InputError("Give either ticks or episodes, not both.")
    script = None
    if isinstance(run, str) and run.lower().startswith(_SCRIPTED):
        if (script := SCRIPTS.get(run[len(_SCRIPTED) :].lower())) is None:
            raise unknown("scripted agent", run[len(_SCRIPTED) :], SCRIPTS)
        config = load_config()
    else:
        config = folder.open_config(run).updated({"LOAD": True, "BEST": best})
    if maps is not None and not isinstance(maps, str | os.PathLike):
        maps = list(maps)
    config = config.updated({"world.maps": ()}).updated(settings or {}).using(env, network, assign)
    if script and config.env.id != SURVIVAL:
        raise InputError("Scripted agents play the survival world only.")
    config = _given(config, {"run": {"seed": seed, "device": device}, "world.maps": maps or None})
    return evaluation.evaluate(
        config,
        checked(trinity),
        script=script,
        ticks=_count("ticks", ticks),
        episodes=_count("episodes", episodes),
        greedy=greedy,
    )


def load_policy(
    run: PathLike,
    member: int = 0,
    *,
    best: bool = False,
    network: OwnCode = None,
    greedy: bool = False,
    seed: int = 0,
) -> Actor:
    """One member of a run, or of a checkpoint file, as a function from observation to action."""
    from forge.trinity import actor

    member = to_number("member", member, int)
    return actor.load(Path(run).expanduser(), member, best, network, greedy, seed)


def load_run(run: PathLike) -> Run:
    """A run's `config`, and its `lives` and `updates` as pandas tables. It needs no torch."""
    from forge.embyr.run import Run

    return Run(run)


def _run(config: Config, trinity: Trinity | None, progress: bool) -> Run:
    from forge.embyr.progress import Progress
    from forge.ethyr.torch.device import gpu_present
    from forge.trinity.config import SURVIVAL
    from forge.trinity.smith import Native

    if config.TEST:
        raise InputError("TEST=True trains nothing. Use `forge eval`, or forge.evaluate().")
    title = f"Training in {config.MODELDIR}. Ctrl-C saves and stops."
    if config.run.device == "cpu" and gpu_present():
        title += "\nThere is a GPU here: --device cuda would use it."
    measure = "lifetime" if config.env.id == SURVIVAL else "score"
    with Progress(title, measure) if progress else contextlib.nullcontext() as display:
        Native(config, None, trinity).run(display)
    return load_run(config.MODELDIR)


def _given(config: Config, options: Mapping[str, Any]) -> Config:
    return config.updated({k: value for k, value in _flat(options).items() if value is not None})


def _flat(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    from forge.trinity.config import flatten

    return dict(flatten(settings or {}))


def _limited(config: Config, updates: Any, steps: Any, seconds: Any) -> Config:
    """Limits that are given replace all the old ones, which might otherwise stop a run first."""
    limits = {"updates": updates, "steps": steps, "seconds": seconds}
    return (
        config.updated({"run": limits}) if any(v is not None for v in limits.values()) else config
    )


def _count(name: str, value: Any) -> int | None:
    if value is not None and (value := to_number(name, value, int)) < 1:
        raise InputError(f"{name} must be at least 1, not {value}.")
    return value


def _new_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folders = (Path("logs", f"{stem}-{n}" if n else stem) for n in itertools.count())
    return next(folder for folder in folders if not folder.exists())
