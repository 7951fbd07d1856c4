"""Running one single-agent network for a whole population."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import nn

from forge.ethyr.torch.categorical import MultiCategorical
from forge.ethyr.torch.device import upload
from forge.ethyr.torch.loss import STATISTICS, Objective, actor_critic
from forge.ethyr.torch.param import unflatten
from forge.ethyr.torch.rollout import Decision, Samples
from forge.ethyr.torch.server import Gradients

_ROWS_AT_ONCE = {"cpu": 2**12, "cuda": 2**18}  # Bounds the memory that activations take.


class Policy(Protocol):
    """Acts and learns for every member. Rows come sorted by member."""

    def load(self, weights: torch.Tensor) -> None:
        """Take a copy of the `[P, D]` weights."""

    def act(
        self, observations: Mapping[str, np.ndarray], members: np.ndarray, noise: np.ndarray | None
    ) -> Decision:
        """Sample with uniform `noise[n, parts]`, or take the likeliest action without it."""

    def gradients(
        self, samples: Samples, rows: np.ndarray, objective: Objective
    ) -> tuple[Gradients, torch.Tensor]:
        """The gradient of each member's mean loss on `rows`, and the sums of `STATISTICS`."""


class ModulePolicy:
    """A `Policy` for any module from observations to `(logits, value)`, on any device.

    Rows are laid out as `[members present, most rows of one member]`, and the module is mapped
    over the first axis. So nothing loops over members, and empty slots cost nothing.
    """

    def __init__(self, module: nn.Module, sizes: tuple[int, ...], device: torch.device) -> None:
        self._module, self._sizes, self._device = module.to(device), sizes, device
        self._weights = torch.empty(0)

    def load(self, weights: torch.Tensor) -> None:
        self._weights = weights.detach().to(self._device, copy=True)

    @torch.no_grad()
    def act(
        self, observations: Mapping[str, np.ndarray], members: np.ndarray, noise: np.ndarray | None
    ) -> Decision:
        present, grid, real = _lay_out(members)
        host = {"present": present, "grid": grid, "places": np.flatnonzero(real).astype(np.int32)}
        host |= {f"seen {name}": values for name, values in observations.items()}
        sent = upload(host if noise is None else {**host, "noise": noise}, self._device)
        seen = {name: sent[f"seen {name}"] for name in observations}

        weights = self._weights.index_select(0, sent["present"])
        pieces = [self._forward(weights, seen, rows) for rows in self._split(sent["grid"])]
        logits, value = (
            torch.cat(outputs, 1).flatten(0, 1).index_select(0, sent["places"])
            for outputs in zip(*pieces, strict=True)
        )
        choices = MultiCategorical(logits, self._sizes)
        actions = choices.mode() if noise is None else choices.sample(sent["noise"])
        return Decision(actions.int(), choices.log_prob(actions), value, seen)

    def gradients(
        self, samples: Samples, rows: np.ndarray, objective: Objective
    ) -> tuple[Gradients, torch.Tensor]:
        members = samples.members[rows]
        present, grid, real = _lay_out(members)
        sent = upload({"present": present, "grid": rows[grid], "real": real}, self._device)
        weights = self._weights.index_select(0, sent["present"]).requires_grad_()
        counts = sent["real"].sum(1, keepdim=True)

        summed, statistics = torch.zeros_like(weights), weights.new_zeros(len(STATISTICS))
        for piece, mask in zip(self._split(sent["grid"]), self._split(sent["real"]), strict=True):
            logits, value = self._forward(weights, samples.observations, piece)
            choices = MultiCategorical(logits, self._sizes)
            losses, terms = actor_critic(
                objective,
                choices.log_prob(_take(samples.actions, piece)) - _take(samples.log_prob, piece),
                choices.entropy(),
                value - _take(samples.returns, piece),
                _take(samples.advantage, piece),
            )
            summed += torch.autograd.grad((losses * mask / counts).sum(), weights)[0]
            statistics += (terms * mask[..., None]).sum((0, 1))
        dense = torch.zeros_like(self._weights).index_copy(0, sent["present"], summed)
        return Gradients(dense, np.bincount(members, minlength=len(dense))), statistics

    def _forward(
        self, weights: torch.Tensor, observations: Mapping[str, torch.Tensor], grid: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        def one_member(
            parameters: dict[str, torch.Tensor], seen: dict[str, torch.Tensor]
        ) -> tuple[torch.Tensor, torch.Tensor]:
            return torch.func.functional_call(self._module, parameters, (seen,))

        seen = {name: _take(values, grid) for name, values in observations.items()}
        return torch.vmap(one_member)(unflatten(self._module, weights), seen)

    def _split(self, grid: torch.Tensor) -> list[torch.Tensor]:
        rows = _ROWS_AT_ONCE.get(self._device.type, _ROWS_AT_ONCE["cpu"])
        width = max(rows // len(grid), 1)
        return [grid[:, start : start + width] for start in range(0, grid.shape[1], width)]


def _lay_out(members: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The members present, a grid of their row numbers, and where the grid is not padding."""
    counts = np.bincount(members)
    present = np.flatnonzero(counts)
    counts = counts[present, None]
    columns = np.arange(counts.max())
    # Padding repeats a member's own last row, so no member ever sees another's data.
    grid = counts.cumsum(0) - counts + np.minimum(columns, counts - 1)
    return present, grid.astype(np.int32), columns < counts


def _take(values: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    return values.index_select(0, grid.flatten()).view(*grid.shape, *values.shape[1:])
