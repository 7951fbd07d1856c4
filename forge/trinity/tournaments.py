"""Comparing entries in shared worlds that none of them trained on."""

import csv
import io
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from openskill.models import PlackettLuce

from forge.blade.adapters.base import close
from forge.core.errors import InputError
from forge.core.intervals import half_width
from forge.ethyr.torch.device import one_thread
from forge.trinity import preflight
from forge.trinity.arena import Game, scores
from forge.trinity.config import Config
from forge.trinity.entries import Entry
from forge.trinity.task import Task

_TICKS = 1000
_SURVIVAL_WORLDS, _EPISODES = 16, 64
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def play(
    config: Config,
    entries: Sequence[Entry],
    *,
    worlds: int | None,
    ticks: int | None,
    networks: Sequence[Any],
    assign: Any,
) -> dict[str, Any]:
    """Each world is played once for each entry, with the entries rotated through the same luck."""
    worlds = worlds or (_SURVIVAL_WORLDS if Task.of(config).survival else _EPISODES)
    if worlds < 2:
        raise InputError("worlds must be at least 2: an interval comes from how they differ.")
    task = preflight.check(config.updated({"NPOP": 1, "run": {"worlds": worlds, "workers": 1}}))
    # Playing in the order of their names makes the order in which they were given irrelevant.
    order = sorted(range(len(entries)), key=lambda index: entries[index].name)
    players = []
    for entry in (entries[index] for index in order):
        try:
            players.append(entry.player(task, networks, assign))
        except InputError as error:
            raise InputError(f"The entry {entry.name}: {error}") from None

    tally = np.zeros((worlds, len(players), 2))
    for shift in range(len(players)):
        env = task.make_env(range(worlds))
        try:
            env.reset()
            game = Game(task, env, players[shift:] + players[:shift], config.run.seed)
            with one_thread():
                tally += np.roll(game.play(ticks or _TICKS), shift, axis=1)
        finally:
            close(env)
    if np.isnan(by_world := scores(task, tally)).any():
        raise InputError(f"In {ticks or _TICKS} ticks, an entry had no score. Give more ticks.")

    overall = scores(task, tally.sum(0))
    spread = half_width(tally, lambda sample: scores(task, sample.sum(0)))
    low = np.maximum(overall - spread, 0 if task.survival else -math.inf)
    ratings, given = _ratings(by_world), np.argsort(order)
    wins = (1 + np.sign(by_world[:, :, None] - by_world[:, None, :]).mean(0)) / 2
    return {
        "entries": [
            {
                "name": entry.name,
                "score": float(overall[place]),
                "interval": [float(low[place]), float(overall[place] + spread[place])],
                "rating": ratings[place],
                "lives": int(tally[:, place, 1].sum()),
            }
            for entry, place in zip(entries, given, strict=True)
        ],
        "head_to_head": wins[np.ix_(given, given)].tolist(),
        "env": config.env.id,
        "agents": task.seats,
        "combat": task.config.world.combat if task.survival else None,
        "worlds": worlds,
        "ticks": ticks or _TICKS,
    }


def _ratings(by_world: np.ndarray) -> list[float]:
    """Each world is one match of all the entries. Their skills are fixed, so `tau` is 0."""
    model = PlackettLuce(tau=0.0)
    teams = [[model.rating()] for _ in by_world[0]]
    for results in by_world:
        ranks = (results[:, None] < results).sum(1)
        teams = model.rate(teams, ranks=ranks.astype(float).tolist())
    return [float(rating.mu) for rating in itertools.chain(*teams)]


def as_csv(result: Mapping[str, Any]) -> bytes:
    """A row for each entry. A name that a spreadsheet would compute gets an apostrophe."""
    text, entries = io.StringIO(), result["entries"]
    writer = csv.writer(text)
    rivals = [f"against {entry['name']}" for entry in entries]
    writer.writerow(["name", "score", "low", "high", "rating", "lives", *rivals])
    for entry, wins in zip(entries, result["head_to_head"], strict=True):
        name = entry["name"]
        risky = name.startswith(_FORMULA_STARTS) or name.lstrip().startswith(_FORMULA_STARTS)
        numbers = entry["score"], *entry["interval"], entry["rating"], entry["lives"], *wins
        writer.writerow(["'" * risky + name, *numbers])
    return text.getvalue().encode(errors="backslashreplace")
