"""Default settings for a search in a run that names no recipe."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from forge.core.settings import spelling
from forge.ethyr.search.cma import default_population
from forge.trinity import algorithms
from forge.trinity.algorithms.neat import NEAT
from forge.trinity.config import Config
from forge.trinity.runs import footprint
from forge.trinity.task import Task, row_size

_HIDDEN, _GENOMES = 16, 150
_BREEDERS, _BREEDERS_CROWD = ("novelty", "nsga2"), 4  # They get a strategy's defaults too.
_RADIUS = 1.5  # The length of a strategy's first steps within bounds, in quarters of their range
_VECTOR_WORLDS = 4  # Worlds for each member. They cost little, and cannot share seeds.
_ROLLOUT = 96  # Ticks, where there are no episodes. Most of a life should fit in them.


def suited(config: Config, given: Iterable[str]) -> Config:
    """Return `config` with the settings that were not `given` fitted to the task."""
    algorithm, fixed = algorithms.find(config), set(map(spelling, given))

    def unless_given(settings: dict[str, Any]) -> Config:
        return config.updated({k: v for k, v in settings.items() if spelling(k) not in fixed})

    if config.env.dimensions and config.env.bounds.closed.any():
        config = unless_given(_steps_within_bounds(config, config.env.dimensions))
    is_strategy, is_neat = (issubclass(algorithm, own) for own in (algorithms.Strategy, NEAT))
    if not (is_strategy or is_neat or config.algo.name in _BREEDERS):
        return config
    crowd = getattr(algorithm, "crowd", _BREEDERS_CROWD)
    if size := config.env.dimensions:
        return unless_given({"NPOP": crowd * default_population(size)} if is_strategy else {})
    task, members = Task.of(config), _GENOMES
    if task.shares_critics:
        members = 10
    elif not is_neat:
        if config.code.weights is None and not (task.uses_ann or task.has_own_network):
            config = unless_given({"network.critic": False, "network.hidden": _HIDDEN})
        shaped = replace(task, config=replace(task.config, network=config.network), source=None)
        footprint.check_memory(shaped, config.world.size, torch.device("cpu"))
        members = 2 * crowd * default_population(row_size(shaped))  # Doubled for noise
    if "run.worlds" in fixed:
        members = min(members, config.run.worlds * task.seats)
    config = unless_given({"NPOP": members})

    each = max(_VECTOR_WORLDS * task.vectorised, math.ceil(config.run.workers / config.NPOP))
    config = unless_given({"run.worlds": each * config.NPOP})
    if not task.info.episodic:
        return unless_given({"algo.horizon": _ROLLOUT})
    shared = task.seeds_each_world and not config.run.worlds % config.NPOP
    return unless_given(
        {"network.greedy": not (task.has_genomes or task.learner), "algo.common_seeds": shared}
    )


def _steps_within_bounds(config: Config, size: int) -> dict[str, float]:
    """The usual step sizes suit numbers that spread by 1. Return them for the bounds' range."""
    values, sigma = config.flat(), f"{spelling(config.algo.name)}.sigma"
    if sigma not in values or (config.algo.name == "nsga2" and config.env.bounds.closed.all()):
        return {}
    steps = {sigma: values[sigma] or min(_RADIUS / size**0.5, 1.0)}
    steps |= {"optim.lr": config.optim.lr} if config.algo.name == "es" else {}
    unit = float(np.median(config.env.bounds.units))
    return {name: min(max(unit * step, 1e-9), 1e6) for name, step in steps.items()}
