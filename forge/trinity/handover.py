"""Saving the workers into a checkpoint, and handing what was saved to a new set of them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from forge.core.errors import InputError
from forge.ethyr.workers import Workers
from forge.trinity import seats
from forge.trinity.config import NAMED_BY, Config
from forge.trinity.training_config import LIMITS
from forge.trinity.trinity import Trinity

_NO_EFFECT = {f"run.{name}" for name in (*LIMITS, "backend", "worker_timeout", "worker_restarts")}
_NO_EFFECT |= {"run.ray_address", "checkpoint.seconds", "checkpoint.snapshots"}
_NO_EFFECT |= {"world.maps"}  # Saved worlds hold their own terrain, wherever the files have gone.
_NEW_WORLDS = (
    "world.",
    "run.worlds",
    "env.id",
    "env.kwargs",
    "env.seats",
    "env.vector",
    "opponents.",  # Living opponents would lose their players.
)
_NEW_WORKERS = ("run.workers", "run.device", "run.seed")


def gather(workers: Workers, config: Config) -> dict[str, Any]:
    saved = workers.call("saved")
    return {
        "config": config.stored(),
        "worlds": _joined([world for worlds, _ in saved for world in worlds]),
        "workers": [state for _, state in saved],
    }


def scatter(workers: Workers, config: Config, saved: Mapping[str, Any], update: int) -> str | None:
    """Start the workers from as much of `saved` as fits. Says why, if that is not all of it."""
    if "worlds" not in saved:
        workers.call("start", None, None, update)
        return "the checkpoint holds no worlds, so they start anew" if update else None

    before = Config().updated(saved["config"]).flat()
    changes = {
        name: f"{name} changed from {before[name]} to {value}"
        for name, value in config.flat().items()
        if "." in name and name not in _NO_EFFECT and _differ(name, before[name], value)
    }
    new_worlds = any(name.startswith(_NEW_WORLDS) for name in changes)
    new_workers = new_worlds or any(name in _NEW_WORKERS for name in changes)
    shares = seats.divide(range(config.run.worlds), config.run.workers)
    worlds = _parted(saved["worlds"])
    problems = workers.call_each(
        "start",
        [
            (
                None if new_worlds else worlds[share.start : share.stop],
                None if new_workers else saved["workers"][worker],
                update,
            )
            for worker, share in enumerate(shares)
        ],
    )
    reasons = [*changes.values(), *dict.fromkeys(filter(None, problems))]
    if new_worlds or any(problems):
        reasons.append("so the worlds start anew" if new_worlds else "so episodes start anew")
    return ", ".join(reasons) or None


def _joined(worlds: list[dict[str, Any]]) -> dict[str, Any]:
    """With the arrays that all worlds have end to end, as torch is slow to save many small ones."""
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


def _differ(name: str, before: Any, now: Any) -> bool:
    """The user's own code may be given again under another path, as from a script's module."""
    if name in NAMED_BY.values() and all(":" in path for path in (before, now)):
        if name == NAMED_BY["algo"]:
            return re.split("[:.]", before)[-1] != re.split("[:.]", now)[-1]
        if not any(path.lower().startswith("gym:") for path in (before, now)):
            return False
    return before != now


def check_classes(trinity: Trinity, saved: Mapping[str, Any], roles: tuple[str, ...]) -> None:
    """A checkpoint names the user's classes, but holds no code, and Forge imports none for it."""
    given = trinity.custom_classes()
    missing = [
        name
        for role, name in saved.get("classes", {}).items()
        if role in roles and role not in given
    ]
    if missing:
        raise InputError(
            f"This run used your own {' and '.join(missing)}. Checkpoints hold no code: pass "
            "the classes again, with trinity=Trinity(...) or --trinity MODULE:NAME."
        )
