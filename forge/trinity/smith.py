"""The runner: it takes a run from update to update, saves it, and replaces lost workers."""

import contextlib
import logging
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from forge.core import live
from forge.core.errors import ForgeError, InputError
from forge.core.imports import imports_frozen
from forge.ethyr.torch.device import one_thread
from forge.ethyr.workers import CapacityError, WorkerLostError, Workers
from forge.trinity.config import Config
from forge.trinity.pantheon import Pantheon
from forge.trinity.runs import plan
from forge.trinity.runs.amendment import Amendment
from forge.trinity.runs.claim import Claim
from forge.trinity.runs.hooks import Hooks
from forge.trinity.runs.part import Part
from forge.trinity.runs.resume_command import ResumeCommand
from forge.trinity.runs.staleness import BoundedStaleness
from forge.trinity.runs.stopping import StopRequests
from forge.trinity.species import checkpoints
from forge.trinity.species.worker import SpeciesWorker
from forge.trinity.trinity import Trinity, checked

__all__ = ["Native"]

logger = logging.getLogger(__name__)

WAIT_PER_WRITE = 30
"""If checkpoints are large, the time between two is at least this multiple of a write's time."""

Observer = Callable[[Mapping[str, Any]], None]


class Native:
    """Trains until a limit in `config.run` is reached, or a signal or a callback stops it.

    A run has one population, or one for each species. They share the workers, make each update
    together, and are saved together.

    Args:
        config: The run's settings. `MODELDIR` is its folder, and `LOAD` or `BEST` resumes it.
        args: Any object of your own. Your Pantheon, God and Sword get it as `self.args`.
        trinity: Your subclasses of those three, if you have any.
        callbacks: One callback or a list of them, as `forge.train` takes.
    """

    def __init__(
        self,
        config: Config,
        args: Any = None,
        trinity: Trinity | None = None,
        callbacks: Any = None,
    ) -> None:
        self.config, self.args, self.trinity = config, args, checked(trinity)
        self._hooks, self._callbacks = Hooks(callbacks), callbacks
        self.parts: dict[str, Part] = {}
        """A `Part` for each population, by species. Without species, the only name is empty."""
        self.amendments: Mapping[str, Amendment] = {}
        """The settings that a resume changes, by species."""
        self.before_workers: Callable[[], None] = lambda: None
        """Called once all checks have passed, and each part has its server."""

    @property
    def pantheon(self) -> Pantheon:
        """The run's server or, with species, that of the first species."""
        return next(iter(self.parts.values())).pantheon

    @property
    def step_watchers(self) -> list[str]:
        """The names of the callbacks that are called after each optimiser step."""
        return self._hooks.step_watchers

    @property
    def rows(self) -> dict[str, Mapping[str, Any]]:
        """Each population's row of the log for the latest update."""
        return {name: part.pantheon.quill.row for name, part in self.parts.items()}

    @imports_frozen()
    def run(self, observer: Observer | None = None) -> None:
        """Train.

        Args:
            observer: It is given each update's row of the log or, with species, their rows by name.
        """
        # A resume needs the worlds, which only the files hold, even if a callback starts it.
        resuming = (self.config.LOAD or self.config.BEST) and not self.config.TEST
        reading = live.serving(None if resuming else {})
        with reading, self._hooks.ending(), one_thread(), self._prepared(), self._signals:
            for _ in self._updates(observer):
                pass
        if self._signals.received and not self.config.TEST:
            logger.warning(
                self._how_to_resume(f"Stopped and saved at update {self.pantheon.tick}.")
            )
        self._signals.obey()

    @contextlib.contextmanager
    def _prepared(self) -> Iterator[None]:
        """Check everything that can be checked in advance, then lock the run's folder."""
        self._signals, self._ever_started = StopRequests(), False
        self._claim = claim = Claim(self.config.MODELDIR)
        config = self.config.updated({"MODELDIR": claim.path})
        self.config, plans = plan.make_plans(config, self.trinity)
        self._sharing_worlds = [name for group in plan.sharings_of(plans) for name in group.species]
        populations = {name: own.config for name, own in plans.items()}
        self._command = ResumeCommand(config, populations, self.trinity, self._callbacks)
        with claim.held(self.config, self._command), contextlib.ExitStack() as ending:
            for own in plans.values():
                ending.callback(own.arguments.note_changes)
            self.parts = {
                name: Part(
                    own,
                    claim.over(Path(own.config.MODELDIR)) if name else claim,
                    self.trinity,
                    self.args,
                    self._hooks.callbacks,
                    self.amendments.get(name, Amendment()),
                )
                for name, own in plans.items()
            }
            yield

    def _updates(self, observer: Observer | None = None) -> Generator[None, None, None]:
        """Train, yielding before each update and once more before the run ends."""
        self._open(Part.first_config)
        try:
            self.before_workers()
            yield from self._train_with_replacements(observer)
        except Exception as error:
            self._after_failure(error)
            raise
        finally:  # Nothing may be written once the lock has gone.
            self._discard_unsaved_log()

    def _open(self, config_of: Callable[[Part], Config]) -> None:
        """Build each population's server."""
        writes_species = len(self.parts) > 1 and not self.config.TEST
        if writes_species:
            checkpoints.bring_level([part.claim.path for part in self.parts.values()])
        for part in self.parts.values():
            part.open(config_of(part))
        if writes_species:
            self._claim.record_settings(self.config)
        self._introduce_species()

    def _introduce_species(self) -> None:
        """Give each species the others' present weights, to play against and to save."""
        for name, part in self.parts.items() if len(self.parts) > 1 else ():
            stored = checkpoints.stored_policy(part.pantheon.net)
            for other in self.parts.values():
                if other is not part:
                    other.pantheon.net.task.basis.others[name] = stored

    def _in_turn(self, workers: Workers, with_others: bool = False) -> Iterator[Part]:
        """Yield each part, after switching the workers to its population."""
        for name, part in self.parts.items():
            if name:
                others = part.pantheon.net.task.basis.others if with_others else {}
                workers.call(SpeciesWorker.turn_to, name, others)
            yield part

    def _train_with_replacements(self, observer: Observer | None) -> Iterator[None]:
        """Train. If a worker is lost, all return to the last checkpoint, to keep the run exact."""
        losses, allowed = 0, self.config.run.worker_restarts
        while True:
            started = False
            try:
                plans = {name: part.plan for name, part in self.parts.items()}
                with plan.start_workers(plans, self.config.run.workers, self.args) as workers:
                    for part in self._in_turn(workers):
                        part.start(workers, plan.partners_of(part.config.env.species, plans))
                    started = self._ever_started = True
                    yield from self._train(workers, observer)
                    return
            except CapacityError as error:
                if not (losses and error.room):
                    raise
                self.config = self.config.updated(fewer := {"run.workers": error.room})
                for part in self.parts.values():
                    part.config = part.config.updated(fewer)
                self._tell("fewer workers", f"{error} Going on with {error.room}.")
            except WorkerLostError as error:
                if losses == allowed or self.config.TEST or self._signals.received:
                    self._note("worker lost", f"{error} Gave up.")
                    raise WorkerLostError(
                        f"{error} Workers were replaced {losses} times (run.worker_restarts)."
                    ) from None
                self._claim.check()  # Another run may have taken the folder.
                losses += 1
                self._discard_unsaved_log()
                if started:  # Otherwise the servers are still as they were opened.
                    self._open(lambda part: part.config.updated({"LOAD": True, "BEST": False}))
                self._tell("worker replaced", f"{error} Going on from update {self.pantheon.tick}.")

    def _train(self, workers: Workers, observer: Observer | None) -> Iterator[None]:
        config, parts = self.config, self.parts.values()
        staleness = BoundedStaleness(workers, config)
        for part in self._in_turn(workers):
            part.begin(cast(Workers, staleness) if config.run.staleness else workers)
        in_memory = {path: own for part in parts for path, own in part.live_checkpoints().items()}
        saved_at, unsaved = time.monotonic(), False
        yield
        while not (finished := self._is_finished()) or staleness.behind:
            update, interval = self.pantheon.tick + 1, self._save_interval()
            kept = any(part.pantheon.net.saver.keeps(update) for part in parts)
            saving = kept or time.monotonic() - saved_at >= interval
            with live.serving(in_memory):
                self._update(workers, staleness, saving or finished or update == config.run.updates)
            unsaved = (time.monotonic() - saved_at < interval and not kept) or staleness.behind
            if not unsaved:
                self._save(workers)
                saved_at = time.monotonic()
            elif interval > config.checkpoint.seconds:  # Do not let lives pile up in memory.
                for part in parts:
                    part.pantheon.quill.flush_after(config.checkpoint.seconds)
            if observer:
                observer(self.rows.get("", self.rows))
            yield
        if unsaved:
            self._save(workers)
        for reason in dict.fromkeys(part.stop_reason for part in parts):
            if reason is not None:
                self._note("stop", reason)

    def _update(self, workers: Workers, staleness: BoundedStaleness, wait_for_all: bool) -> None:
        """Update every population. Each plays against the others' weights from before this."""
        for part in self._in_turn(workers, with_others=True):
            if not staleness.behind:
                part.deliver_curriculum(workers)
            staleness.closing = wait_for_all or part.needs_all_workers()
            part.before_update(workers)
        if self._sharing_worlds:
            members = {
                name: self.parts[name].pantheon.net.members_for_rollout()
                for name in self._sharing_worlds
            }
            workers.call(SpeciesWorker.play_shared_worlds, members)
        for part in self._in_turn(workers):
            part.update(workers)
            part.after_update(
                {"staleness": staleness.staleness} if self.config.run.staleness else {}
            )
        self._introduce_species()

    def _is_finished(self) -> bool:
        stopped = self._signals.received or any(part.is_finished() for part in self.parts.values())
        return bool(stopped) or self._has_made_its_steps()

    def _has_made_its_steps(self) -> bool:
        steps = sum(part.pantheon.quill.totals["agent_steps"] for part in self.parts.values())
        return self.config.run.steps is not None and steps >= self.config.run.steps

    def _save_interval(self) -> float:
        """The seconds between saves. Clusters and archives cost more, and are saved less often."""
        seconds, parts = self.config.checkpoint.seconds, self.parts.values()
        large = self.config.backend == "ray" or any(part.pantheon.elite_archive for part in parts)
        if seconds and large:
            return max(seconds, WAIT_PER_WRITE * sum(part.save_seconds for part in parts))
        return seconds

    def _save(self, workers: Workers) -> None:
        for part in self._in_turn(workers):
            part.save(workers)

    def _discard_unsaved_log(self) -> None:
        for part in self.parts.values():
            part.pantheon.quill.discard()

    def _after_failure(self, error: Exception) -> None:
        """If a mistake left nothing worth keeping, clean up so that the command can be rerun."""
        if not self._claim.may_write:
            return
        parts = self.parts.values()
        mistake = isinstance(error, InputError) or not isinstance(error, ForgeError)
        untried = all(part.claim.was_empty for part in parts) and any(map(Part.is_untried, parts))
        if mistake and (untried or not self._ever_started):
            self._undo(first_checkpoints=untried)
        elif isinstance(error, ForgeError):
            error.add_note(self._how_to_resume("The last checkpoint is whole."))

    def _undo(self, first_checkpoints: bool) -> None:
        for part in self.parts.values():
            part.claim.undo(part.pantheon.net.saver.latest_path if first_checkpoints else None)
        self._claim.undo()

    def _tell(self, kind: str, message: str) -> None:
        logger.warning(message)
        self._note(kind, message)

    def _note(self, kind: str, message: str) -> None:
        for part in self.parts.values():
            part.pantheon.quill.note(kind, message)

    def _how_to_resume(self, preface: str) -> str:
        return f"{preface} To go on: {self._command.words(self._claim.shown)}"

    def how_to_train_longer(self) -> str | None:
        """After `run`: what trains it as long again, if it ran out of updates, steps or time."""
        run, parts = self.config.run, self.parts.values()
        if not any(part.is_at_limit() for part in parts) and not self._has_made_its_steps():
            return None
        limits = {"updates": run.updates and 2 * run.updates, "steps": run.steps and 2 * run.steps}
        stops = {**limits, "seconds": run.seconds, "until_score": run.until_score}
        given = {name: limit for name, limit in stops.items() if limit is not None}
        return f"It reached its limit. To go on: {self._command.words(self._claim.shown, given)}"
