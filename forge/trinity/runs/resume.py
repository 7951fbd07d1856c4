"""Saving the workers into a checkpoint, and handing what was saved to a new set of them."""

import dataclasses
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forge.blade.env import CHANGED
from forge.blade.lib.log import NEW_WORLDS
from forge.core.compare import same
from forge.core.errors import InputError
from forge.ethyr.torch.save.blocks import BlockFolder, has_blocks
from forge.ethyr.workers import Workers
from forge.trinity.checkpoints.record import RunnerRecord
from forge.trinity.config import NAMED_BY, Config
from forge.trinity.config.training import LIMITS
from forge.trinity.sword import Sword
from forge.trinity.task import seats
from forge.trinity.task.environments import ID_PREFIXES
from forge.trinity.trinity import Trinity

_NO_EFFECT = {f"run.{name}" for name in (*LIMITS, "backend", "worker_timeout", "worker_restarts")}
_NO_EFFECT |= {"run.ray_address", "checkpoint.seconds", "checkpoint.snapshots", "checkpoint.every"}
_NO_EFFECT |= {"env.compiled", "neat.until_fitness"}
_NO_EFFECT |= {"world.maps"}  # What the files hold is compared instead.
_ABSENT = "nothing"
_NEW_TASK = ("world.", "env.id", "env.kwargs", "env.low", "env.high", "opponents.")
_PARTNERS = "partners"
_NEW_WORLDS = (*_NEW_TASK, "run.worlds", "env.seats", "env.vector", _PARTNERS)
_NEW_FITNESS = (
    *("shaping.", "algo.alive_bonus", "algo.greedy", "network.greedy", "algo.fixed_seed"),
    "neat.sample",
)
_NEW_WORKERS = ("run.workers", "run.device", "run.seed", "world.on_device")


class Continuation(NamedTuple):
    reason: str | None = None
    """Why the continuation is not exact, if it is not."""
    new_worlds: bool = False
    changed: Sequence[str] = ()
    """The settings that make the new worlds another task, with scores of its own."""
    new_fitness: bool = False
    """Whether a search now measures its rows in another way."""


def gather(
    workers: Workers, config: Config, earlier: RunnerRecord, memories: BlockFolder
) -> RunnerRecord:
    """Return `earlier` with the workers' present state. Checksums of missing maps are kept.

    What is new in their replay memories is written to `memories`.
    """
    saved = workers.call(Sword.saved, memories.stored())
    return dataclasses.replace(
        earlier,
        config=config.stored(),
        maps=_checksums(config) or (earlier.maps if config.world.maps else []),
        variant=config.code.additions.fingerprint,
        worlds=_joined([world for worlds, _ in saved for world in worlds]),
        workers=memories.store([state for _, state in saved]),
    )


def scatter(
    workers: Workers,
    config: Config,
    saved: RunnerRecord,
    update: int,
    other_code: bool,
    partners: Mapping[str, Any],
    memories: BlockFolder,
) -> Continuation:
    """Start the workers from as much of `saved` as fits.

    `other_code` says that the user has given another environment or function than before.
    `partners` are the species that now share its worlds, which all start anew together.
    """
    if saved.worlds is None:
        workers.call(Sword.start, None, None, update)
        why = f"{saved.migration or 'the checkpoint holds no worlds'}, {NEW_WORLDS}"
        return Continuation(why if update else None, new_worlds=True)

    before = Config().updated(saved.config).flat()
    changes = _changes(before, config.flat())
    if _maps_differ(config, before["world.maps"], saved.maps):
        changes["world.maps"] = "the maps in world.maps have changed"
    if saved.variant != config.code.additions.fingerprint:
        changes.setdefault("env.id", "the variant's rules have changed")
    if not same(saved.partners, partners):
        changes[_PARTNERS] = "the species that share its worlds, or their opponents, have changed"
    rules = [name for name in changes if name not in _NEW_WORKERS]
    new_worlds = any(name.startswith(_NEW_WORLDS) for name in rules)
    new_workers = new_worlds or any(name in _NEW_WORKERS for name in changes)
    shares = seats.divide(range(config.run.worlds), config.run.workers)
    worlds = _parted(saved.worlds)
    learners = memories.filled([state.get("learners") for state in saved.workers[: len(shares)]])
    problems = workers.call_each(
        Sword.start,
        [
            (
                None if new_worlds else worlds[share.start : share.stop],
                None if new_workers else saved.workers[worker],
                update,
                learners[worker % len(learners)] if learners else None,
            )
            for worker, share in enumerate(shares)
        ],
    )
    reasons = [*changes.values(), *dict.fromkeys(filter(None, problems))]
    if has_blocks([state.get("learners") for state in saved.workers[len(shares) :]]):
        reasons.append("the replay memories of the workers that are left out are dropped")
    if memories.is_damaged:
        reasons.append(
            "a part of the replay memory is lost, as only the latest checkpoint keeps it"
        )
    changed = [name for name in rules if name.startswith(_NEW_TASK)]
    changed += {"algo.episode_ticks"} & changes.keys()
    if other_code and not changed:
        reasons.append(f"it has another {'function' if config.env.dimensions else 'environment'}")
    renamed = is_renamed(before["env.id"], config.env.id)
    if other_code or CHANGED in problems or (any(problems) and renamed):
        changed.append("env.id")  # It plays differently, and noise does not explain that.
    if (new_worlds or any(problems)) and not config.env.dimensions:
        reasons.append(NEW_WORLDS if new_worlds else "so episodes start anew")
    new_fitness = any(name.startswith(_NEW_FITNESS) for name in changes)
    reason = ", ".join(reasons) or None
    return Continuation(reason, new_worlds or bool(changed), changed, new_fitness)


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Describe each setting that changed. The user's own settings may have come or gone."""
    pairs = {
        name: (before.get(name, _ABSENT), now.get(name, _ABSENT)) for name in {**now, **before}
    }
    return {
        name: f"{name} changed from {old} to {new}"
        for name, (old, new) in pairs.items()
        if "." in name and name not in _NO_EFFECT and differ(name, old, new)
    }


