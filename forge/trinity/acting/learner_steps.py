"""Running each member's `Learner.learn` on a worker, in step with the server's optimiser."""

import contextlib
import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, cast

import numpy as np
import torch

from forge.core.errors import InputError
from forge.ethyr.normaliser import Normaliser
from forge.ethyr.torch.compiler.functions import LOSS
from forge.ethyr.torch.compiler.graph import UnsupportedError
from forge.ethyr.torch.device import Seeded
from forge.ethyr.torch.rl.loss import STATISTICS
from forge.ethyr.torch.rl.minibatches import Minibatches
from forge.ethyr.torch.rl.one_member.deferred import Deferred, in_torch
from forge.ethyr.torch.rl.one_member.gradient import Step, step_of
from forge.ethyr.torch.rl.one_member.minibatch import Context, Minibatch, learning_now
from forge.ethyr.torch.rl.one_member.reports import Reports, described
from forge.ethyr.torch.rl.one_member.traced_loss import LOGGED, STATISTIC
from forge.ethyr.torch.rl.one_member.whole_update import AllSamples, Series
from forge.ethyr.torch.rl.rollout import Samples, stable_order
from forge.ethyr.torch.rl.steps import Bonus, LearningSettings, ppo_report, shuffled
from forge.ethyr.torch.server.compiled import CompiledTable
from forge.ethyr.torch.server.gradients import first_non_finite_row
from forge.ethyr.torch.server.member_steps import MemberStep, Stepper, gathered
from forge.trinity.acting.learners import Learners

LOG_COLUMNS = (
    *("update", "agent_steps", "lives", "time", "seconds", "steps_per_second", "staleness"),
    *("score", "member_scores", "smoothed_score", "best_score", "rollback", "evaluation"),
    *("explained_variance", "grad_norm", "grad_clipped", "lr", "diversity", *STATISTICS),
    *("scheduled_entropy", "scheduled_clip", "warm_up", "score_is_lower_bound"),
)
_STATISTICS = [STATISTIC + name for name in STATISTICS]

Plan = Callable[[Any], Iterator[Any]]
"""Given a member's learner, it yields a loss for each optimiser step, as `Learner.learn` does."""


