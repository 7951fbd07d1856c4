"""`CompiledEnv`, the class that a user subclasses. By itself it is plain Python."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np

from forge.blade.compiled.records import AGENTS, Record, visible_names, world_dtype
from forge.core.errors import InputError, brief, unknown

_LAYOUT = ("fields", "agent_fields", "seats", "species")
_RECORD, _SEALED = "_forge_record", "_forge_sealed"


class CompiledEnv:
    """The base class of environments that you write in plain Python, and that Forge compiles.

    Write it for one copy of the environment, and give the class to `forge.train` as `env=`. Forge
    plays many copies at once. A subclass declares `observation_space`, `action_space` and its
    state, as `fields`. Each field is then an attribute of `self`. It has these methods:

    - `reset(self, rng)` starts an episode. Fields start as zeros, and keep their values from one
      episode to the next unless it sets them.
    - `observe(self, out)` writes the observation into `out`, which starts as zeros.
    - `step(self, action, rng)` plays one time step, and returns `(reward, terminated)`.

    With `seats` or `species` it has several agents. Then the methods are `observe(self, seat,
    out)` and `step(self, actions, rng)`, which sets `self.agents[seat].reward`, and returns true
    to end the episode for all. Each agent also has `alive`, `seat` and `age`, to read. Its age
    counts its actions, the one in this step included.

    These methods are optional:

    - `mask(self, out)` or `mask(self, seat, out)` clears the flags of the illegal choices.
    - `state(self, out)`, with a `state_space`, describes the whole world to a central critic.
    - `spawn(self, seat, rng)` sets up a newborn, whose fields are zeros, in a world with `births`.
    - `stats(self)` returns a dict of numbers for the log's `updates`.
    - `draw(self)` returns `[rows, columns, 3]` bytes for replays. It is never compiled.

    `__init__` is plain Python, and is given `env.kwargs`. It may set any of the attributes below.
    Whatever else it sets is read-only in the other methods. An instance is an ordinary object:
    calling its methods runs them uncompiled, on fields that you can read and set.
    """

    observation_space: Any
    """One agent's observation space, or a dict of them by species."""
    action_space: Any
    """One agent's action space, or a dict of them by species."""
    state_space: Any
    """Optional: the space of what `state` writes, for a central critic."""
    fields: dict[str, Any] = {}  # noqa: RUF012
    """A world's state, by name: `float`, `int`, `bool`, a NumPy type, or `(type, shape)`."""
    agent_fields: dict[str, Any] = {}  # noqa: RUF012
    """The state of each of `self.agents`, declared like `fields`."""
    seats: int | None = None
    """How many agents there are, if they are all of one kind."""
    species: Mapping[str, int] = {}
    """How many seats each species has, in the order of the seats."""
    max_ticks: int | None = None
    """An episode is truncated after this many ticks. With `births`, each life is."""
    births: int | Mapping[str, int] = 0
    """If not 0, the world has no episodes, and up to this many of a species are born in a tick."""
    scored_by: str = "return"
    """Whether the score is a life's `"return"` or its `"lifetime"`."""
    death_causes: Sequence[str] = ()
    """The names of the causes that `kill` takes by number."""
    logged: Sequence[str] = ()
    """The fields whose value at the end of a life becomes a column of the log's `lives`."""
    scripted_agents: Mapping[str, Any] = {}
    """By name, functions from `(observations, rng)` to an action for each row."""
    frames_per_second: float | None = None
    """The speed at which a clip shows the pictures from `draw`."""

    def kill(self, seat: int, cause: int = 0) -> None:
        """End an agent's life in this tick. It still gets this tick's reward.

        Args:
            seat: The agent's seat. Nothing happens if nobody is alive in it.
            cause: An index into `death_causes`.
        """
        if not 0 <= cause < max(len(self.death_causes), 1):
            raise IndexError("the cause of a death must be an index into death_causes")
        agent = self.agents[seat]
        if agent.alive:
            agent._alive, agent._cause = False, cause

    def __getattr__(self, name: str) -> Any:
        if name == AGENTS or name in self.fields:
            return record_of(self)[name]
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(str(unknown("attribute", name, attribute_names(self))))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == AGENTS:
            raise InputError("Forge supplies `agents`. Declare `seats` and `agent_fields` instead.")
        if name in self.fields:
            record_of(self)[name] = value
        elif _SEALED in vars(self):
            raise InputError(not_a_field(name, attribute_names(self), list(self.fields)))
        else:
            vars(self)[name] = value
            if name in _LAYOUT and _RECORD in vars(self):  # `__init__` has used a field already.
                _carry_over(vars(self).pop(_RECORD)._data, record_of(self)._data)
            elif name == "fields" and isinstance(value, Mapping) and vars(self).keys() & value:
                record_of(self)


