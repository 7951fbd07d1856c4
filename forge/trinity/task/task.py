"""Task: a `Spec` whose environment is at hand, so that it can make worlds."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from gymnasium.spaces import Discrete

from forge.blade.adapters import Source
from forge.blade.adapters.batched.pool import ENVPOOL
from forge.blade.adapters.lifecycle import opened
from forge.blade.compiled.source import CompiledSource
from forge.blade.env import Env
from forge.blade.info import EnvInfo
from forge.blade.world import World
from forge.core.errors import InputError
from forge.core.seeds import generator
from forge.trinity.config import Config
from forge.trinity.task import environments
from forge.trinity.task.basis import with_basis
from forge.trinity.task.device_compiled import DeviceCompiledWorlds, DeviceEpisodicWorlds
from forge.trinity.task.device_world import DeviceWorld
from forge.trinity.task.host_view import HostView
from forge.trinity.task.spec import Spec
from forge.trinity.task.specifying import spec_of

_FUNCTION = EnvInfo({"": (Discrete(1), Discrete(1))})
"""A function of the rows has one agent, which sees nothing and chooses nothing."""


@dataclass(eq=False)
class Task(Spec):
    """A `Spec` that can make worlds. Code that makes none should take only a `Spec`."""

    source: Source | CompiledSource | None = None
    """What makes the environment, unless that is the survival world or a function."""

    @classmethod
    def of(cls, config: Config) -> Self:
        """The task that `config` names. One environment is made, to learn its spaces."""
        if config.TEST:
            environments.check_playable(config)
        if config.env.assign == "species":
            raise InputError(
                "This takes one population, and env.assign is species. Those are trained by "
                "forge.train and forge.resume."
            )
        if config.env.dimensions:
            return cls(**vars(spec_of(config, _FUNCTION)))
        if environments.is_survival(config):
            if config.env.kwargs:
                raise InputError("The survival world takes no env.kwargs. Use the section `world`.")
            book = environments.rulebook_of(config)
            info = environments.survival_info(config.world, book)
            return cls(**vars(spec_of(config.with_code(env=book), info)))
        config = with_basis(config)
        source = environments.source_of(config)
        state = source.state_space() if config.network.central_critic else None
        if source.info.species and not config.env.species:
            raise InputError(f"{config.env.id} has species, so env.assign must be species.")
        info = source.info.of_species(config.env.species) if config.env.species else source.info
        spec = spec_of(config, dataclasses.replace(info, state_space=state))
        if spec.basis.wrapper_statistics is None:  # Only the first task of a run measures them.
            trained, same_run = spec.wrapper_statistics, config.LOAD or config.BEST
            spec.basis.wrapper_statistics = source.statistics_for(spec.spaces, trained, same_run)
        source.wrapper_statistics = spec.wrapper_statistics
        return cls(**vars(spec), source=source)

    def make_env(self, worlds: range) -> Env:
        """Make an environment that uses NumPy arrays."""
        if self.source is not None and self.config.env.species:
            sharing = self.config.code.sharing
            playing = sharing.species if sharing else [self.config.env.species]
            shared = self.source.make_shared(worlds, self._seed(), playing, self._on_host)
            return shared.views[self.config.env.species]
        return self._on_host(self._make_env(worlds, "cpu"))

    def _on_host(self, env: Env) -> Env:
        return opened(lambda: HostView(env)) if self.info.on_device else env

    def make_device_env(self, worlds: range, device: torch.device) -> Any:
        """Make an environment that uses tensors on `device`."""
        env: Any = self._make_env(worlds, str(device))
        return env if self.info.on_device else self.moved(env, device)

    def moved(self, host: Any, device: torch.device) -> Any:
        """Return the survival world, or the worlds of a `CompiledEnv`, to be played on `device`."""
        if not self.info.compiled:
            return DeviceWorld(host, device)
        return (DeviceEpisodicWorlds if self.info.episodic else DeviceCompiledWorlds)(host, device)

    def _make_env(self, worlds: range, device: str) -> Env:
        seed, held_out = self.config.run.seed, self.config.TEST
        if self.source is None:
            make, maps = environments.world_maker(self.config.code.env), self.config.code.maps
            return make(self.config.world, worlds, seed, held_out=held_out, maps=maps)
        return self.source.make(self.spaces, worlds, self._seed(), device)

    def _seed(self) -> int:
        purpose = "held-out environment" if self.config.TEST else "environment"
        return int(generator(self.config.run.seed, purpose).integers(2**31))

    @property
    def vectorised(self) -> bool:
        """Whether all the worlds are stepped in one call, so that more of them cost little."""
        return self.source is not None and self.source.has_vector_form()

    @property
    def seeds_each_world(self) -> bool:
        """Whether an episode in one world can be given a seed of its own."""
        return self.source is not None and self.source.seeds_each_world()

    @property
    def has_a_copy_per_world(self) -> bool:
        """Whether each world is a separate object of the user's."""
        return self.source is not None and self.source.has_a_copy_per_world()

    def one_world_at_a_time(self, trained: Config) -> bool:
        """Whether the run `trained` had one world in each process, as some environments need."""
        run = trained.run
        alone = run.worlds <= (1 if trained.backend == "inline" else run.workers)
        return alone and self.has_a_copy_per_world

    def check_changes(self, changes: Mapping[str, Any]) -> None:
        """Refuse changes to `env.kwargs` that running worlds could not take."""
        if self.source is not None:
            self.source.check_changes(changes)

    @property
    def env_module(self) -> str:
        """The module that holds the environment's code."""
        if self.config.env.id.lower().startswith(ENVPOOL):
            return "envpool"
        if self.source is not None:
            return self.source.module
        return self.config.env.id.rpartition(":")[0] or World.__module__
