"""What a config asks for: its environment, and a network that fits it."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from forge.blade.adapters import Source, Spaces
from forge.blade.adapters.description import describe, rebuild
from forge.blade.adapters.spaces import image_shape
from forge.blade.env import Env
from forge.blade.world import World, WorldConfig
from forge.blade.world.world import agent_spaces
from forge.core.errors import InputError
from forge.core.seeds import generator
from forge.ethyr.torch.param import getParameters
from forge.trinity.ann import ANN
from forge.trinity.config import Config
from forge.trinity.networks import DefaultNetwork, Harness
from forge.trinity.training_config import SURVIVAL

_GYM = "gym:"


class Task:
    """`agents` holds each kind of agent's spaces. `world` is the survival world's rules, if so."""

    def __init__(
        self,
        config: Config,
        agents: Mapping[Any, tuple[Any, Any]],
        world: WorldConfig | None,
        source: Source | None = None,
    ) -> None:
        self.config = dataclasses.replace(config, world=world) if world else config
        self.agents, self.survival, self._source = agents, world is not None, source
        self.spaces = Spaces(*zip(*agents.values(), strict=True))
        self.seats = source.seats if source else config.world.agents
        self._network = config.own_code("network") if config.network.id != "auto" else None
        if self._network is None and self.survival and not config.network.recurrent:
            self._network = ANN
        self.uses_ann = isinstance(self._network, type) and issubclass(self._network, ANN)
        if self.uses_ann and not self.survival:
            raise InputError(f"ANN is for the survival world, not for {config.env.id}.")
        self.compilable = self._network is ANN
        self.scales_rewards = config.env.normalize_rewards and not self.survival
        self.normalised = {
            name: math.prod(leaf.shape)
            for name, leaf in self.spaces.leaves.items()
            if isinstance(leaf, Box) and not image_shape(leaf) and not self.uses_ann
            if config.env.normalize_observations
        }
        """The observations that are standardised, and the numbers in each."""

    @classmethod
    def of(cls, config: Config) -> Self:
        env = config.env
        if env.id.lower() == SURVIVAL:
            if env.kwargs:
                raise InputError("The survival world takes no env.kwargs. Use the section `world`.")
            return cls(config, {"": agent_spaces(config.world)}, config.world)
        if env.id.lower().startswith(_GYM):
            maker: Any = env.id[len(_GYM) :]
            if ":" in maker:  # Gymnasium imports what comes before it.
                config.check_vouched("env", env.id)
        elif ":" in env.id:
            maker = config.own_code("env")
        else:
            raise InputError(
                f"Unknown environment {env.id!r}. Give gym:{env.id}, MODULE:CALLABLE or survival."
            )
        source = Source(maker, env.kwargs, env.seats, env.vector)
        return cls(config, source.agents, source.world, source)

    @classmethod
    def described(cls, config: Config, description: Mapping[str, Any]) -> Self:
        """From `describe()`, with no environment. It can make networks only."""
        kinds = [(rebuild(seen), rebuild(action)) for seen, action in description["spaces"]]
        agents = {name: kinds[kind] for name, kind in description["agents"].items()}
        return cls(config, agents, description["world"] and WorldConfig(**description["world"]))

    def describe(self) -> dict[str, Any]:
        kinds: list[tuple[Any, Any]] = []
        for own in self.agents.values():
            if own not in kinds:
                kinds.append(own)
        return {
            "spaces": [[describe(space) for space in own] for own in kinds],
            "agents": {str(name): kinds.index(own) for name, own in self.agents.items()},
            "world": vars(self.config.world) if self.survival else None,
        }

    @property
    def vectorised(self) -> bool:
        """Whether Gymnasium steps all the worlds in one call, so that more of them cost little."""
        return self._source is not None and self._source.has_vector_form()

    def make_env(self, worlds: range) -> Env:
        seed, held_out = self.config.run.seed, self.config.TEST
        if self._source is None:
            maps = self.config.code.maps
            return World(self.config.world, worlds, seed, held_out=held_out, maps=maps)
        purpose = "held-out environment" if held_out else "environment"
        return self._source.make(worlds, int(generator(seed, purpose).integers(2**31)))

    def make_network(self, seed: int = 0) -> nn.Module:
        """A module for `ModulePolicy`. Workers share seed 0, so that random buffers agree."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if self.uses_ann and self._network:
                return self._network(self.config)
            return Harness(self._single_agent_network(), self.spaces, self.survival)

    def given_weights(self) -> np.ndarray:
        """The `[D]` or `[P, D]` weights that the user wants the members to start from."""
        given, size = self.config.code.weights, len(getParameters(self.make_network()))
        if isinstance(given, nn.Module):
            given = getParameters(given)
        try:
            rows = np.asarray(given.detach().cpu() if torch.is_tensor(given) else given, np.float32)
        except (TypeError, ValueError):
            raise InputError(f"weights must be a module or an array, not {given!r}.") from None
        if rows.shape not in ((size,), (1, size), (self.config.NPOP, size)):
            raise InputError(
                f"The run has {self.config.NPOP} members of {size} weights each, but the weights "
                f"given have shape {rows.shape}."
            )
        if not np.isfinite(rows).all():
            raise InputError("The weights given are not all finite.")
        return rows

    def _single_agent_network(self) -> Any:
        spaces, settings = (self.spaces.observation, self.spaces.action), self.config.network
        if self._network is None:
            return DefaultNetwork(*spaces, settings.hidden, settings.recurrent)
        if isinstance(self._network, nn.Module):
            return copy.deepcopy(self._network).cpu()
        try:
            return self._network(*spaces)
        except TypeError as error:
            raise InputError(
                f"The network {settings.id} is called with (observation_space, action_space), "
                f"which failed: {error}"
            ) from error
