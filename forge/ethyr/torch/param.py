"""A module's weights as one flat vector, in the order of `named_parameters()`."""

import numpy as np
import torch
from torch import nn

from forge.core.errors import InputError

__all__ = ["getGrads", "getParameters", "setParameters", "zeroGrads"]


def getParameters(ann: nn.Module) -> np.ndarray:
    """A float32 copy of all the weights."""
    return _flatten(list(ann.parameters()))


def setParameters(ann: nn.Module, flat: np.ndarray | torch.Tensor) -> None:
    """Copy a flat vector into the module."""
    vector = flat if isinstance(flat, torch.Tensor) else torch.tensor(np.asarray(flat))
    size = sum(parameter.numel() for parameter in ann.parameters())
    if vector.shape != (size,):
        raise InputError(f"The module has {size} weights, but got shape {tuple(vector.shape)}.")
    with torch.no_grad():
        for name, values in unflatten(ann, vector).items():
            ann.get_parameter(name).copy_(values)


def getGrads(ann: nn.Module) -> np.ndarray:
    """A float32 copy of all the gradients, with zeros where a weight has none."""
    return _flatten([torch.zeros_like(p) if p.grad is None else p.grad for p in ann.parameters()])


def zeroGrads(ann: nn.Module) -> None:
    ann.zero_grad(set_to_none=False)


def unflatten(ann: nn.Module, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    """Views of `rows[..., D]`, named and shaped as the module's parameters are."""
    views, start = {}, 0
    for name, parameter in ann.named_parameters():
        piece = rows[..., start : start + parameter.numel()]
        views[name] = piece.view((*rows.shape[:-1], *parameter.shape))
        start += parameter.numel()
    return views


def _flatten(tensors: list[torch.Tensor]) -> np.ndarray:
    return torch.cat([tensor.detach().reshape(-1).float() for tensor in tensors]).cpu().numpy()