class LearnerSteps:
    """The `Steps` of any learner or loss. Members run one by one, so a loss may mix samples."""

    def __init__(self, learners: Learners, normaliser: Normaliser, members: int) -> None:
        self._learners, self._normaliser = learners, normaliser
        self._reports, self._device = Reports(members, LOG_COLUMNS), learners.policy.device
        self._running: dict[int, tuple[Context, Iterator[Any]]] = {}
        self._steps_left: int | None = 0
        self.rollouts: list[Minibatch] = []
        """All the new steps of each member that has played."""
        self._members, self._has_reported, self._bits = members, False, np.random.MT19937(0)
        self._seeds: np.random.Generator | None = None
        self.has_other_losses = False
        """Whether `learn` has yielded a loss that was not, or not only, a traced method's."""

    @property
    def finished(self) -> bool:
        if self._steps_left is None:  # It reports once, then waits for the other workers.
            return not (self._running or self._has_reported)
        return not self._steps_left

    def prepare(self, learning: LearningSettings, rng: np.random.Generator) -> Bonus | None:
        self._learning, self._rng = learning, rng
        # It draws from a copy, so that the worker draws what it does under PPO's own loss.
        self._seeds = self._seeds or copy.deepcopy(rng)
        self._seeds.bit_generator.state = rng.bit_generator.state
        self._seeded = Seeded(self._seeds, self._device, self._bits)
        return self._bonus if hasattr(self._learners[0].learner, "bonus") else None

    def begin(self, samples: Samples | None) -> None:
        self._samples, self._plain_sums = samples, list[tuple[int, torch.Tensor]]()
        self._sums = [[0.0] * len(STATISTICS)] * self._members
        self._counts = np.zeros(self._members, np.int64)
        self._shuffles: dict[tuple[int, int, int], Minibatches] = {}
        self._steps_left, self._has_reported = self._learning.steps, False
        self.rollouts = list(self._rollouts(samples))
        self._running = {}
        for rollout in self.rollouts:
            self._start(rollout._context, operator.methodcaller("learn", rollout))

    def remember(self) -> None:
        """After `begin`: give each learner its rollout to store, and take no step."""
        with self._seeded:
            for rollout in self.rollouts:
                cast(Any, self._learners[rollout.member].learner).remember(rollout)
        self._running = {}
        self._reports.take()  # Drop what a bonus has logged, as a resumed run would lack it.

    def begin_replay(self, plans: Mapping[int, Plan]) -> None:
        """In place of `begin`: these members take the steps of their plans, with no rollout."""
        self.begin(None)
        for member, plan in plans.items():
            self._start(self._context(member), plan)

    def _start(self, context: Context, plan: Plan) -> None:
        self._running[context.network.member] = context, self._steps_of(context, plan)

    def _steps_of(self, context: Context, plan: Plan) -> Iterator[Any]:
        learner = self._learners[context.network.member].learner
        if not isinstance(steps := plan(learner), Iterator):
            raise InputError(
                f"{type(learner).__name__}.learn must `yield` a loss for each optimiser step, "
                f"but it returned {described(steps)}."
            )
        for step in steps:
            context.unyielded -= isinstance(step, Step)
            yield step_of(step)
        if context.unyielded > 0:
            raise InputError(
                f"{type(learner).__name__}.learn called self.minimise(...) and did not yield the "
                "result, so that step was never taken. Write `yield self.minimise(...)`."
            )

    def _rollouts(self, samples: Samples | None) -> Iterator[Minibatch]:
        """Yield a `Minibatch` of all of a member's samples, for each member that has any."""
        if samples is None:
            return
        starts = samples.starts()
        members = samples.members.take(starts)
        starts, first = starts.take(stable_order(members)), 0
        for member, count in enumerate(np.bincount(members).tolist()):
            if count:
                yield Minibatch(self._context(member), samples, starts[first : first + count])
            first += count

    def _shuffled(self, call: int, epochs: int, count: int) -> Minibatches:
        """All members' samples are shuffled together, once for each call that they make."""
        if (key := (call, epochs, count)) not in self._shuffles:
            self._shuffles[key] = shuffled(self._samples, epochs, count, self._rng)
        return self._shuffles[key]

    def _context(self, member: int) -> Context:
        calls = itertools.count()

        def shuffle(epochs: int, count: int) -> list[np.ndarray]:
            batches = self._shuffled(next(calls), epochs, count)
            bounds = batches.bounds[:, member : member + 2].tolist()
            return [batches.rows[start:stop] for start, stop in bounds]

        def network_of(number: int) -> Any:
            return network if number == member else self._learners[number].network

        network = self._learners[member].network
        given = network, network_of, self._learning, self._normaliser, shuffle
        counts = self._learners.workers, self._learners.on_this_machine
        return Context(*given, self._learners.observation_types, *counts)

    def take_steps(self, table: CompiledTable, annealing: float, leave_last: bool) -> bool:
        """Step the server's `table`, which is in this process, by all steps or all but the last.

        If it returns false, no step counts as taken, and the caller must restore the table.
        """
        self._learners.policy.load(table.params, copy=False)
        left, stepper = self._steps_left, Stepper(table, annealing)
        if left and not leave_last and stepper.has_kernels and (whole := self._whole_update()):
            found = self._take_together(whole, stepper)
            if any(series.has_failed for series in whole.values()):
                return False
            self._note_series(whole, *found, table)
            self._running, self._steps_left = {}, 0
            return True
        with self._seeded:
            while self._running if left is None else self._steps_left != leave_last:
                steps = self._next_steps()
                offers = {n: own.series for n, own in steps.items() if _is_offered(own)}
                if offers and stepper.has_kernels and len(offers) == len(steps):
                    measures, means = self._take_together(offers, stepper)
                    self._note_series(offers, measures, means, table)
                    due = {number: own for number, own in steps.items() if not means[number]}
                else:
                    due = steps
                if due:
                    stepper.step(self._gradients(due))
                for number in steps:
                    self._running[number][0].network.take_weights()
        return True

    def _whole_update(self) -> dict[int, Series]:
        """Each member's steps, if the usual `learn` would only ever call one compiled loss."""
        if not self._samples or self._samples.following is not None:
            return {}
        learning, found, count = self._learning, {}, len(self._samples.members)
        samples = AllSamples(
            self._context(self.rollouts[0].member), self._samples, np.arange(count)
        )
        batches = self._shuffled(0, learning.epochs, learning.minibatches)
        all_sizes = (batches.bounds[:, 1:] - batches.bounds[:, :-1]).T.tolist()
        for rollout in self.rollouts:
            loss = self._learners[rollout.member].losses.get("loss")
            bounds = batches.bounds[:, rollout.member : rollout.member + 2]
            # After an empty minibatch, the member's later steps would move up.
            if not (loss and all(sizes := all_sizes[rollout.member])):
                return {}
            call = loss.for_many_steps(rollout, samples.shared_column, count, sizes)
            if not call or call.recording.noise_width:
                return {}
            found[rollout.member] = Series(call, batches.rows, bounds)
        return found

    def _take_together(
        self, offers: Mapping[int, Series], stepper: Stepper
    ) -> tuple[np.ndarray, dict[int, list[tuple[int, list[float]]]]]:
        """Take as many steps as all the members have left."""
        measures, means = np.zeros((min(own.left for own in offers.values()), 3)), {}
        for number, series in offers.items():
            optimiser = stepper.optimiser_for(number, series.call.learned(None), math.nan)
            means[number] = series.take(optimiser, measures)
        return measures, means

    def _note_series(
        self,
        offers: Mapping[int, Series],
        measures: np.ndarray,
        means: Mapping[int, list[tuple[int, list[float]]]],
        table: CompiledTable,
    ) -> None:
        table.note_steps([step for step in measures.tolist() if step[0]])
        for number, steps in means.items():
            call = offers[number].call
            results = call.recording.results
            logged = {name: name[len(LOGGED) :] for name in results if name.startswith(LOGGED)}
            numbers = [name for name in logged if not torch.is_tensor(results[name])]
            for samples, values in steps:
                named = dict(zip(results, values, strict=True))
                named |= {name: call.number(name, samples) for name in numbers}
                self._note_means(number, samples, named, {k: named[n] for n, k in logged.items()})

    def next_gradients(self) -> MutableMapping[int, torch.Tensor]:
        with self._seeded if self._running else contextlib.nullcontext():
            found = self._gradients(self._next_steps())
        return gathered(found, self._learners.policy.weights) if found else {}

    def _next_steps(self) -> dict[int, Step]:
        """Run each member's `learn` up to its next loss."""
        self._steps_left, taken = self._steps_left and self._steps_left - 1, {}
        for number, (context, steps) in list(self._running.items()):
            if (step := self._advance(context, steps)) is None:
                del self._running[number]
            else:
                taken[number] = step
        return taken

    def _gradients(self, steps: Mapping[int, Step]) -> dict[int, MemberStep]:
        return {
            number: self._compiled(number, step) or self._plain(self._running[number][0], step)
            for number, step in steps.items()
        }

    def _compiled(self, number: int, step: Step) -> MemberStep | None:
        tracing, loss = self._learners.tracing, step.loss
        if type(loss) is not Deferred or loss.result != LOSS:
            self.has_other_losses = True
            return None
        call = loss.call
        try:
            if (found := call.run(step.parameters)) is None:
                self.has_other_losses |= call.replayed is not None
                return None
        except UnsupportedError as error:
            tracing.note(call.name, error)
            return None
        logged = {
            name: found.means[own.result] if type(own) is Deferred and own.call is call else own
            for name, own in step.logged.items()
        }
        self._note_means(number, call.samples, found.means, logged)
        return MemberStep(found.gradient, call.samples, found.reached, step.lr)

    def _note_means(
        self, number: int, samples: int, means: Mapping[str, float], logged: Mapping[str, Any]
    ) -> None:
        self._note(number, samples, means[LOSS], logged)
        if _STATISTICS[0] in means:
            sums = zip(self._sums[number], _STATISTICS, strict=True)
            self._sums[number] = [total + means[name] * samples for total, name in sums]
            self._counts[number] += samples

    def _plain(self, context: Context, step: Step) -> MemberStep:
        batch, number = cast(Minibatch, context.latest), context.network.member
        samples, statistics = len(batch), batch._statistics
        if type(loss := step.loss) is Deferred:
            samples, results = loss.call.samples, loss.call.in_torch()
            if _STATISTICS[0] in results:
                statistics = torch.stack([results[name] for name in _STATISTICS], 1)
            step = step._replace(loss=step_of(in_torch(loss)).loss)
        gradient, reached = self._learners[number].gradient(step)
        self._note(number, samples, step.loss, step.logged)
        if statistics is not None:
            self._plain_sums.append((number, statistics.sum(0)))
            self._counts[number] += samples
        if (step.loss.detach() * 0 + (gradient * 0).sum()).isnan():  # One wait, on a GPU.
            what = "gradient of the loss" if step.loss.isfinite() else "loss"
            raise _not_finite(what, number, samples)
        return MemberStep(gradient, samples, tuple(reached), step.lr)

    def _note(self, number: int, samples: int, loss: Any, logged: Mapping[str, Any]) -> None:
        self._reports.add("loss", number, samples, loss)
        self._reports.add_reported(logged, number, samples, self._device)

    def _advance(self, context: Context, steps: Iterator[Step]) -> Step | None:
        """Run a member's `learn` up to its next `yield`, with the weights of the last step."""
        context.network.refresh()
        context.steps += 1
        token = learning_now.set(context)
        try:
            step = next(steps, None)
        finally:
            learning_now.reset(token)
        context.network.check_weights()
        return step

    def report(self) -> dict[str, Any]:
        sums = np.array(self._sums)
        if waiting := self._plain_sums:
            plain = torch.stack([own for _, own in waiting]).numpy(force=True)
            np.add.at(sums, [number for number, _ in waiting], plain)
        totals = [torch.from_numpy(sums)] if self._counts.any() else []
        info = ppo_report(self._samples, totals, [self._counts])
        edits = self._learners.edited_state(rollout.member for rollout in self.rollouts)
        self._has_reported = True
        return info | {"member_statistics": self._reports.take(), "state": edits}

    @torch.no_grad()
    def _bonus(self, samples: Samples) -> torch.Tensor:
        bonuses = torch.zeros_like(samples.returns)
        with self._seeded:
            for rollout in self._rollouts(samples):
                member: Any = self._learners[rollout.member]
                bonus = member.learner.bonus(rollout)
                member.network.check_weights()
                if not torch.is_tensor(bonus) or bonus.shape != (len(rollout),):
                    raise InputError(
                        f"The bonus must return a tensor of shape {(len(rollout),)}, with a "
                        f"number for each sample, not {described(bonus)}."
                    )
                bonuses = bonuses.index_copy(0, rollout._index, bonus := bonus.to(bonuses))
                self._reports.add("bonus", rollout.member, len(rollout), bonus.mean())
        if (row := first_non_finite_row(bonuses)) is not None:
            spoiled = samples.members[row]
            raise _not_finite("bonus", spoiled, (samples.members == spoiled).sum())
        return bonuses


def _is_offered(step: Step) -> bool:
    return step.series is not None and not step.series.has_failed


def _not_finite(what: str, member: int, samples: int) -> InputError:
    return InputError(
        f"The {what} is NaN or infinite for member {member}, on {samples} samples. Look for a log "
        "or a root of 0, a mean of no samples or a variance of one; or training has diverged. "
        "old_log_prob is NaN if a Learner's `act` returns no log-probabilities."
    )
