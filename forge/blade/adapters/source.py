"""What kind of environment the user gave, and how to make a batch of worlds from it."""

import copy
import functools
import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from forge.blade.adapters import normalising
from forge.blade.adapters.batched.maker import BatchMaker
from forge.blade.adapters.batched.modes import vector_adapter
from forge.blade.adapters.batched.pool import is_pool
from forge.blade.adapters.batched.vector import Vector, batch_seed
from forge.blade.adapters.conventions import STANDARD, Conventions
from forge.blade.adapters.first_look import info_of_batch, info_of_env, info_of_game
from forge.blade.adapters.games import Games
from forge.blade.adapters.global_state import no_state, space_of_state
from forge.blade.adapters.joint import JointGame, holds_several_agents
from forge.blade.adapters.lifecycle import close, closed_on_failure, explained, no_exit, opened
from forge.blade.adapters.mask_methods import MaskedGame, MaskMethod, mask_method
from forge.blade.adapters.shared import SharedWorlds
from forge.blade.adapters.solos import Solo, Solos, as_made
from forge.blade.adapters.spaces import Spaces
from forge.blade.adapters.species import Grouping, Patterns
from forge.blade.adapters.stats import has_stats
from forge.blade.adapters.turns import InTurns, Turns
from forge.blade.adapters.wrappers import scripts_of
from forge.blade.env import Env
from forge.blade.info import script_names
from forge.core.errors import InputError, brief
from forge.core.signatures import parameters_of

_OF_COPIES = (SyncVectorEnv, AsyncVectorEnv)


class UnknownKindError(InputError):
    """A maker has returned an object of the class `kind`, which no adapter plays."""

    def __init__(self, problem: str, kind: type = object) -> None:
        super().__init__(problem)
        self.kind = kind


