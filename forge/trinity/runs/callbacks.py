"""Callbacks: the user's code at each step of a run, and what it may do there."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from forge.core.errors import InputError, brief, unknown
from forge.core.overrides import stock
from forge.core.own_settings import OWN, declared_by
from forge.core.settings import spelling
from forge.trinity.algorithms import Algorithm
from forge.trinity.population.hyperparameters import OF_THE_OPTIMISER, SHORT_NAMES, possible_traits
from forge.trinity.runs import unread
from forge.trinity.task.curriculum import is_of_the_environment


class Callback:
    """The base class for code that runs during training. Override any of its methods.

    Give an instance to `train` as `callbacks=`. It runs in the main process, not on a worker.
    """

    @stock
    def on_optimiser_step(
        self, training: "Training", gradients: Mapping[int, torch.Tensor]
    ) -> None:
        """Called after each step of `training`, with the mean, clipped `gradients` by member."""

    def on_evaluation(self, training: "Training", score: float) -> None:
        """Called with the `score` of each periodic evaluation of `training`, before `on_update`."""

    def on_update(self, training: "Training") -> None:
        """Called after every update of `training`, before the update is saved."""

    def on_checkpoint(self, training: "Training") -> None:
        """Called after `training` has written an update's checkpoint and log."""

    def on_end(self, error: BaseException | None) -> None:
        """Called when training is over, with the `error` that ended it, if any."""

    def state_dict(self) -> dict[str, Any]:
        """Return what the callback needs to resume exactly, as arrays and plain data."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, which `state_dict()` gave, on a resume or after a lost worker."""


class Training:
    """The run in progress, which is given to each method of a `Callback`.

    Attributes:
        config: The run's `Config`.
        pantheon: The server, a `Pantheon`.
        net: The population, a `Model`. Its weights are `net.params`.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self.config, self.pantheon, self.net = algorithm.config, algorithm.pantheon, algorithm.net
        self.update = self.pantheon.tick
        """The number of the present update, from 1, over all resumes."""
        self.stop_reason: str | None = None
        self._algorithm = algorithm
        self._row: dict[str, Any] | None = None
        self._saved = False
        self._known_to_be_read: set[str] = set()
        self._unlogged: dict[str, np.ndarray] = {}
        self._shapes = self.pantheon.callback_columns

    @property
    def row(self) -> Mapping[str, Any]:
        """The update's row of the log. It is empty until the update has ended."""
        return MappingProxyType(self._row or {})

    def log(self, **values: Any) -> None:
        """Add `values`, which are numbers or arrays of them, to the update's row of the log."""
        self._refuse_if_saved("log")
        for name, value in values.items():
            numbers = np.asarray(value.detach().cpu() if torch.is_tensor(value) else value)
            if numbers.dtype.kind not in "biuf" or not name.isidentifier():
                raise InputError(
                    f"The log takes numbers by plain names, not {name}={brief(value)}."
                )
            self._unlogged[name] = numbers.astype(float)
        self._write()

    def get(self, name: str) -> Any:
        """Return the present value of the hyperparameter or environment setting `name`."""
        if is_of_the_environment(name):
            return self.pantheon.curriculum.get(name)
        return self.net.hyperparameters[self._changeable(name)]

    def set(self, name: str, value: Any) -> None:
        """Give the setting `name` a new `value` for the rest of the run, resumes included."""
        self._refuse_if_saved("set")
        if is_of_the_environment(name):
            self._refuse_if_unread(name)
            return self.pantheon.curriculum.set(name, value)
        name, net = self._changeable(name), self.net
        if name in net.hyperparameters.scheduled():
            raise InputError(f"{name} would do nothing, as it follows a schedule.")
        if name in net.ancestry.traits and not np.isnan(net.ancestry.traits[name]).any():
            short = SHORT_NAMES.get(name, name)
            raise InputError(f"{name} would do nothing, as each member has its own {short}.")
        if name == "optim.lr" and net.schedule.is_held():
            raise InputError(f"{name} would do nothing, as a rate was put in param_groups.")
        self._refuse_if_unread(name)
        net.hyperparameters.change(name, value)
        net.publish_settings()
        if declared := declared_by(self._algorithm):
            self._algorithm.settings = net.hyperparameters.settings(declared)

    def stop(self, reason: str = "A callback stopped the run.") -> None:
        """Save and return when this update has ended. `reason` goes among the run's events."""
        self.stop_reason = str(reason)

    def _changeable(self, name: str) -> str:
        names = [name for name in possible_traits(self.config) if name not in OF_THE_OPTIMISER]
        if (declared := declared_by(self._algorithm)) and declared.section != OWN:
            values = vars(self._algorithm.settings).items()
            names += [f"{declared.section}.{k}" for k, value in values if isinstance(value, float)]
        if spelling(name) in names:
            return spelling(name)
        if name in self.config.flat():
            raise InputError(f"{name} is fixed during a run. These are not: {', '.join(names)}.")
        raise unknown("hyperparameter", name, names)

    def _refuse_if_unread(self, name: str) -> None:
        if name not in self._known_to_be_read:  # The check may build a network.
            unread.refuse_change(self._algorithm, name)
            self._known_to_be_read.add(name)

    def _refuse_if_saved(self, method: str) -> None:
        if self._saved:
            raise InputError(
                f"on_checkpoint is too late for `{method}` to be saved. Use on_update."
            )

    def _begin_update(self) -> None:
        self.update, self._row, self._saved = self.pantheon.tick + 1, None, False

    def _end_update(self) -> None:
        self._row = self.pantheon.quill.row
        self._write()

    def _write(self) -> None:
        if self._row is None:
            return
        values, self._unlogged = self._unlogged, {}
        for name, numbers in values.items():
            stem = re.sub(r"_\d+$", "", name)
            arrays = stem, f"{stem}_by_member", f"member_{stem}s"
            spread = stem != name and any(np.ndim(self._row.get(key, 0)) for key in arrays)
            if spread or (name in self._row and name not in self._shapes):
                raise InputError(f"The log has a column {name} of its own. Choose another name.")
            if (shape := self._shapes.setdefault(name, list(numbers.shape))) != list(numbers.shape):
                raise InputError(
                    f"{name} was logged with shape {tuple(shape)}, and now {numbers.shape}."
                )
            self._row[name] = numbers[()]
