"""Spec: plain data on what is played, and on the kind of network that plays it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import nn

from forge.blade.adapters import Spaces
from forge.blade.adapters.conventions import READING
from forge.blade.adapters.description import describe
from forge.blade.adapters.global_state import GlobalState
from forge.blade.adapters.normalising import Statistics
from forge.blade.env import Observations
from forge.blade.info import EnvInfo
from forge.blade.world.additions import NOTHING
from forge.blade.world.world import empty_observations
from forge.trinity.config import Config
from forge.trinity.config.training import STOCK_LOSS
from forge.trinity.learners import TD3, Learner
from forge.trinity.learners.ppo import PPO, PolicyGradient
from forge.trinity.loss import ppo_loss
from forge.trinity.networks.ann import ANN
from forge.trinity.networks.genome import GenomeNetwork
from forge.trinity.task.basis import Basis


def has_own_loss(config: Config) -> bool:
    return not config.TEST and config.algo.loss != STOCK_LOSS


@dataclass(eq=False)
class Spec:
    """Describes a task. It can be read from a checkpoint, whereas a `Task` also makes worlds."""

    config: Config
    info: EnvInfo
    """What the environment says of itself: its agents, its seats and how it is scored."""
    spaces: Spaces
    """The observation and action spaces of the one network that all those agents share."""
    global_state: GlobalState | None
    """What a central critic sees."""
    network: Callable[..., nn.Module] | None
    """The user's network or `ANN`. It is `None` for the default that is chosen from the spaces."""
    normalised: Mapping[str, int]
    """The observations that are standardised, and how many numbers each has."""
    scales_rewards: bool
    learner: type[Learner] | None
    """The Learner class that the members use, if any. It may also choose their actions."""

    @property
    def agents(self) -> Mapping[Any, tuple[Any, Any]]:
        return self.info.agents

    @property
    def seats(self) -> int:
        return self.info.seats

    @property
    def workers_per_member(self) -> float:
        """Members take the seats in turn, so with few seats none plays on all the workers."""
        run = self.config.run
        return max(min(run.workers, run.worlds * self.seats / self.config.NPOP), 1)

    @property
    def basis(self) -> Basis:
        return self.config.code.basis

    @property
    def other_species(self) -> list[str]:
        """The names of the species that share the environment with this one."""
        return [name for name in self.info.species if name != self.config.env.species]

    def among_script(self, script: str) -> Self:
        """A copy in which that scripted agent plays all the other species."""
        basis = dataclasses.replace(self.basis, others=dict.fromkeys(self.other_species, script))
        return dataclasses.replace(self, config=self.config.with_code(basis=basis))

    @property
    def dtype(self) -> type[np.floating[Any]]:
        """The type of the population's tensor. A function is optimised in double precision."""
        return np.float64 if self.config.env.dimensions else np.float32

    @property
    def uses_ann(self) -> bool:
        return isinstance(self.network, type) and issubclass(self.network, ANN)

    @property
    def has_own_network(self) -> bool:
        return self.network not in (None, ANN, GenomeNetwork)

    @property
    def has_genomes(self) -> bool:
        """Whether each row is a genome, which describes a network's structure too."""
        return self.network is GenomeNetwork

    @property
    def compilable(self) -> bool:
        """Whether the kernels that are written for `ANN` can act with the network."""
        if self.learner and (self.learner.overrides("setup") or self.has_own_actions):
            return False
        return self.network is ANN

    @property
    def learner_name(self) -> str | None:
        return self.config.recorded_name("algo") if self.learner else None

    @functools.cached_property
    def shares_critics(self) -> bool:
        """Whether the members are a search's actors, which all learn from one TD3's critics."""
        is_td3 = self.learner is not None and issubclass(self.learner, TD3)
        return is_td3 and self.config.learns_in_a_search

    @property
    def acts_greedily(self) -> bool:
        """Whether the members always take their likeliest actions, in training and afterwards."""
        if self.shares_critics or (self.has_genomes and not self.config.neat.sample):
            return True
        return self.config.network.greedy or (self.config.algo.greedy and not self.learner)

    @property
    def has_own_learner(self) -> bool:
        """Whether each member holds its learner, which may have weights and state of its own."""
        return self.learner not in (None, PPO, PolicyGradient)

    @property
    def has_own_actions(self) -> bool:
        return self.learner is not None and self.learner.overrides("act")

    @property
    def learns_in_torch(self) -> bool:
        """Whether each member's learner runs in torch. If not, one compiled call serves all."""
        if self.learner is None or self.config.TEST:
            return False
        is_ppo = self.learner.loss is ppo_loss and not hasattr(self.learner, "bonus")
        changes = any(map(self.learner.overrides, ("setup", "act", "learn")))
        return has_own_loss(self.config) or changes or not is_ppo

    @property
    def masked(self) -> frozenset[bool]:
        """Whether observations are known to come with an action mask, without one, or both."""
        return self.basis.masked | ({True} if self.info.masked else set())

    @property
    def wrapper_statistics(self) -> Statistics:
        """The statistics at which the environment's normalising wrappers are fixed."""
        if self.basis.wrapper_statistics is not None:
            return self.basis.wrapper_statistics
        return self.basis.trained.get("task", {}).get("wrappers", {})

    @property
    def all_spaces(self) -> list[Spaces]:
        """The agents' spaces, and those of a central critic's state."""
        return [self.spaces, *([self.global_state.spaces] if self.global_state else [])]

    @functools.cached_property
    def channel_columns(self) -> list[np.ndarray]:
        """For each standardised image, its `[channels, pixels]` columns in a member's moments."""
        found, first = [], 0
        for name, width in self.normalised.items():
            spaces = next(own for own in self.all_spaces if name in own.leaves)
            if image := spaces.images.get(name):
                columns = first + np.arange(width).reshape(spaces.leaves[name].shape)
                found.append(image.by_channel(columns))
            first += width
        return found

    @functools.cached_property
    def narrowed(self) -> list[str]:
        """The observations that come in float64, and that no normaliser turns into float32."""
        return [
            name
            for spaces in self.all_spaces
            for name, kind in spaces.stored_types.items()
            if kind is np.float64 and name not in self.normalised
        ]

    def blank(self, rows: int) -> Observations:
        """Observations of the types that the environment gives, in which all actions are legal."""
        seen = (
            empty_observations(self.info.rules, rows, self.info.additions)
            if self.info.rules
            else self.spaces.empty(rows)
        )
        if self.info.mask_leaf:
            seen[self.info.mask_leaf[0]][:] = True
        return seen | self.global_state.blank(rows) if self.global_state else seen

    def prepared(self, config: Config) -> Config:
        """`config` with what has been read from files for this spec, so that none is read again."""
        return dataclasses.replace(config, code=self.config.code)

    def describe(self) -> dict[str, Any]:
        """What a checkpoint stores. `described_spec` reads it back."""
        kinds: list[tuple[Any, Any]] = []
        for own in self.agents.values():
            if own not in kinds:
                kinds.append(own)
        additions = self.info.additions
        return {
            "spaces": [[describe(space) for space in own] for own in kinds],
            "agents": {str(name): kinds.index(own) for name, own in self.agents.items()},
            "world": self.info.rules and vars(self.info.rules),
            "reading": READING,
            "conventions": self.spaces.conventions.departures(),
            **({} if additions == NOTHING else {"additions": additions.stored()}),
            **({"wrappers": self.wrapper_statistics} if self.wrapper_statistics else {}),
            **({"own_learner": True} if self.has_own_learner else {}),
            **({"genomes": True} if self.has_genomes else {}),
            **({"turn_based": True} if self.info.turn_based else {}),
            **({"state": describe(self.info.state_space)} if self.global_state else {}),
        }