def without_outdated_settings(stored: Config, config: Config) -> Config:
    """Drop the section `own` of `stored`, if `config` replaces the only part that declared it."""
    changed = is_renamed(stored.own_name("algo") or "", config.own_name("algo") or "")
    shared = ":" in stored.network.id or ":" in stored.algo.loss
    return dataclasses.replace(stored, own={}) if changed and not shared else stored


def _checksums(config: Config) -> list[int]:
    return [zlib.crc32(tiles.tobytes()) for tiles in config.code.maps]


def _maps_differ(config: Config, files: Sequence[str], checksums: list[int]) -> bool:
    """Whether the maps changed. Saved worlds hold their terrain, so the files may be missing."""
    if config.code.maps and checksums:
        return _checksums(config) != checksums
    return [Path(name).name for name in files] != [Path(name).name for name in config.world.maps]


def is_renamed(before: str, now: str) -> bool:
    """Whether two paths of the user's code differ by more than the module that it was found in."""
    return _leaf(before) != _leaf(now)


def _leaf(path: str) -> str:
    return re.split("[:.]", path)[-1]


def _joined(worlds: list[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate the worlds' common arrays, as torch is slow to save many small ones."""
    arrays = {
        name: {
            "values": np.concatenate([world[name].ravel() for world in worlds]),
            "shapes": np.array([world[name].shape for world in worlds], np.int64),
        }
        for name in worlds[0]
        if all(_alike(world.get(name), worlds[0][name]) for world in worlds)
    }
    rest = [{k: v for k, v in world.items() if k not in arrays} for world in worlds]
    return {"arrays": arrays, "rest": rest}


def _alike(*values: Any) -> bool:
    if not all(isinstance(value, np.ndarray) for value in values):
        return False
    return len({(value.dtype, value.ndim) for value in values}) == 1


def _parted(joined: Mapping[str, Any]) -> list[dict[str, Any]]:
    worlds = [dict(rest) for rest in joined["rest"]]
    for name, array in joined["arrays"].items():
        pieces = np.split(array["values"], array["shapes"].prod(1).cumsum()[:-1])
        for world, piece, shape in zip(worlds, pieces, array["shapes"], strict=True):
            world[name] = piece.reshape(shape)
    return worlds


def differ(name: str, before: Any, now: Any) -> bool:
    """Whether a setting changed. The user's code may be given again under another path."""
    if name in NAMED_BY.values() and all(":" in path for path in (before, now)):
        if name == NAMED_BY["algo"]:
            return _leaf(before) != _leaf(now)
        if not any(path.lower().startswith(ID_PREFIXES) for path in (before, now)):
            return False
    return not same(before, now)


def check_classes(trinity: Trinity, saved: RunnerRecord, roles: tuple[str, ...]) -> None:
    """Refuse to go on without the user's classes. A checkpoint names them, but holds no code."""
    given = trinity.custom_classes()
    missing = [name for role, name in saved.classes.items() if role in roles and role not in given]
    if missing:
        raise InputError(
            f"This run used your own {' and '.join(missing)}. Checkpoints hold no code: pass "
            "the classes again, with trinity=Trinity(...) or --trinity MODULE:NAME."
        )
