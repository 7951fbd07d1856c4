"""Every setting of a run. The defaults are the `classic` recipe's."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from forge.blade.world import WorldConfig
from forge.core.errors import InputError, unknown
from forge.core.imports import follow, name_of
from forge.core.settings import Section, field_types, setting
from forge.ethyr.workers import BACKENDS
from forge.trinity.evolution_config import ESConfig, GAConfig, PBTConfig, SelectionConfig
from forge.trinity.opponents_config import EvaluationConfig, OpponentsConfig

LIMITS = ("updates", "steps", "seconds")
SURVIVAL = "survival"
KWARGS = "env.kwargs"
ALGORITHMS = ("pg", "ppo", "es", "ga", "pbt", "selection")
NAMED_BY = {"env": "env.id", "network": "network.id", "algo": "algo.name"}
"""The setting that names each kind of the user's own code."""

# These say where a run is and how to open it. They are not part of the experiment, nor stored.
# A run from a stranger must not be able to name a cluster, which would be sent the user's token.
_LAUNCH_ONLY = ("MODELDIR", "LOAD", "BEST", "TEST", "run.ray_address")
_SHIPPED = ("mpe2.simple_spread_v4:parallel_env",)  # Recipes name these, so a run may too.


@dataclass(frozen=True)
class RunConfig(Section):
    section = "run"

    seed: int = setting(0, "Every random stream derives from it", low=0)
    worlds: int = setting(64, "Worlds in all, divided among the workers", low=1)
    workers: int = setting(2, "Workers", low=1, high=4096)
    backend: str = setting(
        "auto",
        "`auto` is `ray` with a `ray_address`, `inline` for one worker, and else `process`",
        choices=("auto", *BACKENDS),
    )
    staleness: int = setting(
        0, "`pg`, `ppo`: updates that a slow worker may fall behind; 0 waits for all", low=0
    )
    device: str = setting("cpu", "`cpu`, `cuda:N`, or `cuda` to deal workers over all GPUs")
    updates: int | None = setting(None, "Stop at this many updates in all", low=0)
    steps: int | None = setting(None, "Stop at this many agent-steps in all", low=0)
    seconds: float | None = setting(None, "Stop after this much training in one call", low=0)
    worker_timeout: float = setting(300.0, "Seconds of silence that mean a worker hangs", low=0.1)
    worker_restarts: int = setting(3, "Times that lost workers are replaced in one call", low=0)
    ray_address: str | None = setting(
        None, "The Ray cluster to join, as `HOST:PORT` or `auto`. It is not stored with the run"
    )


@dataclass(frozen=True)
class EnvConfig(Section):
    section = "env"

    id: str = setting(SURVIVAL, "`survival`, `gym:ID` or `module:callable`")
    kwargs: dict[str, Any] = setting({}, "Keyword arguments for it")  # noqa: RUF009
    vector: bool = setting(True, "Use a Gymnasium id's native vector form, if it has one")
    seats: int | None = setting(None, "PettingZoo: most agents in a world at once", low=1)
    assign: str = setting(
        "turn", "How agents get members; `own` is your function", choices=("turn", "team", "own")
    )
    normalize_observations: bool = setting(True, "Standardise each Box, except for `ANN`")
    normalize_rewards: bool = setting(True, "Scale rewards, except in the survival world")


@dataclass(frozen=True)
class NetworkConfig(Section):
    section = "network"

    id: str = setting("auto", "`auto` chooses from the spaces; `module:callable` is your own")
    recurrent: bool = setting(False, "`auto`: add a GRU")
    embedding: int = setting(32, "`ANN`: width of each input's code", low=1, high=4096)
    hidden: int = setting(64, "Width of the hidden layers", low=1, high=16384)
    compiled: bool = setting(True, "`ANN`: use the kernels, if widths are multiples of 32")
    weights: str = setting(
        "random", "What members start from; `own` is your `weights=`", choices=("random", "own")
    )


