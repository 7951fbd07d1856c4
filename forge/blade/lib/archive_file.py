"""A run's elites and its Pareto front, without weights, as files that need no torch to read."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from forge.blade.env import Columns
from forge.blade.lib.run_files import ARCHIVE, FRONT
from forge.blade.lib.segments import opened, stamp
from forge.core import live
from forge.core.files import publish, remove

OWN_COLUMNS = ("cell", "fitness", "times", "update")
FRONT_COLUMNS = ("point", "times", "update")
_GROUPS = {ARCHIVE: ("elites", "cells"), FRONT: ("points", "hypervolume")}


class StoredArchive(NamedTuple):
    elites: Columns
    cells: Columns
    """The measures' `low` and `high`, and a grid's `shape` or else the `centroids`."""

    @property
    def measures(self) -> list[str]:
        return [name for name in self.elites if name not in OWN_COLUMNS]

    @property
    def capacity(self) -> int:
        """The number of its cells, filled or not."""
        cells = self.cells
        return int(np.prod(cells["shape"])) if "shape" in cells else len(cells["centroids"])


def read(run: Path) -> StoredArchive | None:
    """`None` if the run has no elites."""
    return StoredArchive(**tables) if (tables := read_tables(run / ARCHIVE)) else None


def write_tables(path: Path, tables: Mapping[str, Columns] | None) -> None:
    """With no `tables`, remove the file."""
    if tables is None:
        return remove(path)
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        stamp(file)
        for name, arrays in tables.items():
            group = file.create_group(name, track_order=True)
            for key, values in arrays.items():
                group.create_dataset(key, data=values, fletcher32=bool(len(values)))
    publish(path, buffer.getbuffer())


def read_tables(path: Path) -> Mapping[str, Columns] | None:
    if present := live.contents_of(path):
        return present
    try:
        with opened(path, "Resuming the run writes it anew.") as file:
            groups = {name: file[name] for name in _GROUPS[path.name]}
            return {name: {key: own[key][()] for key in own} for name, own in groups.items()}
    except FileNotFoundError:
        return None
