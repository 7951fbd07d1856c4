"""Search algorithms: they ask for rows of weights to be played, and are told their fitness."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from forge.blade.env import Columns
from forge.blade.lib import tables
from forge.ethyr.torch.evolve import Perturbation, Samples, Spread
from forge.ethyr.torch.save import exact
from forge.trinity.algorithms import uses
from forge.trinity.algorithms.archiving import Archivist
from forge.trinity.algorithms.base import Algorithm
from forge.trinity.config.uses import Needs, Reads, Use
from forge.trinity.population.rows import checked_rows
from forge.trinity.sword import Report
from forge.trinity.task import Spec

_NOT_STATE = {"pantheon", "workers", "config", "net", "settings", "lives", "_has_started"}
_NOT_STATE |= {"_archivist"}


class Search(Algorithm):
    """The base class of methods that need only each policy's fitness. Give a subclass as `algo=`.

    In each generation Forge calls `ask` for a row of weights for each member, plays the rows, and
    gives their fitness to `tell`. Fitness is the mean return, and higher is better.

    Whatever `start`, `ask` and `tell` keep on `self` is saved with the run, so it resumes exactly.
    The arguments are as for `Algorithm`.
    """

    ranks_members = True
    centred = False
    """Whether it searches around one row, which all members hold between updates."""
    lives: Columns
    """In `tell`: the lives of the rows just played. `member` is the row that lived each."""
    _has_started = False

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        config = spec.config
        yield Reads("archive.*")
        yield from uses.of_generations(spec)
        yield Needs("SHAREINIT", not cls.centred, "all members start from one centre")
        if ":" in config.algo.name and not cls.centred:  # The user's `tell` may step the optimiser.
            yield from uses.of_optimiser(config)

    def start(self, rows: np.ndarray) -> None:
        """Set up the search from `rows`, the members' `[P, D]` weights.

        It is called again after a rollback or `resume --best`, with the best checkpoint's rows, and
        after a resume that changes the task. Anything that you set in it is then reset.
        """

    @abstractmethod
    def ask(self) -> Any:
        """Return the `[P, D]` rows to play, or a `Perturbation` of the first member's row."""

    @abstractmethod
    def tell(self, rows: Any, fitness: np.ndarray) -> None:
        """Learn from the `[P]` `fitness` of the `rows` that `ask` returned.

        Higher is better. NaN means that a row did not play.
        """

    @functools.cached_property
    def _archivist(self) -> Archivist:
        return Archivist(self)

    def update(self) -> None:
        if not self._has_started or self.net.ancestry.was_restored:
            self.start(self.net.model)
            self._has_started = True
        if self._archivist.remeasure_if_due():
            return
        asked = self.ask()
        if isinstance(asked, Perturbation):
            self._search_around_centre(asked)
        else:
            self._search_rows(asked)

    def compete(self, perturbation: Spread | None = None) -> tuple[np.ndarray, list[Report]]:
        fitness, reports = super().compete(perturbation)
        lives = tables.concatenate([report.lives for report in reports])
        self.lives = lives or {name: np.zeros(0, int) for name in ("member", "lifetime", "reward")}
        return fitness, reports

    def _search_rows(self, asked: Any) -> None:
        members, size = self.config.NPOP, self.net.first_row.shape[1]
        name = f"The rows from {type(self).__name__}.ask"
        rows = self.net.bounds.clip(checked_rows(asked, size, name, members, self.net.task.dtype))
        samples = self._hand_out(rows)
        self._archivist.before_play(samples)
        fitness, reports = self.compete(samples) if samples else self.compete()
        # The step comes first, so that the best checkpoint holds the rows that earned the score.
        self.pantheon.step_without_copy(reports)
        self._archivist.offer(rows, fitness, reports)
        if self.rolled_back:
            self.start(self.net.model)
        else:
            self.tell(rows, fitness)

    def _gather_at_champion(self) -> int:
        """If the members differ, copy the best over the others. Returns which was the best."""
        if self.net.are_alike():
            return 0
        champion = self.net.champion()
        self.net.breed(champion, np.delete(np.arange(self.config.NPOP), champion))
        return champion

    def _hand_out(self, rows: np.ndarray) -> Samples | None:
        """Make `rows` the members. A subclass may instead return samples to play in their place."""
        self.net.replace_rows(rows, self._archivist.origins())
        return None

    def _search_around_centre(self, perturbation: Perturbation) -> None:
        """Play a perturbation. `tell` comes first, so that this update logs its optimiser step."""
        self._archivist.before_play(perturbation)
        centre = self.net.first_row.clone()
        fitness, reports = self.compete(perturbation)
        self.tell(perturbation, fitness)
        if bounds := self.net.bounds:
            moved = bounds.stepped(centre.numpy(), self.net.first_row.numpy())
            self.net.move_centre(torch.from_numpy(moved))
        reports[0].info["statistics"] = {"diversity": perturbation.sigma}
        self.pantheon.step_without_copy(reports)
        self.pantheon.quill.row["es_seed"] = perturbation.seed
        if self.pantheon.elite_archive:
            rows = perturbation.around(centre).numpy(force=True)
            rows = bounds.stepped(centre.numpy(force=True), rows)
            self._archivist.offer(rows, fitness, reports)

    def _continue_from(self, state: Mapping[str, Any], branched: bool) -> None:
        super()._continue_from(state, branched)
        # After a resume on another task, the search starts again, so that no old fitness is kept.
        saved = self.net.saver.extra.get("pantheon", {}).get("task_changes", 0)
        self._has_started = saved == self.pantheon.task_changes

    def state_dict(self) -> dict[str, Any]:
        kind = type(self).__name__
        return {name: exact.freeze(value, f"{kind}.{name}") for name, value in self._kept().items()}

    def _kept(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in _NOT_STATE and value is not self.net.rng  # The run saves that.
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: exact.thaw(value) for name, value in state.items()})