def playing(env: CompiledEnv, data: np.ndarray) -> CompiledEnv:
    """Return a copy of `env` whose fields are the record `data`, and that can set nothing else."""
    world = copy.copy(env)
    vars(world).update({_RECORD: Record(data), _SEALED: True})
    for name, value in vars(env).items():  # As after `self.move = self.walk` in `__init__`
        if isinstance(value, MethodType) and value.__self__ is env:
            vars(world)[name] = MethodType(value.__func__, world)
    return world


def seats_by_species(env: CompiledEnv) -> dict[str, range]:
    """Return the seats of each species. Without `species` there is one, which is called `agent`."""
    counts = env.species or {"agent": 1 if env.seats is None else env.seats}
    if not isinstance(counts, Mapping) or not all(
        isinstance(name, str) and isinstance(count, numbers.Integral) and count > 0
        for name, count in counts.items()
    ):
        raise InputError(
            "`seats` must be a positive whole number, and `species` a dict of names and such "
            f"numbers, but this class has {brief(env.species or env.seats)}."
        )
    ends = np.cumsum([0, *counts.values()]).tolist()
    if env.seats not in (None, ends[-1]):
        raise InputError(f"`seats` is {env.seats}, but the `species` have {ends[-1]} in all.")
    return {name: range(*ends[index : index + 2]) for index, name in enumerate(counts)}


def has_several_agents(env: CompiledEnv) -> bool:
    """Whether its methods take `seat` and `actions`, even if there is only one seat."""
    return bool(env.species) or env.seats is not None


def agent_names(env: CompiledEnv) -> list[str]:
    """Return each seat's name, as PettingZoo would have it: `adversary_0`, ..., `agent_0`."""
    return [f"{name}_{i}" for name, own in seats_by_species(env).items() for i in range(len(own))]


def record_of(env: CompiledEnv) -> Record:
    """Return the record that holds an instance's fields. It is made when first needed."""
    own = vars(env)
    if _RECORD not in own:
        seats = sum(map(len, seats_by_species(env).values()))
        data = np.zeros((), world_dtype(env.fields, env.agent_fields, seats))
        for name in (name for name in env.fields if hasattr(type(env), name)):
            raise InputError(f"{name!r} is both a field and an attribute of the class. Rename one.")
        data[AGENTS]["_seat"], data[AGENTS]["_alive"] = range(seats), not env.births
        own[_RECORD] = Record(data)
        for name in own.keys() & env.fields:  # `__init__` set it before it declared the fields.
            own[_RECORD][name] = own.pop(name)
    return own[_RECORD]


def _carry_over(old: np.ndarray, new: np.ndarray) -> None:
    for name in set(visible_names(old.dtype)) & set(new.dtype.names or ()):
        if old.dtype[name] == new.dtype[name]:
            new[name] = old[name]


def attribute_names(env: CompiledEnv) -> list[str]:
    return [name for name in (*env.fields, AGENTS, *dir(env)) if not name.startswith("_")]


def not_a_field(name: str, attributes: Sequence[str], fields: Sequence[str]) -> str:
    """Return the message for an assignment to `self.name`."""
    if name in attributes:
        return f"self.{name} is read-only. Whatever changes during play must be in `fields`."
    nearest = f" {unknown('field', name, fields)}" if fields else ""
    return f"self.{name} must be declared in `fields`.{nearest}"
