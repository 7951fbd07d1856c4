"""One rank of a `Trainer`'s DistributedDataParallel, in a process of its own."""

import contextlib
import datetime
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from forge.ethyr.torch.trainer.means import Denominators, Means


class NetState(NamedTuple):
    """All that a replica is told of the caller's net before a pass."""

    tensors: Mapping[str, torch.Tensor]
    attributes: Mapping[str, Mapping[str, Any]]
    """Each submodule's plain values, such as `training` and a dropout's `p`."""
    autocast: torch.dtype | None
    """The type of the `torch.autocast` that the caller is in."""

    @classmethod
    def of(cls, net: nn.Module, device: torch.device) -> "NetState":
        plain = bool | int | float | str
        # A pass may be repeated for its gradient, after others have changed the buffers.
        buffers = {name: buffer.detach().clone() for name, buffer in net.named_buffers()}
        kind = device.type
        return cls(
            {name: weight.detach() for name, weight in net.named_parameters()} | buffers,
            {
                name: {key: value for key, value in vars(part).items() if isinstance(value, plain)}
                for name, part in net.named_modules()
            },
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        )

    @torch.no_grad()
    def give_to(self, net: nn.Module) -> None:
        for name, tensor in _tensors(net).items():
            tensor.copy_(self.tensors[name])
        for name, part in net.named_modules():
            vars(part).update(self.attributes[name])


class Reply(NamedTuple):
    """What a replica's pass over its share gives."""

    out: Any
    denominators: list[Denominators | None]
    """For each leaf of `out`. They are None unless it is a mean, and means were looked for."""
    buffers: dict[str, torch.Tensor]
    """The buffers that the pass has changed."""


def call(net: nn.Module, method: str, inputs: Sequence[Any]) -> Any:
    """Calling the module itself, and not its `forward`, runs its hooks."""
    return (net if method == "forward" else getattr(net, method))(*inputs)


class _AnyMethod(nn.Module):
    """DistributedDataParallel runs `forward` alone."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, method: str, inputs: Sequence[Any]) -> list[torch.Tensor]:
        self.out = call(self.net, method, inputs)
        return tensors_in(self.out)


class Replica:
    def __init__(self, devices: Sequence[torch.device], rank: int) -> None:
        self._devices, self._rank, self._device = devices, rank, devices[rank]

    def join(self, store: str, timeout: float) -> None:
        """The ranks meet through a file, and talk on loopback."""
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        count, on_gpu = len(self._devices), self._device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._device)
        distributed.init_process_group(
            "nccl"
            if on_gpu and len(set(self._devices)) == count
            else "gloo",  # NCCL shares no GPU.
            store=distributed.FileStore(store, count),
            rank=self._rank,
            world_size=count,
            timeout=datetime.timedelta(seconds=timeout),
        )

    def adopt(self, net: nn.Module) -> None:
        self._net = net.to(self._device)
        self._plain = self._wrapped = _AnyMethod(self._net)
        if any(weight.requires_grad for weight in net.parameters()):
            self._wrapped = DistributedDataParallel(self._plain, find_unused_parameters=True)  # type: ignore[assignment]

    def forward(
        self,
        state: NetState,
        method: str,
        shares: Sequence[Any],
        learns: bool,
        seed: int,
        find_means: bool,
    ) -> Reply:
        state.give_to(self._net)
        torch.manual_seed(seed + self._rank)
        inputs = tree_map_only(torch.Tensor, lambda t: t.to(self._device), shares[self._rank])
        autocast = torch.autocast(self._device.type, state.autocast, state.autocast is not None)
        means = Means(rows_in(inputs))
        watching = means if find_means else contextlib.nullcontext()  # It slows each operation.
        with torch.set_grad_enabled(learns), autocast, watching:
            self._outputs = (self._wrapped if learns else self._plain)(method, inputs)
        buffers = {name: buffer.cpu() for name, buffer in self._net.named_buffers()}
        changed = {k: v for k, v in buffers.items() if not torch.equal(v, state.tensors[k].cpu())}
        out = self._plain.out
        denominators = [means.denominators(leaf) for leaf in tree_leaves(out)]
        return Reply(tree_map_only(torch.Tensor, _on_host, out), denominators, changed)

    def backward(self, shares: Sequence[Sequence[Any]]) -> list[torch.Tensor | None]:
        """From the gradients of the outputs to those of the weights, which rank 0 returns."""
        self._net.zero_grad()
        pairs = [
            (output, grad.to(self._device))
            for output, grad in zip(self._outputs, shares[self._rank], strict=True)
            if grad is not None and output.requires_grad
        ]
        torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])
        weights = () if self._rank else self._net.parameters()
        grads = [weight.grad for weight in weights if weight.requires_grad]
        # DistributedDataParallel averages over the ranks, and the shares of a batch must add up.
        return [None if grad is None else grad.cpu() * len(self._devices) for grad in grads]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def rows_in(inputs: Sequence[Any]) -> int:
    return next((len(tensor) for tensor in tensors_in(inputs) if tensor.dim()), 0)


def _tensors(net: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(net.named_parameters()), **dict(net.named_buffers())}


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu()
