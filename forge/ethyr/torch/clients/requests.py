"""What a worker can ask of the server. Each request is one message, and gets one answer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from forge.ethyr.torch.optim import State
from forge.ethyr.torch.server.table import Layout
from forge.ethyr.torch.server.updaters import Kind, Settings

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


class Edit(NamedTuple):
    """What a worker has set in its copy of a table, since it pulled the version `seen`."""

    seen: int
    weights: torch.Tensor
    """All of that copy, flat and in the table's working type."""
    where: torch.Tensor
    state: State | None = None
    """The updater's, if that was loaded."""
    then: Offer | None = None
    """For a client whose push includes the edit: what has changed since. Should the workers'
    edits differ, a table that averages takes their whole pushes in place of a refusal."""


class Create(NamedTuple):
    tables: Mapping[str, Declaration]


class Exchange(NamedTuple):
    """Edit, push, and then pull. A table that is still at the version given is not sent."""

    pushes: Mapping[str, Offer]
    pulls: Mapping[str, int | None]
    edits: Mapping[str, Edit]


class Recall(NamedTuple):
    """Asks what the updaters of these tables have learned."""

    tables: Sequence[str]


class Save(NamedTuple):
    path: Path
    edits: Mapping[str, Edit]
    """For the file alone. The tables get them with the next push."""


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


Request = Create | Exchange | Recall | Save | Load | Barrier