class Source:
    """`maker` is a Gymnasium id, or makes a Gymnasium, PettingZoo or Forge environment.

    One that takes `worlds` makes a Forge `Env`, and is also given `seed`, and `device` if it has
    tensors. One that takes `num_envs` may make a vector environment. Building a `Source` makes one
    environment, to learn its `info`. With `patterns`, agents with names are grouped into species.
    """

    def __init__(
        self,
        maker: str | Callable[..., Any],
        kwargs: Mapping[str, Any],
        seats: int | None = None,
        vector: bool = True,
        patterns: Patterns | None = None,
        conventions: Conventions = STANDARD,
    ) -> None:
        self._maker, self._kwargs, self._seats, self._patterns = maker, kwargs, seats, patterns
        self._conventions, self._joint = conventions, False
        self.wrapper_statistics: normalising.Statistics = {}
        """What the normalising wrappers of each environment that it makes are fixed at."""
        self._native = "worlds" in parameters_of(maker)
        self._vector = vector and isinstance(maker, str)
        if isinstance(maker, str) and maker.startswith("forge/"):
            importlib.import_module("forge.blade.export")
        self._batches, self._batched = BatchMaker(maker, kwargs, self._call), False
        with closed_on_failure(), no_exit():
            if self._native:
                env = self._call(worlds=range(1), seed=0, **self._place("cpu"))
            else:
                env, self._batched = self._batches.first()
            self._learn_from(env)
        close(env)

    def _learn_from(self, env: Any) -> None:
        self.module = _module_of(env)
        self._of_copies = self._batched and isinstance(env.unwrapped, _OF_COPIES)
        self._gymnasium = isinstance(env, gymnasium.Env | VectorEnv)
        adapts = self._gymnasium and self._conventions.fixes_wrappers
        self._wrappers = normalising.running_statistics(env) if adapts else {}
        self._has_mask_method = self._masks_of(env) is not None
        if self._native or self._batched:
            self.info = info_of_env(env) if self._native else info_of_batch(env, self._conventions)
            return
        if self._gymnasium and not isinstance(env, VectorEnv):
            with explained("start"):
                self._joint = holds_several_agents(env, self._masks_of(env))
        game = self._as_game(env)
        one_seat = isinstance(game, Solo) and self._conventions.one_seat_for_one_agent
        seats = None if one_seat else self._seats
        self.info = info_of_game(game, seats, self._patterns, self._conventions)

    def statistics_for(
        self, spaces: Spaces, trained: normalising.Statistics, same_run: bool
    ) -> normalising.Statistics:
        """For its normalising wrappers: those that weights were `trained` with, or new ones."""
        if same_run:
            normalising.check_has_wrappers(self._wrappers, trained)
        kept = {
            key: trained[key]
            for key, own in self._wrappers.items()
            if key in trained and trained[key]["var"].size == np.size(own.var)
        }
        if kept.keys() == self._wrappers.keys():
            return kept
        adapter: Any = self.make(spaces, range(1), 0)
        try:
            with no_exit():
                env = adapter.env if isinstance(adapter, Vector) else as_made(adapter.game(0))
                return normalising.measure(adapter, env, spaces) | kept
        finally:
            close(adapter)

    def make_shared(
        self, worlds: range, seed: int, playing: Sequence[str], wrap: Callable[[Env], Env]
    ) -> SharedWorlds:
        """Worlds for all of `info.species`.

        Args:
            worlds: Their numbers in the run.
            seed: The run's seed for its environment.
            playing: The species that learn or are scored in them. An episode ends with those.
            wrap: What a Forge `Env` is first passed through.
        """
        species = self.info.species
        spaces = {
            k: Spaces.of(own.agents.values(), self._conventions) for k, own in species.items()
        }
        first = next(iter(spaces.values()))
        if self._native:
            return SharedWorlds(wrap(self.make(first, worlds, seed)), species, spaces)
        names, seats = list(self.info.agents), sum(len(own.seats) for own in species.values())
        groups = {k: (spaces[k], list(own.agents), own.seats) for k, own in species.items()}
        games = (Turns if self.info.turn_based else Games)(
            self._game,
            first,
            worlds,
            seats,
            names,
            seed,
            groups,
            Grouping(names, self._patterns or {}),
        )
        games.ends_with = playing if len(playing) < len(species) else ()
        return SharedWorlds(games, species, spaces)

    def make(self, spaces: Spaces, worlds: range, seed: int, device: str = "cpu") -> Env:
        """`device` is for an `Env` that is `on_device`."""
        if self._native:
            place = self._place(device) if self.info.on_device else {}
            env = self._call(worlds=worlds, seed=seed, **place)
            if list(env.worlds) != list(worlds):
                close(env)
                raise InputError(
                    f"The maker was asked for the worlds {worlds}, and its Env has {env.worlds}. "
                    "It must make a new one at each call, with the `worlds` given."
                )
            return env
        if self._batched:
            batch = self._batches(len(worlds), batch_seed(seed, worlds, 0))
            return vector_adapter(batch, self._batches, spaces, worlds, seed)
        if self._vector and (batch := self._vector_form(len(worlds))):
            return Vector(batch, self._vector_form, spaces, worlds, seed)
        solo = self._gymnasium and not self._joint
        kind = Solos if solo else Turns if self.info.turn_based else Games
        return kind(self._game, spaces, worlds, self.info.seats, list(self.info.agents), seed)

    def check_changes(self, changes: Mapping[str, Any]) -> None:
        """Refuse keyword arguments that a world could not be made anew with, between episodes."""
        if self._native:
            raise InputError(
                "env.kwargs cannot change during this run, as a Forge Env plays all its worlds in "
                "one object, which is never reset."
            )
        rest = self._seats, self._vector, self._patterns, self._conventions
        changed = Source(self._maker, {**self._kwargs, **changes}, *rest)
        cast = operator.attrgetter("agents", "species", "seats")
        if cast(changed.info) != cast(self.info):
            raise InputError(
                f"With env.kwargs {brief(dict(changes))} the environment has other spaces or "
                "agents, which cannot change during a run."
            )
        if self.has_vector_form() and not changed.has_vector_form():
            raise InputError(
                f"The environment's vector form cannot be made with {brief(dict(changes))}. Set "
                "env.vector=false."
            )

    def state_space(self) -> Any:
        """It makes an environment, to ask it."""
        if self._gymnasium and not self._joint:
            raise no_state("this is a Gymnasium environment")
        env = self._call(worlds=range(1), seed=0) if self._native else self._game()
        try:
            with no_exit():
                env.reset(**({} if self._native else {"seed": 0}))
                return space_of_state(as_made(env), by_world=self._native)
        finally:
            close(env)

    def seeds_each_world(self) -> bool:
        return self.has_a_copy_per_world() and not self._batched

    def has_a_copy_per_world(self) -> bool:
        return not (self._native or self.has_vector_form())

    def has_vector_form(self) -> bool:
        """Whether one object plays all the worlds, and holds no copy for each."""
        if self._batched:
            return not self._of_copies
        batch = self._vector and self._vector_form(1)
        close(batch)
        return bool(batch)

    def _place(self, device: str) -> dict[str, str]:
        free = "device" in parameters_of(self._maker) and "device" not in self._kwargs
        return {"device": device} if free else {}

    def _game(self, changes: Mapping[str, Any] | None = None) -> Any:
        return self._as_game(self._call(changes))

    def _as_game(self, env: Any) -> Any:
        masks = self._masks_of(env)
        if isinstance(env, gymnasium.Env) and not isinstance(env, VectorEnv):
            return (JointGame if self._joint else Solo)(env, masks)
        if hasattr(env, "agent_iter"):
            return InTurns(env, masks)
        if problem := _why_not_parallel(env):
            close(env)
            raise UnknownKindError(problem, type(env))
        return MaskedGame(env, masks) if masks else env

    def _masks_of(self, env: Any) -> MaskMethod | None:
        return mask_method(env) if self._conventions.all_masks else None

    def _call(self, changes: Mapping[str, Any] | None = None, /, **extra: Any) -> Any:
        maker, kwargs = self._maker, {**self._kwargs, **(changes or {})}
        make = functools.partial(gymnasium.make, maker) if isinstance(maker, str) else maker
        with explained("be made"):
            env = opened(lambda: make(**extra, **copy.deepcopy(kwargs)))
        normalising.fix_statistics(env, self.wrapper_statistics)
        return env

    def _vector_form(
        self, worlds: int, seed: int = 0, changes: Mapping[str, Any] | None = None
    ) -> Any:
        """Gymnasium's own for the id, or `None` if it would not play as the single form does."""
        spec = gymnasium.registry.get(str(self._maker).rpartition(":")[2])
        if spec is None or spec.vector_entry_point is None or spec.additional_wrappers:
            return None
        if self._joint or self._wrappers:
            return None
        kwargs = copy.deepcopy({**self._kwargs, **(changes or {})})
        try:
            batch = opened(lambda: gymnasium.make_vec(spec, worlds, "vector_entry_point", **kwargs))
        except TypeError:  # It takes other arguments than the single form.
            return None
        own = batch.single_observation_space, batch.single_action_space
        resets_next = batch.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP
        has_masks = not self._has_mask_method or mask_method(batch) is not None
        has_scripts = script_names(scripts_of(batch)) == self.info.scripts
        has_all = has_masks and has_scripts and (has_stats(batch) or not self.info.has_stats)
        if resets_next and has_all and [own] == list(self.info.agents.values()):
            return batch
        close(batch)
        return None


