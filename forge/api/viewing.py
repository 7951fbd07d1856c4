"""Seeing what a population has learned."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.api.arguments import (
    Assign,
    BySpecies,
    OwnCode,
    count,
    output_ending_in,
    spare_inputs,
)
from forge.api.own_code import code_for, for_each_species, given_for
from forge.api.playing import load_genome, open_for_play
from forge.api.sweep_report import report_sweep, sweep_among
from forge.blade.lib import run_files
from forge.core.errors import InputError
from forge.core.extras import require
from forge.core.files import PathLike, publish

if TYPE_CHECKING:
    import pandas as pd

    from forge.blade.observed import Recording, Survey
    from forge.embyr.tables.run import Run
    from forge.trinity import Config, Trinity

_SURVEY_TICKS, _SURVEY_WORLDS = 500, 8
_REPLAY_TICKS = {".html": 1000, ".gif": 200, ".mp4": 200}
_REPORT_CLIP = 100
_WARMUP = 200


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
    algo: OwnCode = None,
    trinity: Trinity | None = None,
) -> Survey:
    """Watch a run's members in unseen survival worlds, and return what `forge.embyr` draws maps of.

    Nothing is written to the run. The arguments that are not listed here are as for `evaluate`.

    Args:
        ticks: How long they play. The default is 500.
        worlds: The default is 8, or more if the members need the seats.
        values: Whether to take the time to measure the maps of value.
    """
    from forge.trinity.trinity import checked

    ticks, worlds = count("ticks", ticks), count("worlds", worlds)
    code = {"env": env, "network": network, "algo": algo}
    config, script = open_for_play(run, best, maps, seed, "cpu", settings, None, **code)
    return _survey(config, checked(trinity), script, ticks, worlds, values)


def _survey(
    config: Config,
    trinity: Trinity,
    script: str | None,
    ticks: int | None,
    worlds: int | None,
    values: bool,
) -> Survey:
    from forge.trinity.inspection import surveys
    from forge.trinity.inspection.observer import WorldObserver

    observer = WorldObserver(config, trinity, script, worlds or _SURVEY_WORLDS)
    return surveys.survey(observer, ticks or _SURVEY_TICKS, values=values)


def report(
    *runs: PathLike | Sequence[PathLike],
    out: PathLike = "report.html",
    metric: str | None = None,
    play: bool = True,
    best: bool = False,
    ticks: int | None = None,
    seed: int = 0,
    env: OwnCode = None,
    network: BySpecies | Sequence[OwnCode] = None,
    algo: BySpecies | Sequence[OwnCode] = None,
    trinity: Trinity | None = None,
) -> Path:
    """Write one self-contained page of some runs' figures, and the settings in which they differ.

    A sweep's folder gives its ranking, which is also written as a `.png` and a `.csv` beside the
    page. Any other runs are then shown beside it.

    Args:
        *runs: Runs' folders, and at most one sweep's.
        out: The `.html` file to write. Its path is returned.
        metric: What a sweep's runs are ranked by: `"champion"`, its score on unseen episodes, or
            the last value of a logged column such as `"qd_score"`. With a minus before the name,
            lower is better. The default is the sweep's own `metric`, or else `"champion"`.
        play: Whether to play each run, for a clip and the survival world's maps. Where that cannot
            be done, as without your own `network`, the page says why.
        best: Play each run's best checkpoint, in place of its latest.
        ticks: How long they play for the maps. The default is 500.
        seed: The seed of the worlds and of the actions.
        env: Your environment.
        network: Your network, or a list of them. Each run takes the one that it trained with.
        algo: Your Learner's class, or a list of them, likewise.
        trinity: Your `God` and `Sword`.
    """
    from forge.blade.env import CAUSES
    from forge.embyr.pages.report import report_page, run_sections
    from forge.embyr.tables.comparison import NamedRuns, flat_settings, named
    from forge.embyr.tables.curves import LIFETIME, measure
    from forge.embyr.tables.run import death_causes

    page = output_ending_in(out, ".html")
    ticks, seed = count("ticks", ticks), count("seed", seed, least=0) or 0
    sweep, others = sweep_among(runs)
    if metric is not None and not sweep:
        raise InputError("--metric (metric=) chooses what a sweep is ranked by: give a sweep.")
    opened = NamedRuns() if sweep and not others else named(others)
    spare_inputs(page, opened.values())

    def open_run(run: Run) -> tuple[Config, Trinity]:
        """Open a run to play. Runs may differ, so each takes only the code that it trained with."""
        from forge.trinity.runs.folder import open_config
        from forge.trinity.trinity import Trinity, checked

        configs = []
        for other in opened.values():
            with contextlib.suppress(InputError):  # Its own section will say what is wrong.
                configs.append(open_config(other))
        # Match environments by name, as another run's may fit this one's spaces unnoticed.
        code = {"env": given_for(_own_env(run), map(_own_env, opened.values()), env)}
        code |= code_for(open_config(run), configs, {"network": network, "algo": algo})
        recorded = flat_settings(run)
        classes = {k: v for k, v in vars(checked(trinity)).items() if f"code.{k}" in recorded}
        return open_for_play(run, best, None, seed, "cpu", None, **code)[0], Trinity(**classes)

    def played(run: Run) -> Survey | str:
        if measure(run) != LIFETIME or death_causes(run)[: len(CAUSES)] != list(CAUSES):
            return "Only the survival world has maps."
        if not play:
            return "The maps were not asked for."
        try:
            return _survey(*open_run(run), None, ticks, None, values=True)
        except InputError as error:
            return f"There are no maps, as the run could not be played. {error}"

    def filmed(run: Run) -> bytes | str:
        if not (play and run.config):
            return ""
        try:
            return _clip(*open_run(run), None, ".gif", min(ticks or _REPORT_CLIP, _REPORT_CLIP))
        except Exception as error:  # The log's figures do not depend on the user's environment.
            return f"There is no clip. {error if isinstance(error, InputError) else repr(error)}"

    def champion(run: Run) -> pd.DataFrame | str:
        try:
            return load_genome(run, best=best)
        except InputError as error:
            return f"The champion's network is not drawn. {error}"

    sections = run_sections(opened, played, filmed, champion)
    if sweep:
        return report_sweep(sweep, page, opened, sections, metric)
    publish(page.path, report_page(opened, sections))
    return page.shown


def _own_env(run: Run) -> str | None:
    """Return the name of the run's environment, if that is the user's code."""
    name = str(run.config.get("env", {}).get("id", ""))
    return (
        name if ":" in re.sub("^(gym|envpool|compiled):", "", name, flags=re.IGNORECASE) else None
    )


def replay(
    run: PathLike,
    *,
    out: PathLike = "replay.html",
    member: int | None = None,
    best: bool = False,
    ticks: int | None = None,
    warmup: int | None = None,
    seed: int = 0,
    maps: PathLike | Sequence[PathLike] | None = None,
    settings: Mapping[str, Any] | None = None,
    env: OwnCode = None,
    network: BySpecies = None,
    algo: BySpecies = None,
    assign: Assign = None,
    trinity: Trinity | None = None,
) -> Path:
    """Record a run's members in an unseen world, and return the file's path.

    The arguments that are not listed here are as for `evaluate`.

    Args:
        out: A `.gif` or an `.mp4`, of any environment that renders `rgb_array`. The survival world
            can also be a self-contained `.html` page.
        member: The one that plays the episodes. With one agent, the default is the run's champion.
        ticks: How many to record. The default is 200, or 1,000 for a page.
        warmup: How many to play first. The survival world begins empty, so there it is 200.
        maps: One map file for the survival world.
    """
    from forge.embyr.notebook import ReplayPath
    from forge.embyr.pages.replay import replay_page
    from forge.trinity.trinity import checked

    file = output_ending_in(out, *_REPLAY_TICKS)
    if (kind := file.path.suffix.lower()) == ".mp4":
        require("video", "Writing an MP4", "imageio_ffmpeg")
    # A recording has a lower limit of its own, which depends on the agents.
    ticks = count("ticks", ticks, capped=False) or _REPLAY_TICKS[kind]
    warmup, member = count("warmup", warmup, least=0), count("member", member, least=0)
    code = for_each_species(run, {"env": env, "network": network, "algo": algo, "assign": assign})
    if not best and member is None:  # Any species' latest checkpoint holds the others' too.
        run = next(iter(run_files.species(run).values()), run)
    config, script = open_for_play(run, best, maps, seed, "cpu", settings, **code)
    if len(config.world.maps) > 1:
        raise InputError(f"A replay shows one map, but {len(config.world.maps)} were given.")
    spare_inputs(file, [run, *config.world.maps])
    if kind == ".html":
        recording = _recording(config, checked(trinity), script, ticks, warmup, member)
        name = os.fspath(run) if script else Path(os.path.abspath(config.MODELDIR)).name  # noqa: PTH100
        kept = "saved" if not config.LOAD else "best" if best else "latest"
        who = "Scripted agents" if script else f"The {kept} weights"
        who = f"{recording.noun.capitalize()}s" if recording.numbers else who
        where = Path(config.world.maps[0]).name if config.world.maps else "an unseen map"
        data = replay_page(recording, name, f"{who} on {where}, seed {config.run.seed}")
    else:
        data = _clip(config, checked(trinity), script, kind, ticks, warmup, member)
    publish(file.path, data)
    return ReplayPath(file.shown)


def _clip(
    config: Config,
    trinity: Trinity,
    script: str | None,
    kind: str,
    ticks: int,
    warmup: int | None = None,
    member: int | None = None,
) -> bytes:
    from forge.embyr.video import animation, clips
    from forge.trinity.inspection.filming import filming, has_a_map

    if has_a_map(config):
        recording = _recording(config, trinity, script, ticks, warmup, member)
        return (animation.animation if kind == ".gif" else animation.video)(recording)
    if member is None and config.LOAD:
        config = _with_champion(config)
    with filming(config, trinity, script, member, ticks, warmup or 0) as film:
        return (clips.as_gif if kind == ".gif" else clips.as_mp4)(*film)


def _with_champion(config: Config) -> Config:
    """If a clip has room for only one agent, return a config that plays the run's champion."""
    from forge.blade.adapters.camera import no_display
    from forge.trinity.checkpoints import saved_policy
    from forge.trinity.task import Task
    from forge.trinity.task.given import starting_from

    with no_display():
        if config.env.assign != "turn" or Task.of(config.updated({"TEST": True})).seats > 1:
            return config
    champion = saved_policy.read(Path(config.MODELDIR), config.BEST).champion()
    alone = {"NPOP": 1, "league.exploiters": 0, "LOAD": False, "BEST": False}
    return starting_from(config.updated(alone), champion)


def _recording(
    config: Config,
    trinity: Trinity,
    script: str | None,
    ticks: int,
    warmup: int | None,
    member: int | None,
) -> Recording:
    import numpy as np

    from forge.trinity.checkpoints import elites, saved_policy
    from forge.trinity.inspection.observer import WorldObserver
    from forge.trinity.inspection.recordings import record

    observer = WorldObserver(config, trinity, script, worlds=1)
    if member is not None:
        raise InputError("member is for worlds with episodes. In this one, all play together.")
    names: dict[str, Any] = {}
    if not script and (cells := elites.split(config.MODELDIR)[1]):
        saved = saved_policy.read_with_checkpoint(Path(config.MODELDIR), False, quiet=True)[1]
        names["noun"] = "point" if cells[0] == elites.FRONT else "elite"
        names["numbers"] = tuple(np.resize(saved["cells"], config.NPOP).tolist())
    recording = record(observer, ticks, _WARMUP if warmup is None else warmup)
    return dataclasses.replace(recording, **names)
