"""What a worker can ask of the server. Each request is one message, and gets one answer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from forge.ethyr.torch.table import Layout
from forge.ethyr.torch.updaters import Kind, Settings

Pulled = dict[str, tuple[int, torch.Tensor]]
"""Tables' versions and values, by name."""


class Declaration(NamedTuple):
    layout: Layout
    value: torch.Tensor
    settings: Settings


class Offer(NamedTuple):
    """A push, not yet checked. With `None` for `numbers` it only moves the worker's clock."""

    kind: Kind
    numbers: Any
    overrides: Settings


class Create(NamedTuple):
    tables: Mapping[str, Declaration]


class Exchange(NamedTuple):
    """Push, and then pull. A table that is still at the version given is not sent."""

    pushes: Mapping[str, Offer]
    pulls: Mapping[str, int | None]


class Save(NamedTuple):
    path: Path


class Load(NamedTuple):
    path: Path


class Barrier:
    pass


class Finished(NamedTuple):
    """The worker's function has returned. It gets no answer."""

    result: Any


class Answer(NamedTuple):
    result: Any = None
    error: Exception | None = None


Request = Create | Exchange | Save | Load | Barrier
