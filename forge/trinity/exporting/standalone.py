"""What a greedy `Actor` computes, as one torch module that can be traced."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, MultiDiscrete, flatdim
from torch import nn

from forge.blade.adapters import normalising
from forge.blade.adapters.actions import Combinations, Segment, sizes_of
from forge.blade.adapters.bounds import Bounds
from forge.blade.adapters.codec import Codec
from forge.blade.adapters.conventions import Conventions
from forge.blade.adapters.nesting import leaf_name, nested, part_at, walk
from forge.blade.adapters.spaces import Spaces, has_mask, without_mask
from forge.blade.env import MASK
from forge.core.errors import InputError, unknown
from forge.ethyr.moments import mean_and_scale
from forge.ethyr.normaliser import LIMIT
from forge.ethyr.torch.members import state_of, state_of_member
from forge.ethyr.torch.param import load_member, split_rows
from forge.ethyr.torch.rl.distributions import distribution
from forge.ethyr.torch.rl.memory import STATE
from forge.ethyr.torch.rl.one_member.network import Outputs
from forge.ethyr.torch.rl.policy import split_extras
from forge.trinity.checkpoints.saved_policy import SavedPolicy
from forge.trinity.learners.learner import Learner, actions_of
from forge.trinity.learners.numbers import recall_numbers
from forge.trinity.networks import Harness
from forge.trinity.population import fit
from forge.trinity.task import Spec, make_network


class StandalonePolicy(nn.Module):
    """The `nn.Module` that `export` returns. It maps observations to the likeliest actions.

    Attributes:
        state_size: The size of the recurrent state. If it is not 0, `forward` returns
            `(action, next_state)`. An episode begins with a state of zeros.
        masked: Whether the policy was trained with action masks.
    """

    mask_columns: torch.Tensor

    def __init__(self, saved: SavedPolicy, code: Mapping[str, Any], agent: Any) -> None:
        super().__init__()
        spec = fit.saved_spec(saved, **code)
        observation, action = _spaces_of(spec, agent)
        if spec.info.rules:  # The survival world gives its tiles as bytes.
            tiles = MultiDiscrete(observation["tiles"].nvec, np.uint8)
            observation = Dict({**observation, "tiles": tiles})
        self.observation_space, self.action_space = without_mask(observation), action
        self.wrapper_statistics = spec.wrapper_statistics
        """The `mean` and `var` of each normalising wrapper that the environment had in training."""
        self._source = saved
        self.network = make_network(spec)
        load_member(self.network, saved.weights[0], state_of_member(saved.members.state, 0))
        if spec.has_genomes:
            cast(Any, self.network).network.wire()
        if spec.has_own_learner:
            recall_numbers(cast(Learner, self.network.learner))
        self._layout = fit.parameter_shapes(self.network)
        if isinstance(self.network, Harness):
            self.network.critic = None  # It would need the world's state.
        self._acts_itself, self._sizes = spec.has_own_actions, spec.spaces.sizes
        self.state_size: int = getattr(self.network, "state_size", 0)
        self.masked = bool(spec.spaces.sizes) and (True in saved.masked or has_mask(observation))

        table = np.concatenate(mean_and_scale(saved.members.moments_or_blank(spec.normalised)))
        ends = list(accumulate(spec.normalised.values()))
        statistics = dict(zip(spec.normalised, np.split(table, ends, 1), strict=False))
        own = {leaf_name(path): (path, leaf) for path, leaf in walk(self.observation_space)}
        blank = spec.spaces.empty(1)
        if spec.info.mask_leaf:
            blank[spec.info.mask_leaf[0]] = blank[spec.info.mask_leaf[0]] != 0
        self.leaves = nn.ModuleList(
            _Leaf(name, own.get(name), blank[name], statistics.get(name, (None, None)))
            for name in spec.spaces.leaves
        )
        codec = Codec(spec.spaces, observation, action)
        self.register_buffer("mask_columns", torch.from_numpy(codec.mask_columns()))
        self.head = _Actions(spec.spaces, action)
        self.requires_grad_(False)

    def restore_wrappers(self, env: Any) -> None:
        """Fix the normalising wrappers of `env` at the statistics that they had in training."""
        normalising.restore_wrappers(env, self.wrapper_statistics)

    def _as_saved(self) -> SavedPolicy:
        """Return the present weights and state, with the normaliser that they need."""
        source, now = self._source.members, state_of(self.network)  # All are frozen here.
        # These supply a removed central critic's.
        pieces = split_rows(self._layout, source.weights)
        row = torch.cat([now.pop(name, own).reshape(1, -1) for name, own in pieces.items()], 1)
        state = {name: values.clone() for name, values in now.items()}
        return self._source._replace(members=replace(source, weights=row, state=state))

    def forward(self, observation: Any, action_mask: Any = None, state: Any = None) -> Any:
        """Return the greedy actions and, if the network is recurrent, its next state.

        Args:
            observation: A batch of observations, as tensors.
            action_mask: Which choices are legal, unless the observation holds that or all are.
            state: The state from the last call, or `None` at the start of an episode.
        """
        leaves = cast(list[_Leaf], list(self.leaves))
        parts = {leaf.name: leaf.given(observation) for leaf in leaves}
        first = next(part for part in parts.values() if part is not None)
        rows = first.shape[0]
        seen = {leaf.name: leaf(parts[leaf.name], rows) for leaf in leaves}
        if action_mask is None and isinstance(observation, Mapping):
            action_mask = observation.get(MASK)
        seen[MASK] = self._legal(action_mask, rows)
        if self.state_size:
            blank = first.new_zeros((rows, self.state_size), dtype=torch.float32)
            seen[STATE] = blank if state is None else state
        (outputs, value, *next_state), extras = split_extras(self.network(seen))
        if self._acts_itself:
            outputs = self._by_the_learner(
                seen, Outputs(distribution(outputs, self._sizes), value, extras)
            )
        return (self.head(outputs), *next_state) if self.state_size else self.head(outputs)

    def _by_the_learner(self, seen: dict[str, torch.Tensor], outputs: Outputs) -> torch.Tensor:
        """Return the learner's greedy actions, encoded as logits and means for the head."""
        network: Any = self.network
        actions = actions_of(network.learner, network.structured(seen), outputs, greedy=True)[0]
        parts = list(
            zip(actions.float().split(1, 1), self._sizes or itertools.repeat(0), strict=False)
        )
        logits = [
            (part == torch.arange(size, device=part.device)).float() for part, size in parts if size
        ]
        return torch.cat([*logits, *(part for part, size in parts if not size)], 1)

    def _legal(self, mask: Any, rows: int) -> torch.Tensor:
        """Return the legal choices. If a part has none, `argmax` later takes its first."""
        width = flatdim(self.action_space)
        if mask is None:
            if self.masked:
                raise InputError(
                    f"This policy was trained with an {MASK}, and cannot tell what is legal "
                    f"without one. Call it as policy(observation, {MASK}=...)."
                )
            return (self.mask_columns != width + 1).expand(rows, -1)
        if mask.shape != (rows, width):
            mask = self._with_flags_for_numbers(mask)
        if mask.shape != (rows, width):
            raise InputError(f"The {MASK} must have shape {(rows, width)}, not {(*mask.shape,)}.")
        flags = mask.float()
        flags = torch.cat([flags, flags.new_ones(rows, 1), flags.new_zeros(rows, 1)], 1)
        return flags.index_select(1, self.mask_columns) != 0

    def _with_flags_for_numbers(self, mask: torch.Tensor) -> torch.Tensor:
        """Fill in the Boxes' columns, which the mask of a mixed action may leave out."""
        leaves = [leaf for _, leaf in walk(self.action_space)]
        is_choice = [not isinstance(leaf, Box) for leaf in leaves for _ in range(flatdim(leaf))]
        if mask.shape[1:] != (sum(is_choice),) or all(is_choice):
            return mask
        whole = mask.new_ones(len(mask), len(is_choice))
        whole[:, is_choice] = mask
        return whole


