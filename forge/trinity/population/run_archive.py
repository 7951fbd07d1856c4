"""The archive that is part of a run: made from its settings, and saved with its checkpoints."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from forge.blade.env import Columns
from forge.blade.lib.archive_file import StoredArchive
from forge.core.compare import same
from forge.core.errors import InputError
from forge.core.seeds import generator
from forge.ethyr.normaliser import OBSERVED
from forge.ethyr.search.archive import Archive, Offer
from forge.ethyr.search.cells import Grid, Voronoi
from forge.ethyr.torch.members import Members, State
from forge.trinity.config import Config
from forge.trinity.config.archive import ArchiveConfig
from forge.trinity.population.rows import state_for


class FixedNormaliser:
    """Keeps rows from one generation to later ones, so their normaliser must not change."""

    normaliser: np.ndarray | None = None
    """The normaliser that all its rows were measured with. They need it in order to act."""

    def hold_normaliser(self, moments: np.ndarray) -> None:
        """Give all members that observation normaliser. Reward statistics are untouched."""
        if self.normaliser is not None:
            moments[..., OBSERVED] = self.normaliser[..., OBSERVED]


class RunArchive(Archive, FixedNormaliser):
    """The elites of a quality-diversity search: the fittest row of weights in each cell.

    Attributes:
        rows: `[cells, D]`, each elite's weights.
        fitness: `[cells]`, each elite's fitness. It is NaN for an empty cell.
        measures: `[cells, measures]`, each elite's measures.
    """

    offered: Offer
    """The archive's verdict on each row of the latest generation."""

    def __init__(self, config: Config, params: np.ndarray) -> None:
        self.settings = settings = config.archive
        bounds = settings.each("low"), settings.each("high")
        cells: Grid | Voronoi = (
            Voronoi.even(*bounds, settings.centroids, generator(config.run.seed, "centroids"))
            if settings.kind == "cvt"
            else Grid(*bounds, settings.each("cells"))
        )
        super().__init__(cells, params.shape[1], params.dtype)
        self._stateful: Members | None = None
        """The elites when `keep_state` last saw them, if they have any state."""
        self.generations = 0
        """The number of generations since elites were last measured again."""
        self.outdated = False
        """Whether the task has changed since the elites earned their fitness."""
        self.renewals = 0
        """How often all elites have been measured on a new task."""

    def outdate(self) -> None:
        """The task has changed, so all elites must play again before the next update."""
        self.outdated = len(self.filled) > 0

    def renew(self, fitness: np.ndarray, measures: np.ndarray, update: int) -> None:
        """Rebuild the archive from new measurements of its elites, in the order of `filled`.

        Each elite competes for the cell that its new measures lie in.
        """
        rows = self.rows[self.filled]
        self.clear()
        self.add(rows, fitness, measures, update)
        self.outdated, self.generations = False, 0
        self.renewals += 1

    @property
    def remeasuring_is_due(self) -> bool:
        return 0 < self.settings.remeasure <= self.generations and len(self.filled) > 0

    def keep_state(self, played: Members, first_state: State) -> None:
        """Keep the state of the members that have just `played`, if they became elites."""
        if (played.state or self._stateful) and len(self.filled):
            known = Members.joined(
                [self._stateful, played] if self._stateful else [played], first_state
            )
            rows = self.rows[self.filled]
            self._stateful = Members(torch.from_numpy(rows), state=state_for(rows, known))

    def state_of(self, rows: np.ndarray) -> State:
        """The state of the elites that have these `rows`."""
        return state_for(rows, self._stateful) if self._stateful else {}

    def origins(self, members: Members, first_state: State) -> Members:
        """The `members` and the elites: all that a search may have made its next rows from."""
        if not self._stateful:
            return members
        present = Members(members.weights.cpu(), state=members.state)
        return Members.joined([present, self._elites()], first_state)

    def _elites(self) -> Members:
        rows = self.rows[self.filled]
        return Members(torch.from_numpy(rows), state=self.state_of(rows))

    def state_dict(self) -> dict[str, Any]:
        own: dict[str, Any] = {"normaliser": self.normaliser, "generations": self.generations}
        own |= {"outdated": self.outdated, "renewals": self.renewals}
        own |= {"layout": _layout(self.settings), "centroids": self._geometry().get("centroids")}
        own["state"] = self._elites().state if self._stateful else {}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not same(state["layout"], _layout(self.settings)):
            return  # It was empty, or `check_unchanged` would have refused.
        super().load_state_dict(state)
        self.normaliser, self.generations = state["normaliser"], state["generations"]
        self.outdated, self.renewals = state["outdated"], state["renewals"]
        if state["state"]:
            self._stateful = Members(torch.from_numpy(self.rows[self.filled]), state=state["state"])
        if state["centroids"] is not None:  # The run's seed may have changed.
            bounds = self.settings.each("low"), self.settings.each("high")
            self.cells = Voronoi(*bounds, state["centroids"])

    def tables(self) -> dict[str, Columns] | None:
        """What analysis needs, which has no weights. It is `None` while there is no elite."""
        if not len(filled := self.filled):
            return None
        measures = dict(zip(self.settings.measures, self.measures[filled].T, strict=True))
        elites = {"cell": filled, **measures, "fitness": self.fitness[filled]}
        elites |= {"times": self.times[filled], "update": self.updates[filled]}
        return StoredArchive(elites, self._geometry())._asdict()

    def _geometry(self) -> dict[str, np.ndarray]:
        own = "shape" if isinstance(self.cells, Grid) else "centroids"
        return {name: getattr(self.cells, name) for name in ("low", "high", own)}


def check_unchanged(saved: Mapping[str, Any] | None, settings: ArchiveConfig) -> None:
    """Refuse settings under which the `saved` elites would be lost, or mean something else."""
    now = _layout(settings)
    for name, before in saved["layout"].items() if saved and len(saved["cells"]) else ():
        if not same(before, now.get(name)):
            raise InputError(
                f"archive.{name} cannot change in a run that holds elites, and was {before}. "
                "Start a new run, with `forge train --from`."
            )


def _layout(settings: ArchiveConfig) -> dict[str, Any]:
    layout = {"measures": list(settings.measures), "kind": settings.kind}
    layout |= {key: settings.each(key) for key in ("low", "high")}
    size = settings.centroids if settings.kind == "cvt" else settings.each("cells")
    size_name = "centroids" if settings.kind == "cvt" else "cells"
    function = settings.function.rpartition(":")[2]  # Its module may go by another name.
    return {**layout, size_name: size, "fitness": settings.fitness, "function": function}
