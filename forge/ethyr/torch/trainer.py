"""Trainer: a supervised training loop, on one device or several."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from forge.core.errors import InputError
from forge.core.settings import to_number
from forge.ethyr.torch import device
from forge.ethyr.torch.gradients import NonFiniteError
from forge.ethyr.torch.parallel import Parallel
from forge.ethyr.torch.replica import call

__all__ = ["Trainer"]

Metrics = dict[str, float]


class Trainer:
    """Trains `net` in place on batches of `(*inputs, target)`. Subclass it to change a method.

    `ngpus` takes that many GPUs, or that many CPU processes where there is none; `devices` names
    them. With several, `net.<method>` runs on a share of the batch on each, and all else runs
    here on the whole batch. `clip` bounds the norm of the gradient. `timeout` is the seconds
    that a device may take over one pass.
    """

    def __init__(
        self,
        net: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        ngpus: int = 1,
        *,
        devices: Sequence[str | int | torch.device] | None = None,
        method: str = "forward",
        clip: float | None = None,
        timeout: float = 600,
    ) -> None:
        if not isinstance(net, nn.Module):
            raise InputError(f"net must be an nn.Module, not {type(net).__name__}.")
        if not isinstance(optimizer, torch.optim.Optimizer | None):
            raise InputError(f"optimizer must be torch's, not {type(optimizer).__name__}.")
        if not isinstance(method, str) or not callable(getattr(net, method, None)):
            raise InputError(f"{type(net).__name__} has no method {method!r}.")
        self.clip = None if clip is None else _positive("clip", clip)
        timeout = _positive("timeout", timeout)
        self.devices = _devices(net, to_number("ngpus", ngpus, int), devices)
        self.net, self.optimizer, self.method = net, optimizer, method
        _move(net, optimizer, self.devices[0])
        self._parallel = Parallel(self.devices, timeout)

    def inputs(self, batch: Any) -> Sequence[Any]:
        """The method's arguments: all but the last part of a tuple or list, or else the batch."""
        return (batch[:-1] or batch) if isinstance(batch, tuple | list) else (batch,)

    def forward(self, batch: Any) -> Any:
        """The method's output for the whole batch."""
        inputs = tuple(self.inputs(batch))
        if self._parallel.pays(inputs):
            return self._parallel.run(self.net, self.method, inputs)
        return call(self.net, self.method, inputs)

    def compute_loss(self, batch: Any, out: Any) -> Any:
        """The loss, or `(loss, {name: mean over the batch})`.

        As it stands: cross-entropy and accuracy for integer targets, else the mean squared error.
        """
        paired = isinstance(batch, tuple | list) and len(batch) > 1
        if not (paired and torch.is_tensor(batch[-1]) and torch.is_tensor(out)):
            raise InputError(
                "The default loss needs batches of (inputs, target), and one tensor from the net. "
                "For anything else, override compute_loss."
            )
        target = batch[-1]
        if target.is_floating_point():
            if out.squeeze().shape == target.squeeze().shape:
                return functional.mse_loss(out, target.reshape(out.shape).to(out.dtype))
        elif out.dim() > 1 and target.shape == (len(out), *out.shape[2:]):
            accuracy = (out.argmax(1) == target).float().mean()
            return functional.cross_entropy(out, target.long()), {"accuracy": accuracy}
        raise InputError(
            f"An output of shape {tuple(out.shape)} does not fit a target of {target.dtype} "
            f"{tuple(target.shape)}."
        )

    def update(self, loss: torch.Tensor) -> None:
        """Backpropagate, clip, and step. If the gradient is not finite, no weight changes."""
        if self.optimizer is None:
            raise InputError("A Trainer with no optimizer can only test.")
        stepped = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        self.net.zero_grad()
        self.optimizer.zero_grad()
        loss.backward()
        grads = [weight.grad for weight in dict.fromkeys(stepped) if weight.grad is not None]
        norm = nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in grads])
        if not (loss.isfinite().all() and norm.isfinite()):
            raise NonFiniteError("The loss or its gradient is not finite.")
        if self.clip is not None and norm > self.clip:
            for grad in grads:
                grad.mul_((self.clip / norm).to(grad.device))
        self.optimizer.step()

    def step(self, batch: Any, train: bool = True) -> Metrics:
        """One batch's `loss` and other metrics. Unless `train`, no gradient is computed."""
        batch = tree_map_only(np.ndarray, lambda array: torch.from_numpy(array.copy()), batch)
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.devices[0]), batch)
        if _samples(batch) == 0:
            raise InputError("The batch is empty.")
        self.net.train(train)
        with torch.set_grad_enabled(train):
            result = self.compute_loss(batch, self.forward(batch))
            loss, metrics = result if isinstance(result, tuple) else (result, {})
            if not (torch.is_tensor(loss) and loss.numel() == 1 and isinstance(metrics, Mapping)):
                raise InputError(
                    "compute_loss must return a one-number tensor, or that and a dict of metrics."
                )
            if train:
                self.update(loss)
        metrics = {"loss": loss, **metrics}
        return {k: float(v.detach() if torch.is_tensor(v) else v) for k, v in metrics.items()}

    def epoch(self, loader: Iterable[Any]) -> Metrics:
        """Train on every batch. Returns each metric's mean over the samples."""
        return self._means(loader, train=True)

    def test(self, loader: Iterable[Any]) -> Metrics:
        """`epoch` in evaluation mode, with no gradients and no update."""
        return self._means(loader, train=False)

    def _means(self, loader: Iterable[Any], train: bool) -> Metrics:
        sums: Metrics = defaultdict(float)
        counts: Metrics = defaultdict(float)
        for batch in loader:
            if samples := _samples(batch):
                for name, value in self.step(batch, train).items():
                    sums[name] += samples * value
                    counts[name] += samples
        if not counts:
            raise InputError("The loader gave no samples.")
        return {name: total / counts[name] for name, total in sums.items()}

    def close(self) -> None:
        """End the devices' processes now, and not when this is collected. A step restarts them."""
        self._parallel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _samples(batch: Any) -> int:
    arrays = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray))
    return next((len(array) for array in arrays if array.ndim), 1)


