"""Runs a module's method on several devices, as one differentiable call on the whole batch.

The loss and the optimiser stay with the caller. So any loss is exact on uneven shares, and the
caller's process joins no process group.
"""

import contextlib
import logging
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from forge.core.errors import InputError
from forge.ethyr.torch.trainer import parametrised
from forge.ethyr.torch.trainer.means import Denominators, weights_of
from forge.ethyr.torch.trainer.replica import NetState, Replica, call, rows_in, tensors_in
from forge.ethyr.workers import BACKENDS, Workers
from forge.ethyr.workers.base import R

logger = logging.getLogger(__name__)

_SMALLEST_SHARE = 2  # Batch normalisation cannot train on one sample.
_JOIN_SECONDS = 60


class _CannotJoinError(Exception):
    """A scalar output of the whole batch cannot be worked out from those of its shares."""


class _NoMeanError(_CannotJoinError):
    """The scalar is not known to be a mean, so that no later batch will do better."""


class Parallel:
    """A process for each device. They start at the first pass, and again after a failure."""

    def __init__(self, devices: Sequence[torch.device], timeout: float) -> None:
        self.devices, self._timeout = devices, timeout
        # Not torch's generator, so that a loader shuffles alike on any number of devices.
        self._rng = np.random.default_rng(torch.initial_seed())
        self._pool: Workers | None = None
        self._stack = contextlib.ExitStack()
        self._structure: Any = None
        self._has_warned = False
        self._has_scalars = False
        self._can_split = True
        self.latest: object = None
        """The pass whose graph the replicas hold."""
        weakref.finalize(self, self._stack.close)

    def pays(self, inputs: Sequence[Any]) -> bool:
        return len(self.devices) > 1 and rows_in(inputs) >= _SMALLEST_SHARE * len(self.devices)

    def run(self, net: nn.Module, method: str, inputs: Sequence[Any]) -> Any:
        """What one device would give. If the shares' outputs cannot give that, one device runs."""
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(inputs)):
            raise InputError("On several devices, the inputs cannot require gradients.")
        self._prepare(net)
        try:
            if self._can_split:
                return self._run_split(net, method, inputs)
        except _CannotJoinError as error:
            self._can_split = not isinstance(error, _NoMeanError)
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "The net returns a single number that %s. Such batches run on the first "
                    "device alone, which is exact but slower. To use all the devices, return a "
                    "row for each sample, and reduce the rows in compute_loss.",
                    error,
                )
        return call(net, method, inputs)

    def _run_split(self, net: nn.Module, method: str, inputs: Sequence[Any]) -> Any:
        weights = [weight for weight in net.parameters() if weight.requires_grad]
        learns = torch.is_grad_enabled() and bool(weights)
        state, seed = NetState.of(net, self.devices[0]), int(self._rng.integers(2**62))
        one = _Pass(self, state, method, inputs, learns, seed, self._has_scalars)
        try:
            leaves, tree, buffers = one.forward()
        except _NoMeanError:
            if self._has_scalars:
                raise
            self._check_scalars(net, method, inputs)
            self._has_scalars = True
            one = _Pass(self, state, method, inputs, learns, seed, find_means=True)
            leaves, tree, buffers = one.forward()
        with torch.no_grad():
            for name, value in buffers.items():
                net.get_buffer(name).copy_(value)
        parametrised.recompute_weights(net)
        outputs = [leaf.to(self.devices[0]) for leaf in tensors_in(leaves)]
        joined = iter(_Joined.apply(one, outputs, *weights) if learns and outputs else outputs)
        return tree_unflatten([next(joined) if torch.is_tensor(x) else x for x in leaves], tree)

    def _check_scalars(self, net: nn.Module, method: str, inputs: Sequence[Any]) -> None:
        """A mean may be of terms that mix the samples, as a contrastive loss is. Only a trial on
        the whole batch shows that. Evaluation mode keeps dropout and batch statistics out of it."""
        with _evaluating(net, self.devices[0]):
            state = NetState.of(net, self.devices[0])
            joined, _, _ = _Pass(self, state, method, inputs, False, 0, find_means=True).forward()
            whole, again = (tree_leaves(call(net, method, inputs)) for _ in range(2))
        types = [state.autocast or torch.float32, *(each.dtype for each in tensors_in(joined))]
        rtol = max(1e-4, *(2 * torch.finfo(t).eps for t in types if t.is_floating_point))
        repeats = _same_scalars(whole, again, 0)  # A net that samples cannot be compared.
        if repeats and not _same_scalars(whole, joined, rtol):
            raise _NoMeanError("depends on which samples are in a batch together")

    def _prepare(self, net: nn.Module) -> None:
        """Replicas are made anew when the net is not what DistributedDataParallel has wrapped."""
        tensors = (*net.named_parameters(), *net.named_buffers())
        if any(nn.parameter.is_lazy(tensor) for _, tensor in tensors):
            raise InputError("Run a lazy module once before training it on several devices.")
        structure = (
            [(name, type(part)) for name, part in net.named_modules()],
            [(name, each.shape, each.dtype, each.requires_grad) for name, each in tensors],
        )
        if self._pool is None:
            folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="forge-"))
            factory = partial(Replica, self.devices)
            pool = BACKENDS["process"](factory, len(self.devices), self._timeout)
            self._pool = self._stack.enter_context(pool)
            patience = max(self._timeout, _JOIN_SECONDS)
            self.call(Replica.join, f"{folder}/store", patience, seconds=patience)
        if structure != self._structure:
            on_host = net if self.devices[0].type == "cpu" else parametrised.host_copy(net)
            with parametrised.picklable(on_host):
                self.call(Replica.adopt, on_host, seconds=max(self._timeout, _JOIN_SECONDS))
            self._structure, self.latest = structure, None
            self._has_scalars, self._can_split = False, True

    def call(self, method: Callable[..., R], *args: Any, seconds: float | None = None) -> list[R]:
        """The first error ends all the processes, as the others may be waiting for that rank."""
        if self._pool is None:
            raise InputError("The devices were closed between a pass and its gradient.")
        try:
            return self._pool.call_together(method, *args, seconds=seconds)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._pool = self._structure = self.latest = None
        self._stack.close()


