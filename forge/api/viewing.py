"""Seeing what a population has learned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from forge.api.arguments import OwnCode, count
from forge.api.playing import open_for_play
from forge.core.files import PathLike

if TYPE_CHECKING:
    from forge.blade.observed import Survey
    from forge.trinity import Trinity

_SURVEY_TICKS, _SURVEY_WORLDS = 500, 8


def survey(
    run: PathLike,
    *,
    best: bool = False,
    ticks: int | None = None,
    worlds: int | None = None,
    seed: int = 0,
    maps: PathLike | Sequence[PathLike] | None = None,
    values: bool = True,
    settings: Mapping[str, Any] | None = None,
    env: OwnCode = None,
    network: OwnCode = None,
    trinity: Trinity | None = None,
) -> Survey:
    """Watch a run's members, or `"scripted:NAME"`, and return the arrays that `forge.embyr` maps.

    They play 8 unseen survival `worlds`, or more if they need the seats, for 500 `ticks`.
    `values=False` saves the time that the maps of value take. Nothing is written to the run.
    """
    from forge.trinity import surveys
    from forge.trinity.trinity import checked
    from forge.trinity.watching import Watcher

    ticks, worlds = count("ticks", ticks), count("worlds", worlds)
    config, script = open_for_play(run, best, maps, seed, "cpu", settings, env, network, None)
    watcher = Watcher(config, checked(trinity), script, worlds or _SURVEY_WORLDS)
    return surveys.survey(watcher, ticks or _SURVEY_TICKS, values=values)
