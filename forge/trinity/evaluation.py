"""Scoring a population, or a scripted agent, on worlds that no run trains on."""

import logging
import math
from typing import Any

import numpy as np
import torch

from forge.blade.env import Observations
from forge.blade.lib.log import deaths_by_member, lifetime_score
from forge.blade.scripted import Script
from forge.ethyr.torch.rollout import Decision
from forge.trinity import handover, preflight, seats
from forge.trinity.config import Config
from forge.trinity.model import Model
from forge.trinity.smith import one_thread
from forge.trinity.sword import Sword
from forge.trinity.trinity import Trinity

logger = logging.getLogger(__name__)

TICKS = 2000
_WORLDS = 16
_TICKS_AT_ONCE = 100
_MOST_TICKS_FOR_EPISODES = 20_000


class _ScriptedSword(Sword):
    script: Script

    def decide(self, observations: Observations, members: np.ndarray) -> Decision:
        actions = torch.from_numpy(self.script(self.config.world, observations, self.rng))
        return Decision(actions, torch.zeros(len(members)), torch.zeros(len(members)), {})


def evaluate(
    config: Config,
    trinity: Trinity,
    *,
    script: Script | None,
    ticks: int | None,
    episodes: int | None,
    greedy: bool,
) -> dict[str, Any]:
    """Play the weights that `config` loads, or else `script`. It writes nothing."""
    config = _with_enough_worlds(config.updated({"TEST": True, "run.workers": 1}))
    preflight.check(config)
    if script:
        sword: Sword = _ScriptedSword(config, None, trinity.god)
        sword.script = script  # type: ignore[attr-defined]
    else:
        model = Model(config)
        handover.check_classes(trinity, model.saver.extra.get("runner", {}), ("god", "sword"))
        sword = trinity.sword(config, None, trinity.god)
        sword.recvUpdate(model.params)
    sword.greedy = greedy
    sword.start()

    limit = ticks or (_MOST_TICKS_FOR_EPISODES if episodes else TICKS)
    steps, deaths, played = np.zeros(config.NPOP, int), np.zeros(config.NPOP, int), 0
    with one_thread():
        while played < limit and not (episodes and deaths.min() >= episodes):
            stretch = min(_TICKS_AT_ONCE, limit - played)
            sword.play(stretch)
            lives, info = sword.take_tally()
            steps += info["steps"]
            deaths += deaths_by_member(lives, config.NPOP)
            played += stretch
    if episodes and deaths.min() < episodes:
        logger.warning("After %d ticks a member had ended only %d lives.", played, deaths.min())

    scores = lifetime_score(steps, deaths)
    return {
        "score": float(lifetime_score(steps.sum(), deaths.sum())),
        "members": scores.tolist(),
        "best_member": int(scores.argmax()),
        "agent_steps": int(steps.sum()),
        "lives": int(deaths.sum()),
        "ticks": played,
        "worlds": config.run.worlds,
    }


def _with_enough_worlds(config: Config) -> Config:
    """Each map is used equally often, and every member has a seat."""
    maps = len(config.world.maps) or 1
    config = config.updated({"run.worlds": math.ceil(_WORLDS / maps) * maps})
    while seats.caps(config).sum() < config.NPOP:
        config = config.updated({"run.worlds": 2 * config.run.worlds})
    return config