class _Pass:
    """One batch, split along the first dimension of every tensor that has a row per sample."""

    def __init__(
        self,
        parallel: Parallel,
        state: NetState,
        method: str,
        inputs: Sequence[Any],
        learns: bool,
        seed: int,
        find_means: bool,
    ) -> None:
        self._rows, count = rows_in(inputs), len(parallel.devices)
        self._sizes = [len(share) for share in np.array_split(range(self._rows), count)]
        shares = [
            tree_map_only(torch.Tensor, partial(self._share, r), inputs) for r in range(count)
        ]
        self._parallel, self._message = parallel, (state, method, shares, learns, seed, find_means)
        self._weights: list[list[float] | None] = []
        """For each tensor of the output that is a scalar, how much each device's counts."""
        self._ticket = object()

    def _share(self, rank: int, tensor: torch.Tensor) -> torch.Tensor:
        whole = not tensor.dim() or len(tensor) != self._rows
        return (tensor if whole else tensor.split(self._sizes)[rank]).detach().cpu()

    def forward(self) -> tuple[list[Any], Any, dict[str, torch.Tensor]]:
        """The joined output as leaves and their tree, and the buffers that have changed."""
        replies = self._parallel.call(Replica.forward, *self._message)
        self._parallel.latest = self._ticket
        leaves, trees = zip(*(tree_flatten(reply.out) for reply in replies), strict=True)
        if any(tree != trees[0] for tree in trees):
            raise InputError("The devices' outputs differ in structure, and cannot be joined.")
        joined, self._weights = [], []
        for index, parts in enumerate(zip(*leaves, strict=True)):
            if _is_scalar(parts[0]):  # Such as a loss.
                weights = _weights([reply.denominators[index] for reply in replies])
                joined.append(sum(p * weight for p, weight in zip(parts, weights, strict=True)))
                self._weights.append(weights)
            else:
                joined.append(self._join(parts))
                self._weights += [None] * torch.is_tensor(parts[0])
        return joined, trees[0], replies[0].buffers

    def _join(self, parts: Sequence[Any]) -> Any:
        if parts[0] is None or isinstance(parts[0], str):
            return parts[0]
        if not isinstance(parts[0], torch.Tensor):
            raise InputError(
                "On several devices, an output is tensors in tuples, lists and dicts, not "
                f"{type(parts[0]).__name__}."
            )
        if [len(part) for part in parts] != self._sizes:
            raise InputError(
                "On several devices, an output needs a row for each sample, or is one number. This "
                f"one has shape {tuple(np.shape(parts[0]))} for {self._sizes[0]} samples."
            )
        return torch.cat(list(parts))

    def backward(self, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        if self._parallel.latest is not self._ticket:  # Another pass came between. Repeat this one.
            self.forward()
        self._parallel.latest = None

        def share(rank: int, grad: torch.Tensor | None, weights: list[float] | None) -> Any:
            if grad is None:
                return None
            return self._share(rank, grad if weights is None else grad * weights[rank])

        pairs = list(zip(grads, self._weights, strict=True))
        shares = [[share(rank, *pair) for pair in pairs] for rank in range(len(self._sizes))]
        home = self._parallel.devices[0]
        return [
            g if g is None else g.to(home) for g in self._parallel.call(Replica.backward, shares)[0]
        ]


class _Joined(torch.autograd.Function):
    """Ties the replicas' outputs to the caller's weights."""

    @staticmethod
    def forward(ctx: Any, one: _Pass, outputs: list[torch.Tensor], *weights: torch.Tensor) -> Any:
        ctx.one = one
        ctx.set_materialize_grads(False)  # Weights that the loss does not use get no gradient.
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, None, *ctx.one.backward(grads)


def _weights(shares: Sequence[Denominators | None]) -> list[float]:
    if not all(shares):
        raise _NoMeanError("is not a plain mean")
    if (weights := weights_of([share for share in shares if share])) is None:
        raise _CannotJoinError("is a mean whose denominator the devices cannot share out")
    return weights


def _is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | int | float) and not np.ndim(leaf)


@contextlib.contextmanager
def _evaluating(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Leaves the net's modes and the caller's random generators as they were."""
    modes = {part: part.training for part in net.modules()}
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            net.eval()
            yield
        finally:
            for part, mode in modes.items():
                part.training = mode
            torch.clear_autocast_cache()  # The casts that were made here have no gradient.


def _same_scalars(leaves: Sequence[Any], others: Sequence[Any], rtol: float) -> bool:
    return all(
        np.isclose(float(one), float(other), rtol, rtol / 10, equal_nan=True)
        for one, other in zip(leaves, others, strict=True)
        if _is_scalar(one)
    )
