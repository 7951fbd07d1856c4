"""Hyperparameters that follow a curve over a run's updates."""

import bisect
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from forge.core.errors import InputError, brief, unknown
from forge.core.settings import Section, setting, to_number

SCHEDULED = {"lr": "optim.lr", "entropy": "algo.entropy", "clip": "algo.clip"}
"""The setting that each schedule stands in for."""

_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: done,
    "cosine": lambda done: (1 - math.cos(math.pi * done)) / 2,
    "step": lambda done: 0.0,
}
_HIGHEST = 1e6


class Curve(NamedTuple):
    shape: str
    updates: list[int]
    values: list[float]

    @classmethod
    def read(cls, name: str, text: str) -> Self:
        words = re.sub(r"\s*:\s*", ":", re.sub(r"\s+", " ", text)).replace(",", " ").split()
        shape = words.pop(0).lower() if words and words[0].isalpha() else "linear"
        if shape not in _SHAPES:
            raise unknown(f"shape of {name},", shape, _SHAPES)
        points = [word.split(":") for word in words]
        if not points or any(len(point) != 2 for point in points):
            raise InputError(
                f"{name} takes points UPDATE:VALUE, as in '0:0.01 500:0', not {brief(text)}."
            )
        updates = [to_number(f"An update in {name}", update, int) for update, _ in points]
        values = [to_number(f"A value in {name}", value, float) for _, value in points]
        if any(now <= before for before, now in itertools.pairwise([-1, *updates])):
            raise InputError(f"The updates in {name} must rise, from 0 or more: {brief(text)}.")
        if not all(0 <= value <= _HIGHEST for value in values):
            raise InputError(f"The values in {name} must be between 0 and {_HIGHEST:g}.")
        return cls(shape, updates, values)

    def at(self, update: int, first: float) -> float:
        """Return the value after `update` updates. It starts at `first`, if no point is at 0."""
        if (after := bisect.bisect_right(self.updates, update)) == len(self.updates):
            return self.values[-1]
        begun, value = (self.updates[after - 1], self.values[after - 1]) if after else (0, first)
        done = _SHAPES[self.shape]((update - begun) / (self.updates[after] - begun))
        return value + done * (self.values[after] - value)


@dataclass(frozen=True)
class ScheduleConfig(Section):
    section = "schedule"

    lr: str = setting("", "A schedule for `optim.lr`, in place of annealing")
    entropy: str = setting(
        "", "A schedule for `algo.entropy`. `0:0.01 500:0` falls from 0.01 to 0 over 500 updates"
    )
    clip: str = setting("", "A schedule for `algo.clip`")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.curves()

    def curves(self) -> dict[str, Curve]:
        """Return the curves, by the name of the setting that follows each."""
        texts = {key: text for key, text in vars(self).items() if text.strip()}
        return {SCHEDULED[key]: Curve.read(f"schedule.{key}", text) for key, text in texts.items()}
