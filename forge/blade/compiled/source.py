"""The `Source` of a `CompiledEnv`: what it says of itself, and the making of its worlds."""

import copy
import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium import Space

from forge.blade.adapters import normalising
from forge.blade.adapters.conventions import STANDARD, Conventions
from forge.blade.adapters.global_state import no_state
from forge.blade.adapters.lifecycle import explained, no_exit
from forge.blade.adapters.shared import SharedWorlds
from forge.blade.adapters.spaces import Spaces
from forge.blade.adapters.species import Grouping, Patterns, declared_for
from forge.blade.adapters.stats import has_stats
from forge.blade.compiled.arrays import Seating
from forge.blade.compiled.env import (
    CompiledEnv,
    agent_names,
    has_several_agents,
    record_of,
    seats_by_species,
)
from forge.blade.compiled.forms import spaces_by_seat
from forge.blade.compiled.records import visible_names
from forge.blade.compiled.rules import methods_of
from forge.blade.compiled.worlds import EpisodicWorlds, make_worlds
from forge.blade.env import Env
from forge.blade.info import EnvInfo, Species
from forge.core.errors import InputError, brief, unknown

_RENDER_MODE = "render_mode"


def is_compiled(maker: Any) -> bool:
    """Whether `maker` is a subclass of `CompiledEnv`, perhaps with some arguments bound."""
    while isinstance(maker, functools.partial):
        maker = maker.func
    return isinstance(maker, type) and issubclass(maker, CompiledEnv)


class CompiledSource:
    """Does for a `CompiledEnv` what `Source` does for other environments.

    Args:
        maker: Its class, or a function that returns an instance.
        kwargs: The maker's keyword arguments.
        compiled: Whether to compile its methods, or to call them as Python.
        patterns: With any, even empty ones, agents are grouped into species by their names.
        conventions: How its spaces are read.
    """

    def __init__(
        self,
        maker: Callable[..., CompiledEnv],
        kwargs: Mapping[str, Any],
        compiled: bool = True,
        patterns: Patterns | None = None,
        conventions: Conventions = STANDARD,
    ) -> None:
        self._maker, self._kwargs, self._compiled = maker, kwargs, compiled
        self._patterns, self._conventions = patterns, conventions
        self.wrapper_statistics: normalising.Statistics = {}
        self.env = self._instance({})
        self.module, self.info = type(self.env).__module__, _info_of(self.env, patterns)

    def _instance(self, changes: Mapping[str, Any]) -> CompiledEnv:
        kwargs = copy.deepcopy({**self._kwargs, **changes})
        if (known := _keywords(self._maker)) is not None:
            if _RENDER_MODE not in known:  # Clips ask for it, and `draw` needs no such argument.
                kwargs.pop(_RENDER_MODE, None)
            for name in (name for name in kwargs if name not in known):
                if not known:
                    raise InputError(f"This environment takes no env.kwargs, so not {name!r}.")
                raise unknown("keyword in env.kwargs", name, known)
        with explained("be made"), no_exit():
            return self._maker(**kwargs)

    def statistics_for(
        self, spaces: Spaces, trained: normalising.Statistics, same_run: bool
    ) -> normalising.Statistics:
        """It has no wrappers that normalise."""
        if same_run:
            normalising.check_has_wrappers({}, trained)
        return {}

    def make(self, spaces: Spaces, worlds: range, seed: int, device: str = "cpu") -> Any:
        return self._make(worlds, seed, {"": (spaces, range(self.info.seats))})

    def make_shared(
        self, worlds: range, seed: int, playing: Sequence[str], wrap: Callable[[Env], Env]
    ) -> SharedWorlds:
        """Worlds for all of `info.species`. An episode ends with the species that are `playing`."""
        species = self.info.species
        spaces = {
            k: Spaces.of(own.agents.values(), self._conventions) for k, own in species.items()
        }
        env = self._make(worlds, seed, {k: (spaces[k], own.seats) for k, own in species.items()})
        if isinstance(env, EpisodicWorlds):
            env.end_with(playing)
        return SharedWorlds(env, species, spaces)

    def _make(self, worlds: range, seed: int, seating: Seating) -> Any:
        return make_worlds(self._instance, worlds, seed, self._compiled, seating)

    def check_changes(self, changes: Mapping[str, Any]) -> None:
        """Refuse keyword arguments that running worlds could not take."""
        changed = self._instance(changes)
        if _fixed(changed) != _fixed(self.env) or _info_of(changed, self._patterns) != self.info:
            raise InputError(
                f"With env.kwargs {brief(dict(changes))} the environment has other spaces, agents "
                "or fields, which cannot change during a run."
            )
        # A second instance shows which fields `__init__` fills at random, whatever it is given.
        first, again, now = (
            record_of(own)._data for own in (self.env, self._instance({}), changed)
        )
        for name in visible_names(first.dtype):
            if first[name].tobytes() == again[name].tobytes() != now[name].tobytes():
                raise InputError(
                    f"Running worlds would not see env.kwargs {brief(dict(changes))} in the field "
                    f"{name!r}, since `__init__` sets it. Set the field in `reset` instead."
                )

    def why_not_on_gpu(self, spaces: Spaces) -> str | None:
        if not self._compiled:
            return "env.compiled is false"
        return self.make(spaces, range(1), 0).lessons.configured.entry.obstacle

    def state_space(self) -> Any:
        if "state" not in methods_of(self.env):
            raise no_state("a CompiledEnv needs a `state_space` and a method `state(self, out)`")
        return self.env.state_space

    def seeds_each_world(self) -> bool:
        return self.info.episodic

    def has_a_copy_per_world(self) -> bool:
        return False

    def has_vector_form(self) -> bool:
        return self.info.episodic


