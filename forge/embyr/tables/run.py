"""A run's folder as tables."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from forge.blade.env import AGENT, CAUSES, ORIGINS, Columns
from forge.blade.lib import archive_file, provenance, run_files, stored_config
from forge.blade.lib.segments import Log
from forge.core.errors import InputError, brief, unknown
from forge.core.files import Anchored, PathLike
from forge.core.settings import to_number

_ALWAYS = {
    "lives": ("update", "worker", "member", "lifetime"),
    "updates": ("update", "agent_steps", "lives", "score"),
    "living": ("worker", "member", "world", "age"),
    "lineage": ("update", "member", "id", "parent", "parent_id", "mate", "mate_id"),
    "league": ("update", "member", "opponent", "games", "wins", "win_rate"),
    "archive": archive_file.OWN_COLUMNS,
    "front": archive_file.FRONT_COLUMNS,
}


class Run:
    """A run's settings and its log, as pandas tables.

    `train`, `resume`, `optimise` and `load_run` return one, and you can give it to any function
    that takes a run's folder. docs/formats.md lists the columns of each table. A table is read
    when you first use it, so load the run again to see newer rows.

    Attributes:
        path: The run's folder.
    """

    def __init__(self, folder: PathLike) -> None:
        self.path = Path(folder).expanduser()
        self._place = Anchored(self.path)
        self._log = Log(self._place.path)
        source = self.path / run_files.CONFIG
        if not (source.is_file() or self._log.folder.is_dir()):
            raise InputError(
                f"There is no run in {self.path}: {self.path.resolve()} has no config and no log."
            )
        folders = run_files.species(self.path)
        self.species: dict[str, Run] = {name: type(self)(own) for name, own in folders.items()}
        """Each species' own `Run`, by name. This run's tables join theirs, with a `species`."""
        self.config: dict[str, Any] = self._read_config(source) if source.is_file() else {}
        """The settings, as nested plain data. Empty for a log that a bare Quill wrote."""

    def _read_config(self, source: Path) -> dict[str, Any]:
        # Beside a bare Quill's log, the file is the user's own, and may hold few settings.
        bare = self._log.folder.is_dir() and not run_files.was_trained(self.path)
        return (bare and stored_config.read(source)) or stored_config.read_whole(source)

    @functools.cached_property
    def _whole(self) -> "Run":
        """The run that this is a species of, or else this one."""
        folder = self._place.path.parent.parent
        if self.config.get("env", {}).get("species") and run_files.species(folder):
            with contextlib.suppress(InputError):  # A species can be read even if the rest cannot.
                return Run(folder)
        return self

    def __fspath__(self) -> str:
        return str(self._place.shown)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @functools.cached_property
    def lives(self) -> pd.DataFrame:
        """A row for each finished episode or life, with its `member`, `lifetime` and `reward`."""
        if self.species:
            return self._joined(attrgetter("lives"))
        return _frame("lives", self._log.read("lives"), death_causes(self))

    def read_lives(self, columns: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
        """Some columns of `lives`. No others are read, which saves time and memory on a long log.

        Args:
            columns: The columns to read. It is an error if the log lacks one.
            optional: Further columns, which are read if the log has them.
        """
        if self.species:
            return self._joined(lambda run: run.read_lives(columns, optional))
        columns = [columns] if isinstance(columns, str) else list(columns)
        table = _frame("lives", self._log.read("lives", [*columns, *optional]), death_causes(self))
        for name in columns if len(table) else ():
            if name not in table:
                raise unknown("column", name, self._log.read("lives", last_only=True))
        return table.reindex(columns=columns + [name for name in optional if name in table])

    @functools.cached_property
    def updates(self) -> pd.DataFrame:
        """A row for each update, with its `score`, `agent_steps` and losses.

        A value that each member has gets a column for each: `score_0`, `score_1` and so on.
        """
        if self.species:
            return self._joined(attrgetter("updates"))
        table = self._log.read("updates")
        for name in [name for name, values in table.items() if values.ndim > 1]:
            values, stem = table.pop(name), name.removesuffix("_by_member")
            stem = "score" if name == "member_scores" else stem
            table |= {f"{stem}_{i}": c for i, c in enumerate(values.reshape(len(values), -1).T)}
        return _frame("updates", table)

    @functools.cached_property
    def living(self) -> pd.DataFrame:
        """The agents that were alive when the log was last written, with their ages."""
        if self.species:
            return self._joined(attrgetter("living"))
        return _frame("living", self._log.read("living", last_only=True))

    @functools.cached_property
    def lineage(self) -> pd.DataFrame:
        """A row for each individual that has held a member's place, with its parents' ids."""
        if self.species:
            return self._joined(attrgetter("lineage"))
        return _frame("lineage", self._log.read("lineage"))

    @functools.cached_property
    def league(self) -> pd.DataFrame:
        """A row for each member and opponent that ended games of a league in an update."""
        if self.species:
            return self._joined(attrgetter("league"))
        table = _frame("league", self._log.read("league"))
        return table.assign(opponent=table.opponent.map(os.fsdecode))

    def ancestors(self, member: int) -> pd.DataFrame:
        """The rows of `lineage` that lead from a founder, through each `parent_id`, to a member.

        Args:
            member: The member whose present individual ends the line.
        """
        lineage = opened(self).lineage
        own = np.flatnonzero(lineage.member == member)
        if not len(own):
            raise InputError(f"The lineage of {self.path} has no member {member!r}.")
        parents = pd.Index(lineage.id).get_indexer(pd.Index(lineage.parent_id))
        line = [own[-1]]
        while parents[line[-1]] >= 0:
            line.append(parents[line[-1]])
        return lineage.iloc[line[::-1]]

    @property
    def best_row(self) -> np.ndarray:
        """After `optimise`: the row with the highest fitness that was evaluated."""
        return self._best["row"][-1].copy()

    @property
    def best_fitness(self) -> float:
        """What the function gave for `best_row`."""
        return float(self._best["fitness"][-1])

    @functools.cached_property
    def _best(self) -> Columns:
        if not is_of_a_function(self):
            raise InputError(
                f"{self.path} is not the run of a function. Its best weights are those of "
                "forge.load_policy(run, best=True)."
            )
        if not (best := self._log.read("best")):
            raise InputError(f"No row of {self.path} has had a fitness yet.")
        return best

    @functools.cached_property
    def archive(self) -> pd.DataFrame:
        """A row for each elite: its `cell`, its measures and its `fitness`."""
        if self.species:
            return self._joined(attrgetter("archive"))
        stored = archive_file.read(self._place.path)
        return _frame("archive", stored.elites if stored else {})

    def elite(self, *cells: int) -> str:
        """An address for some of the archive's elites, which can be given wherever a run can.

        Args:
            *cells: The elites' cells. With none, it is the address of the fittest elite.
        """
        numbers = (str(to_number("cell", cell, int)) for cell in cells)
        return f"{os.fspath(self)}@{','.join(numbers) or 'best'}"

    @functools.cached_property
    def front(self) -> pd.DataFrame:
        """A row for each point of the Pareto front: its number, `point`, and its objectives."""
        if self.species:
            return self._joined(attrgetter("front"))
        stored = archive_file.read_tables(self._place.path / run_files.FRONT)
        return _frame("front", stored["points"] if stored else {})

    def point(self, *points: int) -> str:
        """An address for some points of the Pareto front, which can be given wherever a run can.

        Args:
            *points: Their numbers in `front`. With none, it is the address of the whole front.
        """
        numbers = ",".join(str(to_number("point", point, int)) for point in points)
        return f"{os.fspath(self)}@front{':' * bool(points)}{numbers}"

    @functools.cached_property
    def events(self) -> pd.DataFrame:
        """Rollbacks, branches, replaced workers, damaged files and inexact resumes."""
        if self.species:
            return self._joined(attrgetter("events"))
        return pd.DataFrame(self._log.events(), columns=["update", "kind", "message", "time"])

    @functools.cached_property
    def provenance(self) -> list[dict[str, Any]]:
        """Package versions and git commits: an entry for each time that they changed."""
        return provenance.read(next(iter(self.species.values()), self)._place.path) or []

    def _joined(self, read: Callable[["Run"], pd.DataFrame]) -> pd.DataFrame:
        tables = {name: read(run) for name, run in self.species.items()}
        table = pd.concat(tables, names=["species"]).reset_index(0).reset_index(drop=True)
        return table.astype(dict.fromkeys({"species", AGENT} & set(table), "category"))


def opened(run: PathLike) -> Run:
    """One of a single population, as a figure that pooled species would mean nothing."""
    if (found := opened_whole(run)).species:
        run_files.check_one_population(found._place.shown)
    return found


def opened_whole(run: PathLike) -> Run:
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"A run is a folder, or what forge.load_run returns, not {brief(run)}.")
    return run if isinstance(run, Run) else Run(run)


def whole_of(run: Run) -> Run:
    """The run that the user trained, if `run` is one of its species, or else `run` itself."""
    return run._whole


def given_seed(run: Run) -> int | None:
    """The seed that the user gave. A species has its own, which is derived from that."""
    return whole_of(run).config.get("run", {}).get("seed")


def is_of_a_function(run: Run) -> bool:
    return bool(run.config.get("env", {}).get("dimensions"))


def said_of_its_env(run: Run) -> dict[str, Any]:
    """Its `scored_by` and `death_causes`. The first release recorded neither."""
    said = run.provenance[-1].get("env") if run.provenance else None
    return said if isinstance(said, dict) else {}


def death_causes(run: Run) -> list[str]:
    return list(map(str, said_of_its_env(run).get("death_causes", CAUSES)))


def _frame(name: str, table: Columns, causes: Sequence[str] = ()) -> pd.DataFrame:
    categories = {} if name in ("archive", "front") else {"cause": causes, "origin": ORIGINS}
    columns: dict[str, Any] = table or {column: np.zeros(0, int) for column in _ALWAYS[name]}
    for column in categories.keys() & columns.keys():
        names = pd.Index(categories[column])
        with contextlib.suppress(ValueError):  # The user's own codes stay numbers.
            columns[column] = pd.Categorical.from_codes(columns[column], names)
    if AGENT in columns and columns[AGENT].dtype.kind == "S":
        agents, codes = np.unique(columns[AGENT], return_inverse=True)
        named = pd.Categorical.from_codes(codes, pd.Index(map(os.fsdecode, agents)))
        columns[AGENT] = named.remove_categories("") if b"" in agents[:1] else named
    return pd.DataFrame(columns, copy=False)