@dataclass(frozen=True)
class AlgoConfig(Section):
    section = "algo"

    name: str = setting("pg", f"`{'`, `'.join(ALGORITHMS)}`, or `module:Class`")
    horizon: int = setting(32, "Ticks in an update's rollout", low=1)
    discount: float = setting(0.99, "Discount per tick", low=0, high=1)
    value_weight: float = setting(0.25, "Weight of the value loss", low=0)
    entropy: float = setting(0.01, "Weight of the entropy bonus", low=0)
    sequence: int = setting(16, "Ticks that a recurrent network's gradient flows back", low=1)
    gae_lambda: float = setting(0.9, "`ppo`: decay of the advantage estimate", low=0, high=1)
    clip: float = setting(0.2, "`ppo`: how far a probability's ratio may move from 1", low=0)
    epochs: int = setting(1, "`ppo`: passes over each rollout", low=1)
    minibatches: int = setting(8, "`ppo`: optimiser steps in a pass", low=1, high=65536)
    episode_ticks: int = setting(1000, "`es`, `ga`: ticks after which an episode is cut", low=1)
    greedy: bool = setting(False, "`es`, `ga`: take the likeliest actions, and do not sample")

    def __post_init__(self) -> None:
        super().__post_init__()
        if ":" not in self.name:
            if (name := self.name.strip().lower()) not in ALGORITHMS:
                raise unknown("algo.name", self.name, ALGORITHMS)
            object.__setattr__(self, "name", name)


@dataclass(frozen=True)
class OptimConfig(Section):
    section = "optim"

    name: str = setting("adam", "`ManualAdam` or `ManualSGD`", choices=("adam", "sgd"))
    lr: float = setting(1e-3, "Learning rate", low=0, high=1e6)
    weight_decay: float = setting(
        1e-5, "Share of each weight added to its gradient", low=0, high=1e6
    )
    momentum: float = setting(0.9, "SGD's momentum, or Adam's first beta", low=0, high=0.9999)
    clip: float = setting(
        5.0, "Bound on each element of the averaged gradient", low=1e-9, high=1e30
    )
    anneal_updates: int = setting(
        0, "Updates over which the rate falls linearly; 0 is never", low=0
    )
    anneal_to: float = setting(0.1, "Share of the rate that is left after them", low=0, high=1)


@dataclass(frozen=True)
class CheckpointConfig(Section):
    section = "checkpoint"

    seconds: float = setting(10.0, "Time between writes of the checkpoints and the log", low=0)
    snapshots: int = setting(6, "Earlier checkpoints kept", low=1)
    smoothing: float = setting(
        0.9, "Share of its past that the smoothed score keeps", low=0, high=1
    )
    rollback: bool = setting(
        True, "Go back to the best after `reset_tol` updates without a new one"
    )
    reset_tol: int = setting(256, "Saver's `resetTol`", low=1)


@dataclass(frozen=True)
class Code:
    """The user's own objects. A run stores their names, and never the objects."""

    env: Callable[..., Any] | None = None
    network: Callable[..., Any] | None = None
    algo: type | None = None
    assign: Callable[[Any, int], int] | None = None
    weights: Any = None
    maps: tuple[Any, ...] = ()
    """What the files in `world.maps` hold, once the runner has read them for its workers."""
    vouched: frozenset[str] | None = None
    """The import paths that may be followed. `None` is all, for a config that the user wrote."""