def _keywords(maker: Any) -> list[str] | None:
    """Return the keywords that a class takes, or `None` if that cannot be told."""
    while isinstance(maker, functools.partial):
        maker = maker.func
    if not isinstance(maker, type):
        return None
    names: list[str] = []
    for base in (base for base in maker.__mro__[:-1] if "__init__" in vars(base)):
        _, *own = inspect.signature(vars(base)["__init__"]).parameters.values()
        names += [p.name for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if all(p.kind is not p.VAR_KEYWORD for p in own):  # It passes none on to its bases.
            return names
    return None if maker.__init__ is not object.__init__ else []  # type: ignore[misc]


def _fixed(env: CompiledEnv) -> Any:
    spaces = getattr(env, "state_space", None)
    return record_of(env)._data.dtype, spaces, env.births, tuple(env.logged), methods_of(env).keys()


def _info_of(env: CompiledEnv, patterns: Patterns | None) -> EnvInfo:
    spaces, names, methods = spaces_by_seat(env), agent_names(env), methods_of(env)
    _check_births(env)
    if "state" in methods and not isinstance(env.state_space, Space):
        raise InputError(f"state_space must be a Gymnasium space, not {brief(env.state_space)}.")
    seats: dict[str, list[int]] = {}
    if env.births:  # The agents are God's, so they have no names to group them by.
        seats = {name: list(own) for name, own in seats_by_species(env).items()}
        seats, names = seats if len(seats) > 1 else {}, [""] * len(names)
    elif patterns is not None:
        for seat, name in enumerate(map(Grouping(names, patterns), names)):
            seats.setdefault(name, []).append(seat)
    masked = "mask" in methods
    return dataclasses.replace(
        EnvInfo.of(env),
        agents=dict(zip(names, spaces, strict=True)),
        seats=len(names),
        episodic=not env.births,
        masked=masked,
        has_stats=has_stats(env),
        species={
            name: Species({names[seat]: spaces[seat] for seat in own}, own, masked)
            for name, own in seats.items()
        },
        random_cap=False,
        attacks=False,
        compiled=True,
    )


def _check_births(env: CompiledEnv) -> None:
    counts = [declared_for(env, "births", name) for name in seats_by_species(env)]
    whole = all(isinstance(count, numbers.Integral) and int(count) >= 0 for count in counts)
    if not whole or (env.births and not any(counts)):
        raise InputError(
            f"`births` must be a count, or a dict of counts by species, not {brief(env.births)}."
        )
    if env.births and not has_several_agents(env):
        raise InputError("A world with `births` must declare its `seats` or its `species`.")
