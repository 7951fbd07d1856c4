"""Training one run of a sweep and scoring its champions, in whichever process it is sent to."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from forge.blade.adapters.registry import Registry
from forge.blade.lib import run_files, sweep_files
from forge.core.errors import ForgeError
from forge.core.files import remove
from forge.trinity.runs import folder
from forge.trinity.smith import Native
from forge.trinity.sweeps import champion, listing
from forge.trinity.sweeps.curve import CurveRecorder, scored
from forge.trinity.sweeps.grid import Point
from forge.trinity.trinity import Trinity, checked


class Job(NamedTuple):
    registry: Registry | None
    """Registers the user's environments when it is unpickled, and is not used otherwise."""
    point: Point
    trinity: Trinity | None
    callbacks: Any
    working_directory: Path

    def run(self) -> None:
        path = self.point.path
        with contextlib.suppress(OSError):  # A node may lack it, and need nothing from it.
            os.chdir(self.working_directory)
        if not sweep_files.holds_sweep(path.parent):
            raise ForgeError(
                f"The machine that it was sent to does not see {path.parent}. "
                "A sweep's folder must be on a file system that all nodes share."
            )
        if not listing.is_trained(self.point):
            self._train()
        self._score_champions()

    def _train(self) -> None:
        config, folders = self.point.config, self.point.folders
        if config.backend == "ray":  # It is on Ray already, and its workers stay on its node.
            config = config.updated({"run.backend": "auto", "run.ray_address": None})
        if config.run.seconds is not None and folder.has_progress(folders[0]):
            left = config.run.seconds - folder.status(folders[0])["train_seconds"]
            config = config.updated({"run.seconds": max(left, 0)})
        for run in folders:
            remove(run / sweep_files.FINISHED)
        config = config.updated({"LOAD": folder.holds_run(self.point.path)})
        native = Native(config, None, self.trinity, self.callbacks)
        native.run(CurveRecorder(self.point, native))
        for run in self.point.folders:
            sweep_files.mark(run, sweep_files.Finish(self.point.limits, native.pantheon.tick))

    def _score_champions(self) -> None:
        found = champion.play(self.point, checked(self.trinity).sword)
        for name, run in run_files.populations(self.point.path).items():
            finish, status = sweep_files.finish_of(run), folder.status(run)
            assert finish, "It has been trained."
            spent = (status[key] for key in ("updates", "agent_steps", "train_cpu_seconds"))
            sweep_files.extend_curve(run, scored(sweep_files.CurvePoint(*spent), found, name))
            sweep_files.mark(run, finish._replace(champion=found.get(name)))
