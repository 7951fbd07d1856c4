"""The weights and state that new members begin with."""

from collections.abc import Sequence

import torch

from forge.ethyr.torch.members import Members, State, shared_if_equal, state_of, state_of_member
from forge.ethyr.torch.param import trainable, unflatten
from forge.trinity.task import Spec, build_network, make_network


def belongs_to_learner(name: str) -> bool:
    """Whether this parameter or buffer is the learner's, and not the network's."""
    return name.startswith("learner.")


def founders(spec: Spec, rows: torch.Tensor, seeds: Sequence[int], given: State) -> Members:
    """Build members from `seeds`, then give them the tensors that the user has `given`.

    Args:
        spec: The task's spec.
        rows: `[P, D]`, the weights of the networks with those seeds. They are changed in place.
        seeds: A seed for each member.
        given: Parameters and buffers by name, each with a row for every member or one for all.
    """
    network = make_network(spec)
    weights, first_state = unflatten(network, rows), state_of(network)
    tensors = {**weights, **(given or _drawn_frozen_parameters(spec, first_state, seeds))}
    if spec.has_own_learner:
        tensors |= {**_learners(spec, tensors, seeds), **given}
    for name, values in weights.items():
        values.copy_(tensors[name])
    state = {
        name: shared_if_equal(tensors[name].to(first.dtype, copy=True))
        for name, first in first_state.items()
        if name in tensors and (tensors[name] != first).any()
    }
    return Members(rows, state=state)


def _drawn_frozen_parameters(spec: Spec, first_state: State, seeds: Sequence[int]) -> State:
    """Draw random frozen parameters from each member's seed, so a layer's copy equals the layer.

    The members of a search share the first network's instead, because it mixes their rows.
    """
    if not (first_state and spec.learner) or spec.shares_critics:
        return {}
    first, second = (dict(build_network(spec, seed).named_parameters()) for seed in (0, 1))
    # A parameter that differs from a new network's came with `weights=`, and all members keep it.
    names = [
        name
        for name, values in first_state.items()
        if name in first and not belongs_to_learner(name)
        if torch.equal(first[name], values[0]) and not torch.equal(first[name], second[name])
    ]
    built = (state_of(build_network(spec, seed)) for seed in seeds if names)
    return _stacked([{name: state[name] for name in names} for state in built])


def _learners(spec: Spec, tensors: State, seeds: Sequence[int]) -> State:
    """Set up each member's learner on that member's network, and return the learners' tensors."""
    networks = {name: own for name, own in tensors.items() if not belongs_to_learner(name)}
    each = []
    for member, seed in enumerate(seeds):
        module = make_network(spec, seed, state_of_member(networks, member))
        own = {name: values.detach()[None] for name, values in trainable(module).items()}
        own |= state_of(module)
        each.append({name: values for name, values in own.items() if belongs_to_learner(name)})
    return _stacked(each)


def _stacked(each: Sequence[State]) -> State:
    return {name: torch.cat([own[name] for own in each]) for name in each[0]} if each else {}