def _module_of(env: Any) -> str:
    """Of the class inside all wrappers."""
    core = getattr(env, "unwrapped", env)
    if isinstance(core, SyncVectorEnv):
        core = core.envs[0].unwrapped
    elif isinstance(core, AsyncVectorEnv):
        entry_point = getattr(core.get_attr("spec")[0], "entry_point", None)
        if isinstance(entry_point, str):
            return entry_point.partition(":")[0]
    return "envpool" if isinstance(env, VectorEnv) and is_pool(env) else type(core).__module__


def _why_not_parallel(env: Any) -> str | None:
    if isinstance(env, VectorEnv):
        return (
            f"The environment's maker returned a vector environment, {type(env).__name__}. Such a "
            "maker must take `num_envs`, which Forge sets from run.worlds, and not env.kwargs."
        )
    if all(callable(getattr(env, name, None)) for name in ("step", "observation_space")):
        return None
    old_gym = hasattr(env, "step") and hasattr(env, "observation_space")
    return (
        f"The environment's maker returned {type(env).__name__}. It must return one Gymnasium or "
        "PettingZoo environment or a CompiledEnv, or take `num_envs` and return a Gymnasium vector "
        "environment, or take `worlds` and `seed` and return a Forge Env."
        + old_gym
        * " One that was written for the old Gym API must subclass gymnasium.Env."
    )
