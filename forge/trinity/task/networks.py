"""Building the network that a `Spec` describes."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from forge.core.errors import InputError
from forge.core.own_settings import providing
from forge.core.seeds import generator
from forge.ethyr.torch import param
from forge.ethyr.torch.device import one_thread
from forge.trinity.learners.learner import check_learner, width_for
from forge.trinity.learners.numbers import declare_numbers
from forge.trinity.networks import DefaultNetwork, Harness, own_module
from forge.trinity.networks.buffers import Buffers, buffers_of, set_buffers
from forge.trinity.networks.central_critic import CentralCritic
from forge.trinity.networks.genome import GenomeNetwork
from forge.trinity.networks.harness import Holder
from forge.trinity.networks.layers import SurvivalSpace
from forge.trinity.networks.settings import with_settings
from forge.trinity.task.given import given_weights
from forge.trinity.task.spec import Spec


def make_network(spec: Spec, seed: int = 0, tensors: Buffers | None = None) -> nn.Module:
    """A module for `ModulePolicy`, with the run's buffers and then any of a member's `tensors`."""

    def prepare(module: nn.Module) -> None:
        if spec.has_own_network:
            set_buffers(own_module(module), run_buffers(spec))
        if tensors:
            param.load_tensors(module, tensors)

    return build_network(spec, seed, prepare)


def run_buffers(spec: Spec) -> Buffers:
    """Return the basis's buffers. Missing ones are taken from the first network built."""
    if not spec.has_own_network:
        return {}
    if not spec.basis.complete:
        own = own_module(build_network(spec))
        set_buffers(own, spec.basis.buffers or {})
        spec.basis.buffers, spec.basis.complete = buffers_of(own), True
    return spec.basis.buffers or {}


def row_size(spec: Spec) -> int:
    """How many weights one member has."""
    return param.row_size(build_network(spec))


def build_network(
    spec: Spec, seed: int = 0, prepare: Callable[[nn.Module], None] | None = None
) -> nn.Module:
    """Build a new module. `prepare` may change it before a learner is set up on it.

    For a function, the module is just one row of numbers.
    """
    if size := spec.config.env.dimensions:
        row = spec.config.env.bounds.draw(size, generator(seed, "row"))
        return nn.ParameterDict({"row": torch.from_numpy(row)})
    # On a busy machine, threads make a small orthogonal initialisation twenty times as slow.
    with torch.random.fork_rng(devices=[]), providing(spec.config.own), one_thread():
        torch.default_generator.manual_seed(seed)
        module = _acting_module(spec)
        if prepare:
            prepare(module)
        if spec.has_own_learner:
            add_learner(spec, module)
        return module


def add_learner(spec: Spec, module: nn.Module) -> None:
    """Add the learner as a submodule, so that its parameters and buffers belong to the member."""
    assert spec.learner
    with providing(spec.config.own):
        try:
            module.learner = learner = spec.learner()
        except AttributeError as error:
            advice = "Write `setup(self)` in its place, which has the network and the spaces."
            raise InputError(
                f"{spec.learner.__name__}.__init__ failed: {error}. {advice}"
            ) from error
        getattr(learner, "settings", None)  # It keeps the values that are provided now.
    # Bypass setattr, so that the network is not the learner's submodule and in the row twice.
    vars(learner).update(network=own_module(module), config=spec.config)
    learner.observation_space, learner.action_space = spec.spaces.observation, spec.spaces.action
    learner.workers_per_member = spec.workers_per_member
    learner.setup()
    for layer in learner.children():
        with_settings(layer, spec.config.own)
    check_learner(learner)
    declare_numbers(learner)


def _acting_module(spec: Spec) -> nn.Module:
    if spec.uses_ann and spec.network:
        network = with_settings(spec.network(spec.config), spec.config.own)
        return Holder(network) if spec.has_own_learner else network
    if spec.has_genomes:
        return _genome_harness(spec)
    network = with_settings(_single_agent_network(spec), spec.config.own)
    state = spec.global_state
    critic = CentralCritic(spec.spaces, state, spec.config.network.hidden) if state else None
    needs_value = (
        not (spec.learner and spec.learner.overrides("learn")) and not spec.has_own_actions
    )
    return Harness(network, spec.spaces, spec.info.mask_leaf, critic, needs_value)


def _genome_harness(spec: Spec) -> Harness:
    """Its row is as wide as those that the run goes on from, which may have grown."""
    trained, given = spec.basis.trained, given_weights(spec.config).rows
    size = trained.get("size") if "genomes" in trained.get("task", ()) else None
    size = given.shape[-1] if size is None and given is not None and given.ndim else size
    network = GenomeNetwork(spec.spaces, spec.info.rules, spec.config, size)
    harness = Harness(network, spec.spaces, spec.info.mask_leaf)
    if harness.log_std is not None:  # A row holds nothing but genes.
        harness.log_std.requires_grad_(False)
    return harness


def _single_agent_network(spec: Spec) -> Any:
    spaces, settings = (spec.spaces.observation, spec.spaces.action), spec.config.network
    if spec.network is None:
        return DefaultNetwork(
            *spaces,
            settings.hidden,
            settings.recurrent,
            spec.spaces.conventions,
            linear=settings.linear,
            critic=settings.critic and not settings.central_critic,
        )
    if isinstance(spec.network, nn.Module):
        return copy.deepcopy(spec.network).cpu()
    if rules := spec.info.rules:
        spaces = SurvivalSpace(spaces[0], rules, spec.info.additions), spaces[1]
    try:
        is_learners = settings.id == "auto"
        return spec.network(*spaces, **width_for(spec.network, spec.config) if is_learners else {})
    except TypeError as error:
        raise InputError(
            f"The network {settings.id} is called with (observation_space, action_space), "
            f"which failed: {error}"
        ) from error
