"""The worker of a run that has a function of the rows in place of an environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forge.blade.env import Columns
from forge.blade.lib.tables import CheckedLives, length
from forge.core.errors import InputError
from forge.core.seeds import generator
from forge.ethyr.torch.evolve import Perturbation, Spread
from forge.ethyr.torch.members import Members
from forge.trinity.config import Config
from forge.trinity.functions.objective import FITNESS, Objective, bound
from forge.trinity.sword import Report
from forge.trinity.task import seats


class FunctionWorker:
    """Stands in for a `Sword`. Each row that has a fitness is a life of one step."""

    def __init__(self, config: Config, worker: int) -> None:
        self._config, self._worker = config, worker
        share = seats.divide(range(config.NPOP), config.run.workers)[worker]
        self._share = slice(share.start, share.stop)
        members = np.array(share, np.int32)
        self._same_columns = {
            "worker": np.full_like(members, worker),
            "member": members,
            "lifetime": np.ones_like(members),
        }
        self._steps = np.bincount(members, minlength=config.NPOP)
        self._rng = generator(config.run.seed, "worker", worker)
        self._objective, self._bounds = Objective(config, {}, self._rng), config.env.bounds

    def change_env(self, changes: Mapping[str, Any]) -> None:
        self._objective.function = bound(self._config, changes, self._rng)

    def compete(self, members: Members, perturbation: Spread | None = None) -> Report:
        weights = members.weights
        rows = (perturbation.around(weights) if perturbation else weights).numpy()[self._share]
        if isinstance(perturbation, Perturbation):
            rows = self._bounds.stepped(weights.numpy(), rows)
        columns = self._objective(rows := self._bounds.clip(rows))
        for name in (FITNESS, *self._config.nsga2.objectives):
            _rule_out(columns, name)
        fitness = columns.pop(FITNESS)
        lives = {**self._same_columns, "reward": fitness, **columns}
        info: dict[str, Any] = {"steps": self._steps, FITNESS: fitness}
        if np.count_nonzero(played := np.isfinite(fitness)) < len(fitness):
            lives = {name: column[played] for name, column in lives.items()}
        if not length(lives):
            return Report({}, {}, info)
        best = lives["member"][lives["reward"].argmax()] - self._share.start
        info["fittest"] = {FITNESS: fitness[best], "row": rows[best].copy()}
        return Report({}, CheckedLives(lives), info)

    def start(
        self, worlds: Any = None, state: Any = None, update: int = 0, learners: None = None
    ) -> None:
        fresh = generator(self._config.run.seed, "worker", self._worker, update)
        self._rng.bit_generator.state = state["rng"] if state else fresh.bit_generator.state
        self._objective.batched = state.get("batched") if state else None

    def saved(self, stored: object = ()) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        return [{}], {"rng": self._rng.bit_generator.state, "batched": self._objective.batched}

    def living(self) -> Columns:
        return {}


def fitness_of(
    config: Config, changes: Mapping[str, Any], rows: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """What the run's function gives `[N, D]` rows, outside any worker."""
    return Objective(config, changes, rng)(config.env.bounds.clip(rows))[FITNESS]


def _rule_out(columns: Columns, name: str) -> None:
    """Give a fitness of NaN to the rows with NaN or -inf in the column `name`, if there is one."""
    if name in columns and np.count_nonzero(known := np.isfinite(columns[name])) < len(known):
        if (columns[name] == np.inf).any():
            raise InputError(f"The function returned +inf as its {name}, which nothing can beat.")
        columns[FITNESS][~known] = np.nan