def _move(net: nn.Module, optimizer: torch.optim.Optimizer | None, home: torch.device) -> None:
    """Moving to some devices replaces the parameters, and the optimiser must follow them."""
    before = dict(net.named_parameters())
    if optimizer is None or all(weight.device == home for weight in before.values()):
        net.to(home)
        return
    state = optimizer.state_dict()
    net.to(home)
    moved = {weight: net.get_parameter(name) for name, weight in before.items()}
    for group in optimizer.param_groups:
        group["params"] = [moved.get(weight, weight) for weight in group["params"]]
    optimizer.load_state_dict(state)  # This takes each state to its parameter's device.


def _positive(name: str, value: Any) -> float:
    if (number := to_number(name, value, float)) <= 0:
        raise InputError(f"{name} must be above 0, not {value}.")
    return number


def _devices(net: nn.Module, ngpus: int, named: Any) -> list[torch.device]:
    if ngpus < 0:
        raise InputError(f"ngpus must be at least 0, not {ngpus}.")
    if named is None:
        home = next((weight.device for weight in net.parameters()), torch.device("cpu"))
        if ngpus == 1 and home.type != "cpu":
            return [home]
        on_gpus = ngpus and device.gpu_present()
        named = range(ngpus) if on_gpus else ["cpu"] * max(ngpus, 1)
    named = [named] if isinstance(named, str | int | torch.device) else list(named)
    if not named or ngpus not in (0, 1, len(named)):
        raise InputError(f"devices names {len(named)} devices, and ngpus asks for {ngpus}.")
    devices = [
        device.resolve(f"cuda:{name}" if isinstance(name, int) else str(name), rank)
        for rank, name in enumerate(named)
    ]
    if len(devices) > 1 and {each.type for each in devices} not in ({"cpu"}, {"cuda"}):
        raise InputError("Several devices must all be cpu, or all be cuda.")
    return devices
