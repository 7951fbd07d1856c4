"""The parameter server: the only code that changes a population's weights."""

import numbers
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from forge.core.errors import ForgeError, InputError
from forge.ethyr.torch.optim import ManualOptimizer

Members = Sequence[int] | np.ndarray
SampleCounts = Mapping[int, float] | Sequence[float] | np.ndarray


class NonFiniteError(ForgeError, ValueError):
    """Training has diverged: a gradient or a weight is NaN or infinite."""


class Gradients(MutableMapping[int, torch.Tensor]):
    """A worker's `{member: gradient}`, held densely so that nothing loops over members.

    Member `m` is present when `samples[m]`, the count behind `rows[m]`, is above 0.
    """

    def __init__(self, rows: torch.Tensor, samples: np.ndarray) -> None:
        self.rows, self.samples = rows, samples

    def __getitem__(self, member: int) -> torch.Tensor:
        if member not in range(len(self.samples)) or not self.samples[member]:
            raise KeyError(member)
        return self.rows[member]

    def __setitem__(self, member: int, gradient: Any) -> None:
        self.rows[member] = _as_row(member, gradient, self.rows)
        self.samples[member] = self.samples[member] or 1

    def __delitem__(self, member: int) -> None:
        self[member].zero_()
        self.samples[member] = 0

    def __iter__(self) -> Iterator[int]:
        return iter(np.flatnonzero(self.samples).tolist())

    def __len__(self) -> int:
        return int(np.count_nonzero(self.samples))


class ParameterServer:
    """Checks, averages and clips the workers' gradients, and steps the rows that have any."""

    def __init__(self, params: torch.Tensor, opt: ManualOptimizer, clip: float | None) -> None:
        self.params, self.opt, self.clip = params.detach(), opt, clip
        self._statistics: list[torch.Tensor] = []

    def average(
        self,
        pushes: Sequence[Mapping[int, Any] | None],
        samples: Sequence[SampleCounts | None] | None = None,
    ) -> Gradients:
        """Each member's mean over the workers that sent one. It changes nothing.

        Workers are weighted by `samples`, else by the counts in their `Gradients`, else equally.
        """
        received = []
        for worker, push in enumerate(pushes):
            try:
                received.append(
                    self._checked({} if push is None else push, samples and samples[worker])
                )
            except (InputError, NonFiniteError) as error:
                raise type(error)(f"Worker {worker}: {error}") from None
        counts = sum((push.samples for push in received), np.zeros(len(self.params)))
        mean = torch.zeros_like(self.params)
        for push in received:
            share = push.samples / np.where(counts > 0, counts, 1)
            mean.addcmul_(push.rows, torch.from_numpy(share[:, None]).to(mean))
        return Gradients(mean, counts)

    def step(self, mean: Gradients) -> None:
        """Clip each element of `mean`, in place, and step."""
        if not mean:
            return
        norms = torch.linalg.vector_norm(mean.rows, dim=1)
        clipped = norms.new_zeros(())
        if self.clip is not None and norms.max() > self.clip:  # No element exceeds its row's norm.
            clipped = (mean.rows.abs() > self.clip).sum() / self.params.shape[1]
            mean.rows.clamp_(-self.clip, self.clip)
        self._statistics.append(torch.stack([norms.sum(), clipped]) / len(mean))
        self.opt.step(mean.rows, rows=mean.samples > 0)

    def statistics(self) -> dict[str, float]:
        """Means over the steps since the last call: a member's norm, and the share clipped."""
        steps, self._statistics = self._statistics, []
        means = torch.stack(steps).mean(0).tolist() if steps else [np.nan, np.nan]
        return dict(zip(("grad_norm", "grad_clipped"), means, strict=True))

    def copy_rows(self, sources: Members, targets: Members) -> None:
        """Give each target the weights and optimiser state that its source has now."""
        for member in (*sources, *targets):
            _check_member(member, len(self.params))
        for table in (self.params, *self.opt.state.values()):
            table[list(targets)] = table[list(sources)]

    def set_rows(self, targets: Members, weights: torch.Tensor) -> None:
        """Give each target its row of `weights`. Its optimiser state stays."""
        if (row := first_non_finite_row(weights)) is not None:
            raise NonFiniteError(f"The new weights of member {targets[row]} are not finite.")
        self.params[list(targets)] = weights

    def _checked(self, push: Mapping[int, Any], samples: Any) -> Gradients:
        if not isinstance(push, Mapping):
            raise InputError(f"expected {{member: gradient}}, not {type(push).__name__}.")
        if isinstance(push, Gradients) and push.rows.shape == self.params.shape:
            dense = Gradients(push.rows.to(self.params), push.samples)
        else:
            dense = Gradients(torch.zeros_like(self.params), np.zeros(len(self.params)))
            dense.update(push)
        if samples is not None:
            dense.samples = _as_counts(samples, dense)
        if (member := first_non_finite_row(dense.rows)) is not None:
            raise NonFiniteError(f"the gradient of member {member} is not finite.")
        return dense


def first_non_finite_row(rows: torch.Tensor) -> int | None:
    if rows.sum().isfinite():  # Far quicker than testing each element.
        return None
    spoiled = (~rows.reshape(len(rows), -1).isfinite().all(1)).cpu().nonzero()
    return int(spoiled[0]) if len(spoiled) else None


def _check_member(member: Any, members: int) -> None:
    if not isinstance(member, numbers.Integral) or not 0 <= int(member) < members:
        raise InputError(f"member {member!r} does not exist; members are 0 to {members - 1}.")


def _as_row(member: int, gradient: Any, like: torch.Tensor) -> torch.Tensor:
    _check_member(member, len(like))
    try:
        if not isinstance(gradient, torch.Tensor):
            gradient = torch.from_numpy(np.array(gradient, np.float64))
    except (TypeError, ValueError):
        raise InputError(f"the gradient of member {member} is not an array of numbers.") from None
    if gradient.shape != like.shape[1:]:
        raise InputError(
            f"the gradient of member {member} has shape {tuple(gradient.shape)}, "
            f"not {tuple(like.shape[1:])}."
        )
    return gradient.detach().to(like)


def _as_counts(samples: SampleCounts, push: Gradients) -> np.ndarray:
    counts = np.zeros(len(push.samples))
    for member in push:
        try:
            counts[member] = samples[member]
        except LookupError:
            raise InputError(f"member {member} has a gradient but no sample count.") from None
        if not 0 <= counts[member] < np.inf:
            raise InputError(f"member {member} has a sample count of {counts[member]}.")
    return counts
