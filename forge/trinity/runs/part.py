"""One population's part in a run: its server, its algorithm, its callbacks and its checkpoints."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from forge.blade.lib import run_files, tables
from forge.core import live
from forge.core.errors import InputError
from forge.ethyr.torch.save.blocks import BlockFolder
from forge.ethyr.workers import Workers
from forge.trinity.acting import visitors
from forge.trinity.acting.opponents import Pool, freeze, freezes_after
from forge.trinity.algorithms import Algorithm, Search
from forge.trinity.algorithms.archiving import remeasure_outdated_elites
from forge.trinity.checkpoints.record import RunnerRecord
from forge.trinity.config import Config
from forge.trinity.pantheon import Pantheon
from forge.trinity.runs import classes, folder, identity, resume
from forge.trinity.runs.amendment import Amendment
from forge.trinity.runs.callbacks import Callback
from forge.trinity.runs.claim import Claim
from forge.trinity.runs.hooks import Hooks
from forge.trinity.runs.plan import Plan
from forge.trinity.runs.stopwatch import Stopwatch
from forge.trinity.scoring.columns import check_logged
from forge.trinity.sword import Sword
from forge.trinity.task import has_own_loss
from forge.trinity.trinity import Trinity

logger = logging.getLogger(__name__)


class Part:
    """One population of a run: each species, or the only one. Its methods are called in order.

    Args:
        plan: The population's checked config, and its algorithm's class.
        claim: The runner's hold on the population's folder.
        trinity: The classes that the user gave.
        args: The launch script's own object, for those classes.
        callbacks: The run's callbacks. Each population calls them, and saves their state.
        amendment: The settings that a resume changes.
    """

    pantheon: Pantheon
    algorithm: Algorithm

    def __init__(
        self,
        plan: Plan,
        claim: Claim,
        trinity: Trinity,
        args: Any,
        callbacks: Sequence[Callback],
        amendment: Amendment,
    ) -> None:
        self.plan, self.config, self.claim = plan, plan.config, claim
        self._trinity, self._args, self._amendment = trinity, args, amendment
        self._hooks, self._watch = Hooks(callbacks), Stopwatch()
        self._arguments = plan.arguments.values | self._hooks.arguments().values
        self.save_seconds = 0.0
        """How long its latest checkpoint took to write."""

    def first_config(self) -> Config:
        """The config to `open` with when the run is launched."""
        path = self.claim.path
        if self.config.LOAD and not self.config.BEST and not folder.has_progress(path):
            logger.warning("%s was stopped before its first checkpoint: starting it.", path)
            return self.config.updated({"LOAD": False})
        return self.config

    def open(self, config: Config) -> None:
        """Build the server, from the checkpoint if `config` says so."""
        fresh = not (config.LOAD or config.BEST)
        if fresh and config.network.weights == "own" and config.code.weights is None:
            raise InputError(
                "This run starts from your own weights (network.weights), and has no checkpoint "
                "that holds them. Start it in a new folder, with forge.train(weights=...)."
            )
        trinity = self._trinity
        self.pantheon = pantheon = trinity.pantheon(config, self._args)
        pantheon.autosave = False
        pantheon.net.saver.about |= classes.about(self.plan.algorithm, trinity)
        if pantheon.periodic_evaluation and classes.chooses_actions(trinity.sword):
            pantheon.periodic_evaluation.play_with(trinity.sword, self._args)
        self._whole_updates = pantheon.tick
        saved = RunnerRecord.from_extra({} if config.TEST else pantheon.net.saver.extra)
        resume.check_classes(trinity, saved, ("pantheon", "god", "sword"))
        self._record, pantheon.pool = saved, Pool.restored(saved.pool) if saved.pool else None
        saved.visitors = {} if config.TEST else visitors.read(pantheon.net.task, saved.visitors)
        self._watch.seconds, self._watch.cpu_seconds = saved.seconds, saved.cpu_seconds
        self._hooks.load_state_dict(saved.callbacks)
        pantheon.begin()
        self.claim.record(config, trinity.custom_classes() | self._arguments, pantheon.net.task)

    def start(self, workers: Workers, partners: dict[str, Any]) -> None:
        """Give new workers what the checkpoint holds for them, and log what cannot be exact.

        Args:
            workers: They have not played yet.
            partners: The other species in its worlds, as `plan.partners_of` gives them.
        """
        pantheon, tick, saved = self.pantheon, self.pantheon.tick, self._record
        amended = self._amendment.messages(pantheon.follow_config(self._amendment.given))
        if not tick:
            pantheon.net.drop_inherited_traits(self._amendment.changed)
        given = identity.take_fingerprints(self.config, workers)
        if saved.visitors:
            workers.call(Sword.set_visitors, list(saved.visitors.values()))
        if not freezes_after(self.config, 0):
            pantheon.pool = None
        elif pantheon.pool:
            workers.call(Sword.set_pool, pantheon.pool)
        else:
            self._freeze(workers, alive=[])
        self.deliver_curriculum(workers)
        other_code = identity.is_another(self.config, given, saved, pantheon.curriculum.changes)
        reason, new_worlds, changed, new_fitness = resume.scatter(
            workers, self.config, saved, tick, other_code, partners, self._memories()
        )
        saved.fingerprints, saved.partners, saved.migration = given, partners, ""
        if missing := self._hooks.missing_from(saved.callbacks):
            lack = f"the callback {' and '.join(missing)} was not given again"
            reason = f"{lack}, {reason}" if reason else lack
        if reason:
            self._tell("inexact", f"This is not an exact continuation: {reason}.")
        if new_worlds and tick:
            pantheon.note_new_worlds()
            saved.branched = True
        new_sword = "sword" in self._trinity.custom_classes().keys() - saved.classes.keys()
        if changed and tick:
            pantheon.note_new_task(changed)
        elif (new_fitness or new_sword) and tick:
            pantheon.note_new_fitness()
        branching = pantheon.config.BEST and not self.config.TEST
        if branching and (best := pantheon.net.saver.best_checkpoint):
            message = (
                f"Went on after update {tick} from the best weights, of update {best['epoch']}."
            )
            self._tell("branch", message)
            saved.branched = True  # Saved until the algorithm has seen it.
        if reason or branching or amended or saved.worlds is None:
            self._write_checkpoint(workers)
        for message in amended:
            pantheon.quill.note("setting", message)
        self._amendment = Amendment()

    def begin(self, workers: Workers) -> None:
        """Make the algorithm, with its saved state, and start the clock."""
        kind, saved = self.plan.algorithm, self._record
        if saved.algorithm and kind.__name__ not in saved.algorithm:
            self.pantheon.net.forget_traits()  # They were another algorithm's.
        self.algorithm = kind(self.pantheon, workers)
        if kind.__name__ in saved.algorithm:
            self.algorithm._continue_from(saved.algorithm[kind.__name__], saved.branched)
        self._hooks.start(self.algorithm)
        self._watch.start(workers)

    def deliver_curriculum(self, workers: Workers) -> None:
        if (curriculum := self.pantheon.curriculum).undelivered:
            workers.call(Sword.change_env, curriculum.changes)
            curriculum.undelivered = False

    def needs_all_workers(self) -> bool:
        """Whether every worker must finish the next update, even with `run.staleness`."""
        update = self.pantheon.tick + 1
        return self.pantheon.curriculum.undelivered or freezes_after(self.config, update)

    def before_update(self, workers: Workers) -> None:
        """Do everything that must precede play in the next update."""
        pantheon = self.pantheon
        if pantheon.lesson_is_new and not pantheon.curriculum.undelivered:
            pantheon.begin_lesson()
            if not self.config.env.dimensions:
                workers.call(Sword.begin_lesson)
        self._hooks.before_update()
        remeasure_outdated_elites(self.algorithm)
        self.algorithm.before_rollout()

    def update(self, workers: Workers) -> None:
        """Have the algorithm make one update, and fill in its row of the log."""
        pantheon, quill, algorithm = self.pantheon, self.pantheon.quill, self.algorithm
        steps, update = quill.totals["agent_steps"], pantheon.tick + 1
        algorithm.update()
        self.claim.check_now_and_then()
        if pantheon.tick != update:
            raise InputError(f"{type(algorithm).__name__}.update must call Pantheon.step once.")
        pantheon.log_lineage()
        if freezes_after(self.config, update) and not algorithm.freezes_opponents:
            self._freeze(workers, itertools.chain(*workers.call(Sword.members_alive)))
        speed = (quill.totals["agent_steps"] - steps) / self._watch.lap()
        quill.row.update(seconds=self._watch.seconds, steps_per_second=speed)
        if pantheon.elite_archive:
            quill.row.update(pantheon.elite_archive.statistics(self.config.archive.offset))

    def after_update(self, columns: Mapping[str, Any]) -> None:
        """Add the runner's `columns` to the row, and call the callbacks."""
        pantheon = self.pantheon
        pantheon.quill.row.update(columns)
        check_logged(pantheon.world_stats, pantheon.quill.row)
        self._hooks.after_update()
        pantheon.log_lineage()  # A callback may have bred.
        pantheon.log_late_gradients()
        if pantheon.note_curriculum() and isinstance(self.algorithm, Search):
            self.algorithm.forget_scores()
        if not self._whole_updates:  # Find state that cannot be saved at once.
            self.algorithm.state_dict()
            self._hooks.state_dict()
        self._whole_updates = pantheon.tick

    @property
    def cpu_seconds(self) -> float:
        """The CPU time of its training so far, with the workers'."""
        return self._watch.cpu_seconds

    @property
    def stop_reason(self) -> str | None:
        """Why a callback has stopped the run, if one has."""
        return self._hooks.stop_reason

    def is_finished(self) -> bool:
        """Whether a callback or a limit stops the run. The runner checks `run.steps` itself."""
        run, pantheon = self.config.run, self.pantheon
        return (
            self.stop_reason is not None
            or self.algorithm.is_finished
            or (run.until_score is not None and pantheon.smoothed_score >= run.until_score)
            or self.is_at_limit()
        )

    def is_at_limit(self) -> bool:
        """Whether it has used up its updates or its seconds."""
        run = self.config.run
        if run.updates is not None and self.pantheon.tick >= run.updates:
            return True
        return run.seconds is not None and self._watch.in_call >= run.seconds

    def is_untried(self) -> bool:
        """Whether the run has user's code that has yet to get through one whole update.

        The user's algorithm, loss, function, measures and callbacks are first called in an update,
        and so are an environment's `stats()` and the other species' networks.
        """
        config = self.config
        own_code = config.own_name("algo"), len(self._hooks), has_own_loss(config)
        columns = config.archive.measures, config.nsga2.objectives
        late = any([*own_code, *columns, config.env.dimensions, config.env.species])
        return (late or self.pantheon.net.task.info.has_stats) and self._whole_updates == 0

    def save(self, workers: Workers) -> None:
        """Write the log and the checkpoint of the latest update."""
        if not self.config.TEST:
            self._record.algorithm = {type(self.algorithm).__name__: self.algorithm.state_dict()}
            self._record.branched = False
            self._write_checkpoint(workers)
            self._hooks.after_checkpoint()

    def live_checkpoints(self) -> dict[Path, live.Source]:
        """Return in-memory checkpoints for playing. They lack what only a resume needs."""

        def record() -> dict[str, Any]:
            watch, own = self._watch, self._trinity.custom_classes()
            return RunnerRecord(
                seconds=watch.seconds, cpu_seconds=watch.cpu_seconds, classes=own
            ).as_extra()

        return self.pantheon.live_checkpoints(record)

    def _write_checkpoint(self, workers: Workers) -> None:
        """Write a checkpoint. The algorithm's state is the one that the record already holds."""
        if self.config.TEST:
            return
        began, memories = time.monotonic(), self._memories()
        record = dataclasses.replace(
            resume.gather(workers, self.config, self._record, memories),
            seconds=self._watch.seconds,
            cpu_seconds=self._watch.cpu_seconds,
            pool=self.pantheon.pool and self.pantheon.pool.stored(),
            fingerprints=identity.as_of_now(self.config, self._record.fingerprints),
            classes=self._trinity.custom_classes(),
            # Keep the state of a callback that was not given again, in case it comes back.
            callbacks=self._hooks.left_out(self._record.callbacks) | self._hooks.state_dict(),
        )
        self.pantheon.save(record.as_extra(), tables.concatenate(workers.call(Sword.living)))
        memories.prune()
        self.save_seconds = time.monotonic() - began

    def _memories(self) -> BlockFolder:
        return BlockFolder(self.claim.path / run_files.MEMORY)

    def _freeze(self, workers: Workers, alive: Iterable[int]) -> None:
        self.pantheon.pool = freeze(self.pantheon.net, self.pantheon.pool, alive)
        workers.call(Sword.set_pool, self.pantheon.pool)

    def _tell(self, kind: str, message: str) -> None:
        logger.warning(message)
        self.pantheon.quill.note(kind, message)
