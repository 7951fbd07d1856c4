"""Playing what a run has learned."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.api.arguments import Assign, OwnCode, count, with_given
from forge.core.errors import InputError, unknown
from forge.core.files import PathLike
from forge.core.settings import to_number

if TYPE_CHECKING:
    from forge.blade.scripted import Script
    from forge.trinity import Config, Trinity
    from forge.trinity.actor import Actor

_SCRIPTED = "scripted:"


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
    from forge.trinity import evaluation
    from forge.trinity.trinity import checked

    if ticks is not None and episodes is not None:
        raise InputError("Give either ticks or episodes, not both.")
    config, script = open_for_play(run, best, maps, seed, device, settings, env, network, assign)
    return evaluation.evaluate(
        config,
        checked(trinity),
        script=script,
        ticks=count("ticks", ticks),
        episodes=count("episodes", episodes),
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


def open_for_play(
    run: PathLike,
    best: bool,
    maps: PathLike | Sequence[PathLike] | None,
    seed: int,
    device: str,
    settings: Mapping[str, Any] | None,
    env: OwnCode,
    network: OwnCode,
    assign: Assign,
) -> tuple[Config, Script | None]:
    """The config that loads a run's weights; or, for `"scripted:NAME"`, a config and the script."""
    from forge.blade.scripted import SCRIPTS
    from forge.trinity import folder, load_config
    from forge.trinity.config import SURVIVAL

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
    config = with_given(
        config, {"run": {"seed": seed, "device": device}, "world.maps": maps or None}
    )
    return config, script
