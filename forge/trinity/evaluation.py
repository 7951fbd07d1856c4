"""Scoring a population, or a scripted agent, on worlds that no run trains on."""

import logging
import math
from typing import Any

import numpy as np
import torch

from forge.blade.env import Columns, Observations
from forge.blade.lib import tables
from forge.blade.lib.log import deaths_by_member, lifetime_score, mean_returns
from forge.ethyr.torch.device import one_thread
from forge.ethyr.torch.rollout import Decision
from forge.trinity import handover, preflight, seats
from forge.trinity.config import Config
from forge.trinity.model import Model
from forge.trinity.players import Scripted
from forge.trinity.sword import Sword
from forge.trinity.task import Task
from forge.trinity.trinity import Trinity

logger = logging.getLogger(__name__)

TICKS = 2000
EPISODES = 100
_WORLDS, _MOST_WORLDS = 16, 64
_TICKS_AT_ONCE = 100
_MOST_VECTOR_WORLDS = 8192
_MOST_TICKS_FOR_EPISODES = 20_000


class _ScriptedSword(Sword):
    """Seats a script where the members would act."""

    player: Scripted

    def decide(self, observations: Observations, members: np.ndarray) -> Decision:
        actions = torch.from_numpy(self.player.choose(observations, len(members), self.rng))
        return Decision(actions, torch.zeros(len(members)), torch.zeros(len(members)), {})


def evaluate(
    config: Config,
    trinity: Trinity,
    *,
    script: str | None,
    ticks: int | None,
    episodes: int | None,
    greedy: bool,
) -> dict[str, Any]:
    """Play the weights that `config` loads, or else the named `script`. It writes nothing."""
    config = config.updated({"TEST": True})
    task = Task.of(config)
    if not (task.survival or ticks):
        episodes = episodes or EPISODES
    pooled = config.algo.name == "es"  # Every member is the centre.
    if pooled and episodes:
        episodes = math.ceil(episodes / config.NPOP)
    config = config.updated({"run.worlds": _enough_worlds(task, episodes)})
    sword = take_the_field(config, trinity, script)
    sword.greedy = greedy

    limit = ticks or (_MOST_TICKS_FOR_EPISODES if episodes else TICKS)
    with one_thread():
        result = (_lifetimes if task.survival else _returns)(sword, limit, episodes)
    scores = np.full(config.NPOP, result["score" if pooled else "members"], float)
    return {
        **result,
        "score": None if math.isnan(result["score"]) else float(result["score"]),
        "members": [None if math.isnan(score) else score for score in scores.tolist()],
        "best_member": None if np.isnan(scores).all() else int(np.nanargmax(scores)),
        "worlds": config.run.worlds,
    }


def take_the_field(config: Config, trinity: Trinity, script: str | None) -> Sword:
    """One worker in new, held-out worlds, with the weights that `config` loads or with `script`."""
    config = config.updated({"TEST": True, "run.workers": 1, "run.backend": "inline"})
    config = config.with_maps(preflight.check(config).config.code.maps)
    sword: Sword
    if script:
        sword = _ScriptedSword(config, None, trinity.god)
        sword.player = Scripted(sword.task, script)
    else:
        model = Model(config)
        handover.check_classes(trinity, model.saver.extra.get("runner", {}), ("god", "sword"))
        sword = trinity.sword(config, None, trinity.god)
        sword.load(model.params, model.moments)
    sword.start()
    return sword


def _lifetimes(sword: Sword, limit: int, episodes: int | None) -> dict[str, Any]:
    members, played = sword.config.NPOP, 0
    steps, deaths = np.zeros((2, members), int)
    while played < limit and not (episodes and deaths.min() >= episodes):
        stretch = min(_TICKS_AT_ONCE, limit - played)
        sword.play(stretch)
        lives, info = sword.take_tally()
        steps += info["steps"]
        deaths += deaths_by_member(lives, members)
        played += stretch
    if episodes and deaths.min() < episodes:
        logger.warning("After %d ticks a member had ended only %d lives.", played, deaths.min())
    return {
        "score": lifetime_score(steps.sum(), deaths.sum()),
        "members": lifetime_score(steps, deaths),
        "agent_steps": int(steps.sum()),
        "lives": int(deaths.sum()),
        "ticks": played,
    }


def _returns(sword: Sword, limit: int, episodes: int | None) -> dict[str, Any]:
    """Each member's first lives to begin are scored, as the first to end are the short ones.

    With `episodes`, `limit` counts from the end of the last life that was wanted.
    """
    members, worlds = sword.config.NPOP, sword.config.run.worlds
    lives: Columns = {}
    steps, played, finished, deadline = 0, 0, False, limit
    last = np.full(members, np.inf)
    while played < deadline and not finished:
        sword.play(1)
        played += 1
        ended, info = sword.take_tally()
        steps += int(info["steps"].sum())
        if not tables.length(ended):
            continue
        ended["order"] = (played - ended["lifetime"]) * worlds + ended["world"]
        lives = tables.concatenate([lives, ended])
        if episodes:
            if (ended["order"] <= last[ended["member"]]).any():
                deadline = played + limit
            lives, last = _earliest(lives, members, episodes)
            living = sword.living()
            order = (played - living["age"]) * worlds + living["world"]
            short = np.isinf(last[lives["member"]]).any()
            finished = not (short or (order <= last[living["member"]]).any())
    if episodes and not finished:
        logger.warning("After %d ticks, fewer than %d episodes each had ended.", played, episodes)
    score, scores = mean_returns(lives, members)
    counts = {"agent_steps": steps, "lives": tables.length(lives), "ticks": played}
    return {"score": score, "members": scores, **counts}


def _earliest(lives: Columns, members: int, count: int) -> tuple[Columns, np.ndarray]:
    """Each member's first `count` lives by `order`, and the order of its last if it has as many."""
    last = np.full(members, np.inf)
    counts = deaths_by_member(lives, members)
    ranked = lives["order"][np.lexsort((lives["order"], lives["member"]))]
    last[counts >= count] = ranked[(counts.cumsum() - counts + count - 1)[counts >= count]]
    kept = lives["order"] <= last[lives["member"]]
    return {name: column[kept] for name, column in lives.items()}, last


def _enough_worlds(task: Task, episodes: int | None) -> int:
    """Each map is used equally often, and every member has a seat."""
    config = task.config
    if not task.survival:
        most = _MOST_VECTOR_WORLDS if task.vectorised and episodes else _MOST_WORLDS
        return config.NPOP * min(episodes or most, math.ceil(most / config.NPOP))
    maps, world = len(config.world.maps) or 1, config.world
    config = config.updated({"run.worlds": math.ceil(_WORLDS / maps) * maps})
    while seats.caps(config, world.agents, world.random_cap).sum() < config.NPOP:
        config = config.updated({"run.worlds": 2 * config.run.worlds})
    return config.run.worlds
