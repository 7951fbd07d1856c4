"""The algorithm that runs a Learner: play a rollout, then take optimiser steps on it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from forge.core.overrides import overridden
from forge.ethyr.torch.rl.loss import Objective
from forge.ethyr.torch.rl.steps import LearningSettings
from forge.trinity.algorithms import uses
from forge.trinity.algorithms.base import Algorithm
from forge.trinity.algorithms.update_path import why_step_by_step
from forge.trinity.config.uses import Needs, Reads, Use
from forge.trinity.sword import Report
from forge.trinity.task import Spec


class Learning(Algorithm):
    """Trains by a Learner, or only plays if there is none. Other algorithms call its `update`."""

    allows_staleness = shares_worlds = True

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        if spec.learner is None:
            yield Reads("algo.horizon")
            return
        fixed = {
            f"{section}.{name}" for name in spec.learner.fixed for section in ("algo", "schedule")
        }
        yield Reads(" ".join(sorted(set(uses.FOR_LEARNERS.split()) - fixed)))
        yield Reads("algo.horizon shaping.*")
        yield Needs("algo.sequence", uses.has_memory(spec), "the network is not recurrent")
        yield from uses.of_optimiser(spec.config)

    def update(self) -> None:
        if self.net.task.learner is None or self.config.TEST:
            self.collect(None)
            self.pantheon.step_without_copy(self.next_reports())
            return
        self.collect(learning := learning_settings(self.net.task, self.net.ancestry.setting))
        if learning.steps is None:
            self.pantheon.step_without_copy(self.take_all_steps())
            return
        # Here the last step is known, so its gradients can travel with the update's lives.
        if not self._take_steps_at_once():
            for _ in range(learning.steps - 1):
                self.net.stepOpt(self.minibatch_gradients())
        self.pantheon.step_without_copy(self.last_reports())

    def _take_steps_at_once(self) -> bool:
        """Let the worker take the optimiser steps itself if it can, and say if it has."""
        sword, pantheon = self.workers.local, self.pantheon
        if not sword or why_step_by_step(sword.task, sword.network_player.policy, sword, pantheon):
            return False
        # A `Pantheon.step` of the user's own is promised the last step's gradients.
        leave_last = overridden(pantheon, "step") is not None
        steps = sword.collector.experience.steps
        return self.net.step_by(partial(steps.take_steps, leave_last=leave_last))

    def take_all_steps(self) -> list[Report]:
        """Step until every worker is done, as they may differ. Returns each one's last report."""
        self._take_steps_at_once()
        last: dict[int, Report] = {}
        while len(last) < self.workers.count:
            reports = self.next_reports()
            if any(gradients := [report.gradients for report in reports]):
                self.net.stepOpt(gradients)
            last |= {worker: own for worker, own in enumerate(reports) if own.ends_update}
        return [last[worker]._replace(gradients={}) for worker in sorted(last)]


def learning_settings(spec: Spec, setting: Callable[[str], Any]) -> LearningSettings:
    """Gather an update's settings. `setting` gives a float setting's value, or each member's."""
    learner, algo = spec.learner, spec.config.algo
    assert learner
    names = "clip", "value_weight", "entropy", "discount", "gae_lambda"
    values = {name: setting(f"algo.{name}") for name in names}
    values |= {"epochs": algo.epochs, "minibatches": algo.minibatches, **learner.fixed}
    objective = Objective(*map(values.pop, names[:3]))
    return LearningSettings(objective, **values, own_schedule=learner.overrides("learn"))