class _Leaf(nn.Module):
    """One array of an observation: counted from 0, padded and standardised as in training."""

    path: tuple[Any, ...] | None
    blank: torch.Tensor
    start: torch.Tensor | None
    mean: torch.Tensor | None
    scale: torch.Tensor | None

    def __init__(self, name: str, own: Any, blank: np.ndarray, statistics: Any) -> None:
        """`own` is the leaf's path and space, or `None` if only other agents have the leaf."""
        super().__init__()
        self.name, (self.path, space) = name, own or (None, None)
        self.shape = () if space is None else space.shape
        start = np.asarray(getattr(space, "start", 0), np.int64)
        self.register_buffer("blank", torch.from_numpy(blank))
        self.register_buffer("start", torch.tensor(start) if start.any() else None)
        for key, values in zip(("mean", "scale"), statistics, strict=True):
            shaped = None if values is None else torch.tensor(values).reshape(blank.shape)
            self.register_buffer(key, shaped)

    def given(self, observation: Any) -> torch.Tensor | None:
        if self.path is None:
            return None
        observation = part_at(observation, self.path)
        if not observation.ndim or observation.shape[1:] != self.shape:
            raise InputError(
                f"The policy takes a batch, so {self.name!r} must have shape "
                f"({', '.join(map(str, ('n', *self.shape)))}), not {(*observation.shape,)}."
            )
        return observation

    def forward(self, values: torch.Tensor | None, rows: int) -> torch.Tensor:
        padded = self.blank.shape[1:]
        if values is None:
            values = self.blank.expand(rows, *padded)
        elif self.start is not None:
            values = values.long() - self.start
        values = values.to(self.blank.dtype)
        if values.shape[1:] != padded:
            gaps = [wide - side for wide, side in zip(padded, self.shape, strict=True)]
            values = nn.functional.pad(values, [n for gap in gaps[::-1] for n in (0, gap)])
        if self.mean is None or self.scale is None:
            return values
        return ((values.to(self.mean.dtype) - self.mean) * self.scale).float().clamp(-LIMIT, LIMIT)


