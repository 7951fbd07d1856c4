"""A replay memory, for learners that reuse old experience."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from forge.core import memory
from forge.core.errors import InputError
from forge.core.settings import to_number
from forge.ethyr.torch.rl.one_member.minibatch import COLUMNS, Minibatch, at_least_one, learning_now
from forge.ethyr.torch.rl.one_member.network import Seen
from forge.ethyr.torch.rl.one_member.replayed_steps import steps_on
from forge.ethyr.torch.rl.one_member.sampled import WEIGHTS, Sampled
from forge.ethyr.torch.rl.rollout import RAW
from forge.ethyr.torch.save.blocks import Arrays, Ring

# A step's fields for the numbers of observations: its own, the next, and its batch's first.
_NOW, _NEXT, _OLDEST = "\0now", "\0next", "\0oldest"
_RECORDS = "records"
_BYTES_AT_ONCE, _OVERHEAD = 2**22, 200  # For all the samples that are drawn together, and for each
_SPARE = 1.1  # Room for observations that only follow a step, as after a truncation


class ReplayMemory:
    """The latest steps of a member on one worker. Make it in a Learner's `setup`.

    Observations and rewards are stored as they came, and normalised when they are sampled, so old
    and new steps are on the same scale.

    Args:
        capacity: How many steps it holds. When it is full, new steps replace the oldest.
        n_step: How many steps a sample spans, if its life and its rollout last so long. Above 1,
            `rewards` is their discounted sum, `next_observations` and `terminated` are those of
            the last, and `discount` is a tensor: the factor for each sample's next value.
        shared: Whether all the members on a worker add to, and sample from, one memory.
    """

    def __init__(self, capacity: int, n_step: int = 1, shared: bool = False) -> None:
        self.capacity = at_least_one("A ReplayMemory's capacity", capacity)
        self._n_step, self.shared = at_least_one("A ReplayMemory's n_step", n_step), shared
        self._steps, self._seen = Ring(self.capacity), Ring(int(_SPARE * self.capacity))
        self._record: Any = None  # The dtype of a step

    def __len__(self) -> int:
        return self._steps.added - self._steps.first

    def add(self, batch: Minibatch) -> None:
        """Store a copy of some steps.

        Args:
            batch: Usually the whole rollout. Tensors that were set on it are stored too.
        """
        columns = {name: getattr(batch, name) for name in COLUMNS} | batch._own_columns()
        steps = {name: values.numpy(force=True) for name, values in columns.items()}
        if scaling := batch._context.normaliser.rewards.scaling:
            steps["rewards"] = scaling.undo(steps["rewards"], steps["terminated"], batch.member)
        following, first = batch.next_index.numpy(force=True), self._seen.added
        seen, places = _observations(batch, following, steps["terminated"])
        steps |= {_NOW: first + np.arange(len(batch)), _NEXT: first + places}
        steps[_OLDEST] = np.full(len(batch), first)
        if self._n_step > 1 and self._record is not None and not self._is_weighted:
            self._weight_old_steps(batch.discount)
        if self._n_step > 1 or self._is_weighted:
            steps |= self._joined_steps(batch, steps, following)
        records = self._as_records(steps)
        if not self._seen.columns:
            self._check_it_fits(batch, records, seen)
        self._append(records)
        self._seen.append(seen)
        self._forget(self._steps.added - self.capacity)

    def _append(self, records: np.ndarray) -> None:
        self._steps.append({_RECORDS: records.view(np.uint8).reshape(len(records), -1)})

    @property
    def _is_weighted(self) -> bool:
        return self._record is not None and WEIGHTS in self._record.names

    def _weight_old_steps(self, discount: float) -> None:
        """A resume has raised `n_step` from 1, so make each old step a sum of one reward."""
        held = np.arange(self._steps.first, self._steps.added)
        old = self._records(held) if len(held) else None
        self._record, self._steps = None, Ring(self.capacity)
        if old is not None:
            steps = {name: old[name] for name in old.dtype.names or ()}
            steps["discount"] = np.full(len(old), discount, np.float32)
            steps[WEIGHTS] = np.tile(np.array([0, 1], np.float32), (len(old), 1))
            self._append(self._as_records(steps))

    def _forget(self, before: int) -> None:
        self._steps.first = max(self._steps.first, before)
        if len(self):
            self._seen.first = int(self._records(np.array([self._steps.first]))[_OLDEST][0])

    def _records(self, numbers: np.ndarray) -> np.ndarray:
        return self._steps.take(numbers)[_RECORDS].view(self._record)[:, 0]

    def _joined_steps(self, batch: Minibatch, steps: Arrays, following: np.ndarray) -> Arrays:
        """The fields that change when each step is joined with the next `n_step - 1`."""
        if batch._context.network.is_recurrent:
            raise InputError("A ReplayMemory's n_step must be 1 with a recurrent network.")
        last, total = np.arange(len(batch)), steps["rewards"].astype(float)
        weight, earlier = np.ones_like(total), np.zeros_like(total)
        for _ in range(self._n_step - 1):
            goes_on = following[last] >= 0
            last, earlier = np.where(goes_on, following[last], last), earlier + goes_on * weight
            weight = np.where(goes_on, weight * batch.discount, weight)
            total += goes_on * weight * steps["rewards"][last]
        return {name: steps[name][last] for name in (_NEXT, "terminated", "truncated")} | {
            "rewards": total.astype(steps["rewards"].dtype),
            "discount": (weight * batch.discount).astype(np.float32),
            WEIGHTS: np.stack([earlier, weight], 1).astype(np.float32),
        }

    def _as_records(self, steps: Arrays) -> np.ndarray:
        """One array for all the fields, as sampling from it takes one call."""
        if self._record is None:
            self._record = np.dtype([(k, own.dtype, own.shape[1:]) for k, own in steps.items()])
        if differing := steps.keys() ^ set(self._record.names or ()):
            raise InputError(f"Only some of the batches in a ReplayMemory have {min(differing)!r}.")
        records = np.empty(len(steps[_NOW]), self._record)
        for name, values in steps.items():
            records[name] = values
        return records

    def _check_it_fits(self, batch: Minibatch, records: np.ndarray, seen: Arrays) -> None:
        step_bytes = records.itemsize + _SPARE * sum(own[0].nbytes for own in seen.values())
        copies = batch._context.workers if self.shared else batch._context.learners
        each = f" for each of {copies} members and workers" if copies > 1 else ""
        what = f"A replay memory of {self.capacity:,} steps of {step_bytes:,.0f} bytes{each}"
        remedy = "Lower its capacity, which is own.memory_size for sac, td3 and dqn."
        memory.check_fits(what, int(step_bytes * self.capacity * copies), remedy)

    def sample(self, size: int) -> Sampled:
        """Draw steps uniformly at random, with replacement.

        Args:
            size: How many to draw.
        """
        if type(size) is not int or size < 1:
            size = at_least_one("A sample's size", size)
        if not len(self):
            raise InputError("Cannot sample from an empty ReplayMemory. Call `add` first.")
        if (context := learning_now.get()) is None:
            raise InputError("A ReplayMemory can be sampled only while a Learner learns.")
        # This is three times as quick as `randint`.
        steps = self._records((np.random.random(size) * len(self)).astype(int) + self._steps.first)
        seen = self._seen.take(np.concatenate([steps[_NOW], steps[_NEXT]]))
        return Sampled(context, steps, seen)

    def steps(
        self,
        loss: Callable[[Minibatch], Any],
        size: int,
        count: int,
        then: Callable[[], Any] | None = None,
    ) -> Iterator[Any]:
        """Optimiser steps on random batches, for `learn` to `yield from`.

        It is a loop over `sample`, which runs without Python where the loss is compiled.

        Args:
            loss: The learner's `loss`, or another method whose name ends in `_loss`.
            size: The samples in each batch.
            count: The number of steps.
            then: It is called after each step. Anything but a `SoftUpdate` needs Python.
        """
        size, count = at_least_one("A sample's size", size), to_number("The count", count, int)
        sample_bytes = 2 * sum(own[0].nbytes for own in self._seen.columns.values()) + _OVERHEAD
        at_once = max(_BYTES_AT_ONCE // (size * sample_bytes), 1)
        for first in range(0, count, at_once):
            yield from steps_on(self.sample(size * min(at_once, count - first)), size, loss, then)

    def state_dict(self) -> dict[str, Any]:
        """What it holds. The arrays are views, which are valid until the next `add`."""
        fields = self._record.descr if self._record else []
        rings = {"steps": self._steps.state_dict(), "observations": self._seen.state_dict()}
        return {
            "fields": [[name, kind, [*sum(shape, ())]] for name, kind, *shape in fields],
            **rings,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a checkpoint. If the capacity is smaller now, the latest steps are kept.

        Args:
            state: What `state_dict` returned.
        """
        fields = [(name, kind, tuple(shape)) for name, kind, shape in state["fields"]]
        self._record = np.dtype(fields) if fields else None
        self._steps.load_state_dict(state["steps"])
        self._seen.load_state_dict(state["observations"])
        if len(self):  # Files may have been lost, so keep the steps whose observations are here.
            steps = self._records(np.arange(self._steps.first, self._steps.added))
            is_late = np.maximum(steps[_NOW], steps[_NEXT]) >= self._seen.added
            self._steps.added -= np.logical_or.accumulate(is_late).sum().item()
            early = np.count_nonzero(steps[_OLDEST] < self._seen.first)
            self._steps.first = min(self._steps.first + int(early), self._steps.added)
        self._forget(self._steps.added - self.capacity)


def _observations(
    batch: Minibatch, following: np.ndarray, terminated: np.ndarray
) -> tuple[Arrays, np.ndarray]:
    """A batch's observations, each once, and the place among them of each step's next one."""
    is_cut = batch._take(batch._outcomes.cut_rows).numpy(force=True) >= 0
    is_apart = is_cut | ((following < 0) & ~terminated)
    places = np.where(following >= 0, following, np.arange(len(batch)))
    places[is_apart] = len(batch) + np.arange(np.count_nonzero(is_apart))
    now, later = _as_they_came(batch._all_seen), _as_they_came(batch._all_seen_next())
    types = batch._context.observation_types
    joined = {name: np.concatenate([own, later[name][is_apart]]) for name, own in now.items()}
    return {k: own.astype(types.get(k, own.dtype), copy=False) for k, own in joined.items()}, places


def _as_they_came(seen: Seen) -> Arrays:
    names = [name for name in seen if not name.startswith(RAW)]
    return {name: seen.get(RAW + name, seen[name]).numpy(force=True) for name in names}
