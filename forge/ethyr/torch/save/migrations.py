"""Bringing a checkpoint that an earlier release wrote to today's format, as it is read."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

_SMALLEST_VARIANCE_1 = 1e-8  # Format 1 scaled no number by more than 10,000.
_SPREAD_2 = 0.5  # Format 1 scaled returns to a deviation of 1, and format 2 to this.
_POOL_MOMENTS = 3  # Their place among a pool's fields


def from_format_1(contents: dict[str, Any]) -> None:
    """In place. Normalisers held sums and sums of squares, and rewards were not centred."""
    for snapshot in (contents, contents.get("saver", {}).get("best") or {}):
        companions = snapshot.get("companions", {})
        if "normaliser" in companions:
            companions["moments"] = _moments(companions.pop("normaliser"))
    for holder in _holders_of_normalisers(contents):
        if holder.get("normaliser") is not None:
            holder["normaliser"] = _moments(holder["normaliser"])
    runner = contents.get("extra", {}).get("runner", {})
    if pool := runner.get("pool"):
        pool[_POOL_MOMENTS] = _moments(pool[_POOL_MOMENTS])
    for worker in runner.get("workers", ()):
        worker.pop("returns", None)
        worker["ages"] = torch.nan


def _holders_of_normalisers(contents: dict[str, Any]) -> Iterator[MutableMapping[str, Any]]:
    """The archive, and the policies of other runs and of other species."""
    extra = contents.get("extra", {})
    yield extra.get("pantheon", {}).get("elite_archive") or {}
    yield from extra.get("runner", {}).get("visitors", {}).values()
    others = contents.get("about", {}).get("others", {}).values()
    yield from (policy for policy in others if isinstance(policy, dict))


def _moments(stored: Any) -> Any:
    """They standardise as the sums did, so that the weights act as they did."""
    if isinstance(stored, dict):  # A tensor that is marked as one.
        return {mark: _moments(tensor) for mark, tensor in stored.items()}
    count, total, squares = stored.unbind(-2)
    mean = total / count.clamp(min=1)
    variance = (squares / count.clamp(min=1) - mean**2).clamp(min=_SMALLEST_VARIANCE_1)
    moments = torch.stack([count, mean, torch.where(count > 1, variance, 0)], -2)
    # The critic has learned uncentred values. As if all rewards so far had been 0, the centring
    # then comes in gradually. The columns are the reward, termination, and the age at it.
    moments[..., 2, -1] *= _SPREAD_2**2  # So that rewards keep their scale.
    rewards = moments.new_zeros(*moments.shape[:-1], 3)
    rewards[..., 0, :2] = count[..., -1:]
    return torch.cat([moments[..., :-1], rewards, moments[..., -1:]], -1)