class _Actions(nn.Module):
    """From a `Harness`'s outputs to one agent's own actions, nested as its space is."""

    def __init__(self, common: Spaces, action: Any) -> None:
        super().__init__()
        self.space, own = action, dict(walk(action))
        self.paths = [segment.path for segment in common.segments]
        self.leaves = nn.ModuleList()
        logit, mean = 0, sum(common.sizes)
        for segment in common.segments:
            if isinstance(segment.space, Box):
                self.leaves.append(_Numbers(mean, own[segment.path], common.conventions))
                mean += math.prod(segment.space.shape)
            else:
                self.leaves.append(_Choices(logit, segment, own[segment.path]))
                logit += sum(sizes_of(segment.space))

    def forward(self, outputs: torch.Tensor) -> Any:
        found = {path: leaf(outputs) for path, leaf in zip(self.paths, self.leaves, strict=True)}
        return nested(self.space, found.__getitem__)


class _Choices(nn.Module):
    start: torch.Tensor
    table: torch.Tensor | None

    def __init__(self, first: int, common: Segment, action: Any) -> None:
        super().__init__()
        ends = accumulate(sizes_of(common.space), initial=first)
        self.spans = list(pairwise(ends))[: len(sizes_of(action))]
        self.shape, self.dtype = action.shape, torch_type(action)
        self.register_buffer("start", torch.tensor(getattr(action, "start", 0), dtype=torch.long))
        table = torch.from_numpy(action.table()) if isinstance(action, Combinations) else None
        self.register_buffer("table", table)

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        choices = torch.stack([logits[:, start:end].argmax(1) for start, end in self.spans], 1)
        if self.table is not None:
            return self.table.index_select(0, choices[:, 0])
        return (choices.reshape(-1, *self.shape) + self.start).to(self.dtype)


class _Numbers(nn.Module):
    limits: torch.Tensor

    def __init__(self, first: int, action: Box, conventions: Conventions) -> None:
        super().__init__()
        self.first, self.shape, self.dtype = first, action.shape, torch_type(action)
        # Where agents' Boxes differ the common one is unbounded, so this is the only stretch.
        bounds = Bounds(action, conventions)
        limits = bounds.bottom, bounds.span, action.low.ravel(), action.high.ravel()
        self.register_buffer("limits", torch.tensor(np.array(limits, float)))

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        bottom, span, low, high = self.limits
        share = (outputs[:, self.first : self.first + len(span)] + 1) / 2
        numbers = (bottom + share.to(span.dtype) * span).float().to(span.dtype)
        numbers = numbers if self.dtype.is_floating_point else numbers.round()
        return numbers.maximum(low).minimum(high).reshape(-1, *self.shape).to(self.dtype)


def torch_type(space: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, space.dtype)).dtype


def _spaces_of(spec: Spec, agent: Any) -> tuple[Any, Any]:
    first = next(iter(spec.agents.values()))
    if all(own == first for own in spec.agents.values()):
        return first
    if agent is None:
        names = ", ".join(spec.agents)
        raise InputError(f"The agents have different spaces. Give `agent`, one of: {names}.")
    if str(agent) not in spec.agents:
        raise unknown("agent", str(agent), spec.agents)
    return spec.agents[str(agent)]
