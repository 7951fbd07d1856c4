"""The report on a sweep's folder."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.api.arguments import as_list, output_file
from forge.blade.lib import sweep_files
from forge.core.errors import InputError
from forge.core.files import Anchored, publish

if TYPE_CHECKING:
    from forge.embyr.tables.comparison import NamedRuns

logger = logging.getLogger(__name__)


def sweep_among(runs: Sequence[Any]) -> tuple[Path | None, list[Any]]:
    """Return the sweep that was given, if any, and the runs that are not part of it.

    A shell's `SWEEP/*` gives the sweep's listing, its runs and its other files.
    """
    given = [run for several in runs for run in as_list(several)]
    paths = [
        Path(run).expanduser() if isinstance(run, str | os.PathLike) else None for run in given
    ]
    folders = (own.parent if own.name == sweep_files.LISTING else own for own in paths if own)
    sweeps = {own.resolve(): own for own in folders if sweep_files.holds_sweep(own)}
    if not sweeps:
        return None, given
    if len(sweeps) > 1:
        first, second, *_ = sweeps.values()
        raise InputError(
            f"{first} and {second} are both sweeps, and a report ranks one. Name the runs of "
            "the other."
        )
    ((place, folder),) = sweeps.items()
    names = {entry.name for entry in sweep_files.read(folder).runs}

    def is_part(path: Path) -> bool:
        inside = path.parent.resolve() == place and (path.name in names or path.is_file())
        return inside or path.resolve() == place

    return folder, [
        run for run, own in zip(given, paths, strict=True) if not (own and is_part(own))
    ]


def report_sweep(
    folder: Path, page: Anchored, others: NamedRuns, sections: list[Any], metric: str | None
) -> Path:
    """Write the page, and beside it the figure and the table."""
    from forge.embyr.pages.sweep import files_by_suffix
    from forge.embyr.tables.sweep_results import notes_of, results_by_species

    files = {suffix: output_file(page.shown.with_suffix(suffix)) for suffix in (".png", ".csv")}
    files[".html"] = page
    found = results_by_species(folder, metric)
    for note in notes_of(found):
        logger.warning(note)
    for suffix, data in files_by_suffix(folder, found, others, sections).items():
        publish(files[suffix].path, data)
    return page.shown
