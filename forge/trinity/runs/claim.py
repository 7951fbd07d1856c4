"""Locking a run's folder while it trains, and cleaning up after a failed start."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from forge.blade.lib import stored_config
from forge.core import files
from forge.core.errors import InputError, already_a_run
from forge.core.lock import FolderLock, locked
from forge.trinity.config import Config
from forge.trinity.runs import folder
from forge.trinity.runs.resume_command import ResumeCommand
from forge.trinity.task import Task

_LOOK_SECONDS = 0.1


class Claim:
    """A trainer's lock on its folder. With `TEST` it takes no lock, and writes nothing."""

    def __init__(self, name: str) -> None:
        self._place = files.Anchored(Path(name))
        self.path = self._place.path
        self._lock: FolderLock | None = None
        self._looked_at = time.monotonic()

    @property
    def shown(self) -> Path:
        """The folder as the user would type it now."""
        return self._place.shown

    @contextlib.contextmanager
    def held(self, config: Config, command: ResumeCommand | None = None) -> Iterator[None]:
        resuming = config.LOAD or config.BEST
        if resuming and not folder.holds_run(self.path):
            raise InputError(f"There is no run to load in {self.shown}.")
        if config.TEST:
            yield
            return
        if not resuming and folder.holds_run(self.path):
            raise already_a_run(self.shown, self._how_to_resume(command) if command else None)
        with locked(self.shown) as self._lock:
            if not resuming and folder.holds_run(self.path):  # Another trainer was quicker.
                raise already_a_run(self.shown)
            self._earlier = folder.read_records(self.path)
            self.was_empty = not folder.has_progress(self.path)
            yield

    def _how_to_resume(self, command: ResumeCommand) -> str:
        with contextlib.suppress(InputError):  # Its config is damaged.
            if command.fits(folder.open_config(self.path)):
                return command.words(self.shown)
        return "give `forge resume` the folder, and any code of your own that the run names."

    def over(self, inner: Path) -> "Claim":
        """Return a claim on a run inside this one, such as a species, under the same lock."""
        claim = Claim(str(inner))
        claim._lock, claim._earlier = self._lock, folder.read_records(inner)
        claim.was_empty = not folder.has_progress(inner)
        return claim

    @property
    def may_write(self) -> bool:
        return self._lock is not None and not self._lock.is_lost()

    def check(self) -> None:
        """Raise if the lock has been lost. Each write checks too, but the next may be far off."""
        if self._lock:
            self._lock.check()

    def check_now_and_then(self) -> None:
        """`check`, for a loop so quick that asking the file system each time would slow it."""
        if (now := time.monotonic()) - self._looked_at >= _LOOK_SECONDS:
            self._looked_at = now
            self.check()

    def record(self, config: Config, code: Mapping[str, Any], task: Task) -> None:
        """Write the run's config and provenance."""
        if self._lock:
            files.make_folder(self.path)
            files.remove_partial_files(self.path)
            self._lock.know_by(())
            folder.write_config(config, code, task)
            self._lock.know_by(folder.record_paths(self.path))

    def record_settings(self, config: Config) -> None:
        """Write only the config, for the outer folder of a run of species."""
        stored_config.write(self.path, config.stored())

    def undo(self, first_checkpoint: Path | None = None) -> None:
        """Restore the folder's records as they were found, so that the command can be rerun."""
        if self._lock:
            self._lock.know_by(())
            if first_checkpoint:
                files.remove(first_checkpoint)
            folder.restore_records(self._earlier)
