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
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from forge.core.errors import InputError
from forge.ethyr.torch.trainer import parametrised
from forge.ethyr.torch.trainer.means import Denominators, weights_of
from forge.ethyr.torch.trainer.replica import NetState, Replica, Reply, call, rows_in, tensors_in
from forge.ethyr.workers import BACKENDS, Workers
from forge.ethyr.workers.base import R

logger = logging.getLogger(__name__)

_SMALLEST_SHARE = 2  # Batch normalisation cannot train on one sample.
_JOIN_SECONDS = 60


class _CannotJoinError(Exception):
    """What the net does on the whole batch cannot be worked out from what it does on the shares.

    The message ends a sentence that begins with "The net".
    """


class _NeverJoinsError(_CannotJoinError):
    """The cause lies in the net, so no later batch will do better."""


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
        self._has_scalars = self._has_passed_trial = False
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
        try:
            _check_batch_normalisation(net)
            self._prepare(net)
            if self._can_split:
                return self._run_split(net, method, inputs)
        except _CannotJoinError as error:
            self._can_split &= not isinstance(error, _NeverJoinsError)
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "The net %s. Such batches run on the first device alone, which is exact but "
                    "slower. All the devices are used for a net that gives each sample a row of "
                    "its own. Combine the rows in compute_loss.",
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
        except _NeverJoinsError:  # Means were not looked for, as that slows a pass.
            if self._has_scalars:
                raise
            self._has_scalars, self._has_passed_trial = True, False
            one = _Pass(self, state, method, inputs, learns, seed, find_means=True)
            leaves, tree, buffers = one.forward()
        if not self._has_passed_trial:
            self._check_no_mixing(net, method, inputs)
            self._has_passed_trial = True
        with torch.no_grad():
            for name, value in buffers.items():
                net.get_buffer(name).copy_(value)
        parametrised.recompute_weights(net)
        outputs = [leaf.to(self.devices[0]) for leaf in tensors_in(leaves)]
        joined = iter(_Joined.apply(one, outputs, *weights) if learns and outputs else outputs)
        return tree_unflatten([next(joined) if torch.is_tensor(x) else x for x in leaves], tree)

    def _check_no_mixing(self, net: nn.Module, method: str, inputs: Sequence[Any]) -> None:
        """A net may mix its samples, as a contrastive loss does. Only a trial on the whole batch
        shows that. The trial is in evaluation mode, which turns dropout off."""
        rows = rows_in(inputs)
        half = tree_map_only(torch.Tensor, lambda t: _first_half(t, rows), inputs)
        with _evaluating(net, self.devices[0]):
            state = NetState.of(net, self.devices[0])
            whole, again, of_half = (
                tree_leaves(call(net, method, x)) for x in (inputs, inputs, half)
            )
            joined = whole
            if any(map(_is_scalar, whole)):
                joined = _Pass(self, state, method, inputs, False, 0, find_means=True).forward()[0]
        types = [state.autocast or torch.float32, *(each.dtype for each in tensors_in(whole))]
        rtol = max(1e-4, *(2 * torch.finfo(t).eps for t in types if t.is_floating_point))
        for leaf, repeated, halved, split in zip(whole, again, of_half, joined, strict=False):
            if not _is_close(leaf, repeated, rtol):
                if _is_scalar(leaf):
                    raise _NeverJoinsError("returns a random number, which cannot be checked")
            elif not _is_close(
                _first_half(leaf, rows), split if _is_scalar(leaf) else halved, rtol
            ):
                raise _NeverJoinsError("has an output that depends on the rest of the batch")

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
            self._has_scalars, self._has_passed_trial, self._can_split = False, False, True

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
        return joined, trees[0], _changed_buffers(replies)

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
        if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
            raise _CannotJoinError("has an output whose rows differ in shape between the devices")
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
        raise _NeverJoinsError("returns a single number that is not a plain mean")
    if (weights := weights_of([share for share in shares if share])) is None:
        raise _CannotJoinError("returns a mean whose denominator cannot be split among the devices")
    return weights


def _is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | int | float) and not np.ndim(leaf)


@contextlib.contextmanager
def _evaluating(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Leaves the net's modes and buffers, and the caller's random generators, as they were."""
    modes = {part: part.training for part in net.modules()}
    buffers = {name: buffer.clone() for name, buffer in net.named_buffers()}
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            net.eval()
            yield
        finally:
            for part, mode in modes.items():
                part.training = mode
            for name, value in buffers.items():
                if not torch.equal(net.get_buffer(name), value):
                    net.get_buffer(name).copy_(value)
            torch.clear_autocast_cache()  # The casts that were made here have no gradient.


def _check_batch_normalisation(net: nn.Module) -> None:
    """A SyncBatchNorm gathers the statistics of the whole batch by itself."""
    for part in net.modules():
        by_share = isinstance(part, _BatchNorm) and not isinstance(part, nn.SyncBatchNorm)
        if by_share and (part.training or part.running_mean is None):
            raise _CannotJoinError("normalises by the statistics of the whole batch")


def _changed_buffers(replies: Sequence[Reply]) -> dict[str, torch.Tensor]:
    first = replies[0].buffers
    for other in (reply.buffers for reply in replies[1:]):
        for name in first | other:
            if not (name in first and name in other and _is_close(first[name], other[name], 1e-7)):
                raise _CannotJoinError(f"updates its buffer {name!r} from the samples")
    return first


def _first_half(leaf: Any, rows: int) -> Any:
    return leaf[: rows // 2] if torch.is_tensor(leaf) and leaf.shape[:1] == (rows,) else leaf


def _is_close(one: Any, other: Any, rtol: float) -> bool:
    """Whether two leaves of an output differ by no more than rounding."""
    if not isinstance(one, torch.Tensor | int | float):
        return True
    one, other = (torch.as_tensor(x).detach().cpu() * 1.0 for x in (one, other))
    if one.shape != other.shape:
        return False
    if one.dim():  # A GPU may choose a less exact algorithm for another size of batch.
        rtol *= 10
    size = float(one.abs().nan_to_num(0, 0).max()) if one.dim() and one.numel() else 0.1
    return torch.allclose(one, other.to(one.dtype), rtol, rtol * size, equal_nan=True)
