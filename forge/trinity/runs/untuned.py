"""The settings of a run that names no recipe: its algorithm's defaults, fitted to the task."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from forge.core.settings import spelling
from forge.ethyr.search.cma import default_population
from forge.trinity import algorithms
from forge.trinity.algorithms import CMAMAE, NEAT, NSGA2, MapElites, NoveltySearch, Strategy, pgpe
from forge.trinity.config import Config
from forge.trinity.learners import learner_of
from forge.trinity.runs import footprint
from forge.trinity.task import Task, is_survival, row_size

_HIDDEN = 16
_LARGEST_FULL = 200  # Weights. Beyond them, a full covariance costs more time than the episodes.
_NOT_AS_FORAGE = (Strategy, NEAT, NoveltySearch, NSGA2)  # Its eight members would be too few.
_RADIUS = 1.5  # The length of a strategy's first steps within bounds, in quarters of their range
_VECTOR_WORLDS = 4  # Worlds for each member. They cost little, and cannot share seeds.
_ROLLOUT = 96  # Ticks, where there are no episodes. Most of a life should fit in them.
# Control needs hidden nodes, and a child whose weights all mutate loses what its new nodes do.
_GROWTH = {"neat.weights": 0.2, "neat.add_node": 0.3, "neat.add_connection": 1.0}

_Fill = Callable[[Config, Mapping[str, Any]], Config]


def suited(config: Config, given: Iterable[str]) -> Config:
    """Return `config` with its algorithm's defaults for the settings that were not `given`.

    A run that names no algorithm either stays as the recipe `general` or `forage` has it.
    """
    algorithm, fixed = algorithms.find(config), set(map(spelling, given))

    def fill(config: Config, settings: Mapping[str, Any]) -> Config:
        return config.updated({k: v for k, v in settings.items() if spelling(k) not in fixed})

    if size := config.env.dimensions:
        if config.env.bounds.closed.any():
            config = fill(config, _steps_within_bounds(config, size))
        if issubclass(algorithm, Strategy):
            return fill(config, {"NPOP": algorithm.crowd * default_population(size)})
        return config
    if is_survival(config):
        if not issubclass(algorithm, _NOT_AS_FORAGE):
            return config
        defaults = dict(algorithm.defaults)
    elif "algo.name" in fixed:
        learner = learner_of(config, None)
        defaults = {**(learner.defaults if learner else {}), **algorithm.defaults}
    else:
        return config
    if algorithm.crowd:
        return _for_a_search(fill(config, defaults), algorithm, fill, "run.worlds" in fixed)
    task = Task.of(config)
    if defaults.get("NPOP") == 1 and (task.seats > 1 or config.code.weights is not None):
        del defaults["NPOP"]  # The seats or the given rows may need different members.
    config = fill(config, defaults)
    needed = max(math.ceil(config.NPOP / task.seats), config.run.workers)
    return fill(config, {"run.worlds": max(config.run.worlds, needed)})


def _for_a_search(
    config: Config, algorithm: type[algorithms.Algorithm], fill: _Fill, has_worlds: bool
) -> Config:
    """Give it a small network, a population that suits its size, and worlds for every member."""
    task, members = Task.of(config), algorithm.defaults.get("NPOP", 0)
    if not task.has_genomes:
        is_stock = config.code.weights is None and not (task.uses_ann or task.has_own_network)
        # An archive's elites keep the usual network, so that a learner can go on from them.
        if is_small := is_stock and not (
            task.learner or issubclass(algorithm, (MapElites, CMAMAE))
        ):
            config = fill(config, {"network.critic": False, "network.hidden": _HIDDEN})
        shaped = replace(task, config=replace(task.config, network=config.network), source=None)
        footprint.check_memory(shaped, config.world.size, torch.device("cpu"))
        size = row_size(shaped)
        members = members or 2 * algorithm.crowd * default_population(size)  # Fitness is noisy.
        if is_small and not config.network.linear:
            config = fill(config, _steps_for_hidden_layers(config, size))
    elif task.info.episodic:
        config = fill(config, _GROWTH)
    if has_worlds:
        members = min(members, config.run.worlds * task.seats)
    config = fill(config, {"NPOP": members})

    each = max(_VECTOR_WORLDS * task.vectorised, math.ceil(config.run.workers / config.NPOP))
    config = fill(config, {"run.worlds": each * config.NPOP})
    if not task.info.episodic:
        return fill(config, {"algo.horizon": _ROLLOUT})
    shared = task.seeds_each_world and not config.run.worlds % config.NPOP
    greedy = not (task.has_genomes or task.learner)
    return fill(config, {"network.greedy": greedy, "algo.common_seeds": shared})


def _steps_for_hidden_layers(config: Config, size: int) -> dict[str, Any]:
    """Longer steps than suit a function or a linear policy, which stall in poor local optima."""
    root = size**0.5
    match config.algo.name:
        case "es":
            return {"es.sigma": 3.5 / root, "optim.lr": 2.5 / root}
        case "ars":
            sigma = config.ars.sigma or 3 / root
            return {"ars.sigma": sigma, "ars.step": min(2 * sigma, 1e6)}
        case "pgpe":
            radius = config.pgpe.sigma * root if config.pgpe.sigma else pgpe.RADIUS
            return {"pgpe.max_speed": min(radius / 4, 1e6)}
        case "cmaes" if size > _LARGEST_FULL:
            return {"cmaes.covariance": "separable"}
    return {}


def _steps_within_bounds(config: Config, size: int) -> dict[str, float]:
    """The usual step sizes suit numbers that spread by 1. Return them for the bounds' range."""
    values, sigma = config.flat(), f"{spelling(config.algo.name)}.sigma"
    if sigma not in values or (config.algo.name == "nsga2" and config.env.bounds.closed.all()):
        return {}
    steps = {sigma: values[sigma] or min(_RADIUS / size**0.5, 1.0)}
    steps |= {"optim.lr": config.optim.lr} if config.algo.name == "es" else {}
    unit = float(np.median(config.env.bounds.units))
    return {name: min(max(unit * step, 1e-9), 1e6) for name, step in steps.items()}