@dataclass(frozen=True)
class Config(Section):
    """A section may be given as a mapping: `Config(NPOP=4, world={"combat": True})`."""

    NPOP: int = setting(8, "Members: rows of the parameter tensor", low=1)
    MODELDIR: str = setting("logs/default", "The run's folder")
    SHAREINIT: bool = setting(False, "Start all members from the same weights")
    LOAD: bool = setting(False, "Load the latest checkpoint")
    BEST: bool = setting(False, "Load the best checkpoint")
    TEST: bool = setting(False, "Play on held-out worlds, with no optimiser, and write nothing")

    run: RunConfig = field(default_factory=RunConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    world: WorldConfig = field(default_factory=WorldConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    es: ESConfig = field(default_factory=ESConfig)
    ga: GAConfig = field(default_factory=GAConfig)
    pbt: PBTConfig = field(default_factory=PBTConfig)
    selection: SelectionConfig = field(default_factory=SelectionConfig)
    opponents: OpponentsConfig = field(default_factory=OpponentsConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    code: Code = field(default=Code(), compare=False, repr=False)

    @property
    def backend(self) -> str:
        """`run.backend`, with `auto` settled."""
        automatic = "inline" if self.run.workers == 1 else "process"
        automatic = "ray" if self.run.ray_address else automatic
        return automatic if self.run.backend == "auto" else self.run.backend

    @property
    def server_device(self) -> str:
        """Ray's GPUs are for the workers, and the trainer's own machine may have none."""
        return "cpu" if self.backend == "ray" else self.run.device

    def updated(self, settings: Mapping[str, Any]) -> Self:
        """A copy with `settings` changed: `{"optim.lr": 0.01}`, or nested, in any letter case."""
        values, changes = self.flat(), {}
        names = {name.lower(): name for name in values}
        for key, value in flatten(settings):
            spelling = key.strip().lower().replace("-", "_")
            if spelling == KWARGS and isinstance(value, Mapping):
                values[KWARGS] = {**values[KWARGS], **value}
                continue
            if spelling.startswith(f"{KWARGS}."):  # These names are the environment's, as typed.
                values[KWARGS] = _with(values[KWARGS], key.strip().split(".")[2:], value)
                continue
            if (name := names.get(spelling)) is None:
                if spelling in _SECTIONS:
                    raise InputError(f"{key} is a section of settings, and cannot be {value!r}.")
                raise unknown("setting", key, values)
            if name in changes:
                raise InputError(f"The setting {name} is given twice.")
            changes[name] = value
        return type(self)(**_nest(values | changes), code=self.code)

    def using(
        self, env: Any = None, network: Any = None, assign: Any = None, algo: Any = None
    ) -> Self:
        """A copy with the user's own code: each a callable or, except for `assign`, a name."""
        config, code = self, self.code
        for role, given in {"env": env, "network": network, "assign": assign, "algo": algo}.items():
            if isinstance(given, str) and role != "assign":
                config = config.updated({NAMED_BY[role]: given.strip()})
                vouched = None if code.vouched is None else code.vouched | {given.strip()}
                code = Code(**{**vars(code), "vouched": vouched, role: None})
            elif callable(given):
                name = (
                    {"env.assign": "own"} if role == "assign" else {NAMED_BY[role]: name_of(given)}
                )
                config, code = config.updated(name), dataclasses.replace(code, **{role: given})
            elif given is not None:
                raise InputError(
                    f"{role} must be a function or class that makes one, not {given!r}."
                )
        return dataclasses.replace(config, code=code)

    def starting_from(self, weights: Any) -> Self:
        """A copy whose members start from a module's weights, a flat row, or `[P, D]` rows."""
        if weights is None:
            return self
        config = self.updated({"network.weights": "own"})
        return dataclasses.replace(config, code=dataclasses.replace(self.code, weights=weights))

    def with_maps(self, maps: Sequence[Any]) -> Self:
        return dataclasses.replace(self, code=dataclasses.replace(self.code, maps=tuple(maps)))

    def from_a_stranger(self) -> Self:
        """A copy whose import paths are not followed until they are given again, to `using`."""
        run = dataclasses.replace(self.run, ray_address=None)
        return dataclasses.replace(self, run=run, code=Code(vouched=frozenset()))

    def own_code(self, role: str) -> Any:
        """The user's `env`, `network` or `algo`: as it was given, or else imported by its name."""
        path = self.flat()[NAMED_BY[role]]
        if (code := getattr(self.code, role)) is None:
            self.check_vouched(role, path)
            code = follow(path, role)
        if not callable(code):
            raise InputError(f"The {role} {path} is not a function or a class.")
        return code

    def check_vouched(self, role: str, path: str) -> None:
        if self.code.vouched is not None and path not in (*self.code.vouched, *_SHIPPED):
            raise InputError(
                f"This run used your own {role}, {path}. A run holds no code, and Forge imports "
                f"none on its word: pass it again, with {role}= or --{role} {path}."
            )

    def flat(self) -> dict[str, Any]:
        """Every setting, by its dotted name."""
        values = {name: getattr(self, name) for name in field_types(Config) if name != "code"}
        return dict(flatten(values | {name: vars(values[name]) for name in _SECTIONS}))

    def stored(self) -> dict[str, Any]:
        """The plain, nested form that a run keeps. `Config().updated(...)` restores it."""
        return _nest(
            {
                name: list(value) if isinstance(value, tuple) else value
                for name, value in self.flat().items()
                if value is not None and name not in _LAUNCH_ONLY
            }
        )


_SECTIONS = [name for name, kind in field_types(Config).items() if issubclass(kind, Section)]


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and f"{prefix}{key}".lower() != KWARGS:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _with(table: Any, path: list[str], value: Any) -> Any:
    table = table if isinstance(table, Mapping) else {}
    return {**table, path[0]: _with(table.get(path[0]), path[1:], value)} if path else value


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        section, _, key = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[key] = value
    return nested
