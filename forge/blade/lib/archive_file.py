"""A run's elites without their weights, as a file that needs no torch to read."""

import io
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from forge.blade.env import Columns
from forge.blade.lib.run_files import ARCHIVE
from forge.blade.lib.segments import opened, stamp
from forge.core import live
from forge.core.files import publish

OWN_COLUMNS = ("cell", "fitness", "times", "update")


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


def write(run: Path, archive: StoredArchive) -> None:
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        stamp(file)
        for name, arrays in archive._asdict().items():
            group = file.create_group(name, track_order=True)
            for key, values in arrays.items():
                group.create_dataset(key, data=values, fletcher32=True)
    publish(run / ARCHIVE, buffer.getbuffer())


def read(run: Path) -> StoredArchive | None:
    """`None` if the run has no elites."""
    if present := live.contents_of(run / ARCHIVE):
        return StoredArchive(**present)
    try:
        with opened(run / ARCHIVE, "`forge resume` writes it anew.") as file:
            groups = (file[name] for name in StoredArchive._fields)
            return StoredArchive(*({key: group[key][()] for key in group} for group in groups))
    except FileNotFoundError:
        return None
