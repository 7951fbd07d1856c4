"""Searches over actors that share one TD3's critics and replay memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from forge.ethyr.torch.evolve import Spread
from forge.ethyr.torch.members import mean_of_edits
from forge.ethyr.torch.rl.steps import LearningSettings
from forge.trinity.algorithms import uses
from forge.trinity.algorithms.learning import Learning, learning_settings
from forge.trinity.algorithms.search import Search
from forge.trinity.config.uses import Needs, Reads, Use
from forge.trinity.learners import TD3
from forge.trinity.population.founders import belongs_to_learner
from forge.trinity.scoring.columns import learning_statistics
from forge.trinity.sword import Report, Sword
from forge.trinity.task import Spec


class Hybrid(Search):
    """A `Search` whose `ask` may improve rows by gradients, where the task `shares_critics`.

    Every step that a generation plays goes into one replay memory. The critics that learn from it
    are those of the *lead*, a row that the search keeps beside its members. For optimiser steps,
    rows are put in the members' places for a moment, so any backend takes them as usual.
    """

    lead: np.ndarray
    """`[D]`: the shared critics, and the actor that they last learned with."""

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        yield from super().settings_read(spec)
        if spec.shares_critics:
            yield Reads("algo.discount env.normalize_rewards")
            yield Needs("algo.greedy own.noise", False, "the actors explore by their weights alone")
            yield Needs("own.shared_memory", False, "the actors always share one memory")
            yield from uses.of_optimiser(spec.config)

    def start(self, rows: np.ndarray) -> None:
        super().start(rows)
        if not self.net.task.shares_critics:
            return
        self.lead, self._has_targets = self.net.model[self.net.champion()], False
        self._new_steps, self._logged = 0, dict[str, float]()
        # The lead keeps the learner's state, so that no elite has to store target networks.
        names = filter(belongs_to_learner, list(self.net.state))
        taken = {name: self.net.state.pop(name)[:1].clone() for name in names}
        self._lead_state = getattr(self, "_lead_state", {}) | taken

    def update(self) -> None:
        super().update()
        if self.net.task.shares_critics:
            self.pantheon.quill.row.update(self._logged)
            self._logged = {}

    def _remembering(self) -> LearningSettings | None:
        task = self.net.task
        return learning_settings(task, self.net.ancestry.setting) if task.shares_critics else None

    def compete(self, perturbation: Spread | None = None) -> tuple[np.ndarray, list[Report]]:
        fitness, reports = super().compete(perturbation)
        if hasattr(self, "lead"):
            self._new_steps += sum(int(report.info["steps"].sum()) for report in reports)
        return fitness, reports

    def critic_steps_due(self) -> int:
        """Return the optimiser steps that the play since the last call has earned."""
        played, self._new_steps, own = self._new_steps, 0, self.net.settings
        if self.pantheon.quill.totals["agent_steps"] < own["warm_up"]:
            return 0
        return round(own["replay_ratio"] * played / self.config.run.workers)

    @property
    def is_actors(self) -> np.ndarray:
        """`[D]`: which weights of a row act. The others are the critics'."""
        shapes = self.net.shapes
        sizes = [int(np.prod(shape)) for shape in shapes.values()]
        return np.repeat([not belongs_to_learner(name) for name in shapes], sizes)

    def with_shared_critics(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` with the lead's critics, which a run that starts from them then has."""
        return np.where(self.is_actors, rows, self.lead)

    def train_lead(self, method: str, steps: int) -> np.ndarray:
        """Have the lead take the `steps` of a `method` of its learner, and return its new row."""
        plan = partial(_plan, method, steps, not self._has_targets)
        # It is always member 0, whose optimiser state is therefore the critics'.
        self.lead, self._has_targets = self._trained(self.lead[None], [0], plan)[0], True
        return self.lead

    def improved(self, rows: np.ndarray, steps: int) -> np.ndarray:
        """Return fewer than `NPOP` `rows`, after each has taken `steps` up the shared critic."""
        members, opt = list(range(1, 1 + len(rows))), self.net.opt
        for state in opt.state.values() if opt else ():
            state[members] = 0
        plan = partial(_plan, "train_actor", steps, False)
        return self._trained(self.with_shared_critics(rows), members, plan) if members else rows

    def _trained(self, rows: np.ndarray, members: Sequence[int], plan: Any) -> np.ndarray:
        net, places = self.net, np.array(members)
        before = net.before_first_step()["params"][places]
        net.table.set_rows(places, torch.from_numpy(rows.astype(net.task.dtype)))
        sent = net.members
        sent = replace(sent, state=self._lead_state | dict(sent.state))
        learning = learning_settings(net.task, net.ancestry.setting)
        self.workers.call(Sword.replay, sent, learning, dict.fromkeys(members, plan))
        infos = [own.info for own in Learning(self.pantheon, self.workers).take_all_steps()]
        trained = net.params[places].numpy(force=True)
        net.table.set_rows(places, before)
        self._keep([info["state"].get(members[0], {}) for info in infos], sent.state)
        means = learning_statistics(infos).items()
        self._logged |= {name: float(mean) for name, mean in means if not np.ndim(mean)}
        return trained

    def _keep(self, edits: Sequence[Any], sent: Any) -> None:
        """Keep what the workers have changed in one member's state, for all members."""
        for name in dict.fromkeys(name for own in edits for name in own):
            before = sent.get(name, self.net.first_state[name])[0]
            merged = mean_of_edits(before, [own[name] for own in edits if name in own])[None]
            if belongs_to_learner(name):
                self._lead_state[name] = merged
            else:
                self.net.write_state(np.arange(self.config.NPOP), {name: merged})


def _plan(method: str, steps: int, resets_targets: bool, learner: TD3) -> Iterator[Any]:
    if resets_targets:
        learner.reset_targets()
    if len(learner.memory):  # A worker that a resume has added has yet to play.
        yield from getattr(learner, method)(steps)
