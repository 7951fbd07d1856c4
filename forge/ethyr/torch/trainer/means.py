"""Finding what a net's scalar outputs are means of, so that the devices' values can be joined.

The mean of a whole batch is the mean of its shares' means, weighted by their denominators. Those
are not always the numbers of samples: cross-entropy divides by the labels that are not ignored.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

Denominators = tuple[float, ...]
"""Of each of the means that were added up to give a scalar."""

_OVER_LABELS = (functional.cross_entropy, functional.nll_loss)
_OVER_ELEMENTS = (
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.huber_loss,
    functional.kl_div,
    functional.l1_loss,
    functional.mse_loss,
    functional.smooth_l1_loss,
)
# These are tensors' methods, without the underscores of operators and of in-place forms.
_SUMS = {"add", "iadd", "radd", "sub", "isub", "rsub"}
_SCALINGS = {"mul", "imul", "rmul", "div", "idiv", "truediv", "itruediv"}
_COPIES = {"clone", "detach", "double", "float", "neg"}


class Means(TorchFunctionMode):
    """Watches a pass over `rows` samples. What it does not recognise, it takes for no mean."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._known = WeakIdKeyDictionary()

    def denominators(self, value: object) -> Denominators | None:
        if not isinstance(value, torch.Tensor) or value not in self._known:
            return None
        version, denominators = self._known[value]
        return denominators if version == value._version else None  # It may be changed in place.

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").strip("_")
        inherited = self._inherited(name, args, kwargs)  # Before an in-place form changes them.
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not result.dim() and args:
            denominators = inherited or self._of_reduction(function, args, kwargs)
            if denominators and not result.is_inference():  # Those have no version.
                self._known[result] = result._version, denominators
        return result

    def _inherited(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Denominators | None:
        """Means stay means when they are added up, or shifted or scaled by a plain number."""
        if kwargs or not (name in _SUMS or name in _SCALINGS or name in _COPIES):
            return None
        if name in _SCALINGS and not isinstance(args[-1], int | float):
            return None
        terms = [self.denominators(arg) for arg in args if not isinstance(arg, int | float)]
        return tuple(count for term in terms for count in term or ()) if all(terms) else None

    def _of_reduction(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Denominators | None:
        legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
        is_mean = kwargs.get("reduction") in ("mean", "batchmean") and not legacy
        if function in _OVER_LABELS and is_mean:
            if args[1].is_floating_point():  # Each sample has a probability for each class.
                return self._rows, args[1].numel()
            labels = args[1].long()
            labels, weight = labels[labels != kwargs["ignore_index"]], kwargs["weight"]
            return (len(labels) if weight is None else float(weight[labels].sum()),)
        if function in (torch.mean, torch.Tensor.mean) and not args[0].dim():
            return self.denominators(args[0])
        # With weights, some of these losses divide by the weights' sum.
        unweighted = is_mean and kwargs.get("weight") is None
        if function in (torch.mean, torch.Tensor.mean) or (
            function in _OVER_ELEMENTS and unweighted
        ):
            # Elements that are not in proportion to the samples may not be the samples' own.
            return self._rows, args[0].numel()
        return None


def weights_of(shares: Sequence[Denominators]) -> list[float] | None:
    """How much each device's value counts, if the same weights are right for all its terms."""
    if len(set(map(len, shares))) > 1 or min(map(min, shares)) <= 0:  # The mean of nothing is NaN.
        return None
    weights = np.array(shares, float) / np.sum(shares, 0)
    return weights[:, 0].tolist() if np.allclose(weights, weights[:, :1], 1e-9, 0) else None
