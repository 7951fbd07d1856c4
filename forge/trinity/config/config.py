"""Config: the sections of settings together, and the user's own code that they name."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from forge.blade.compiled.standard import is_standard, path_of
from forge.blade.lib import stored_config
from forge.blade.lib.run_files import SPECIES
from forge.blade.world import WorldConfig
from forge.blade.world.additions import NOTHING, Additions
from forge.core import tagged
from forge.core.compare import same
from forge.core.errors import InputError, brief, unknown
from forge.core.imports import follow, name_of
from forge.core.own_settings import OWN, Declared, declared_by
from forge.core.settings import Section, field_types, flatten, setting, spelling
from forge.trinity.config import keywords
from forge.trinity.config.archive import ArchiveConfig
from forge.trinity.config.opponents import EvaluationConfig, OpponentsConfig
from forge.trinity.config.schedules import ScheduleConfig
from forge.trinity.config.shaping import ShapingConfig
from forge.trinity.config.training import (
    AlgoConfig,
    CheckpointConfig,
    EnvConfig,
    NetworkConfig,
    OptimConfig,
    RunConfig,
)

KWARGS = "env.kwargs"
ALGORITHM_SECTIONS: dict[str, type[Section]] = {}
"""The sections of the shipped algorithms. The package `algorithms` fills this in."""
NAMED_BY = {"env": "env.id", "network": "network.id", "algo": "algo.name", "loss": "algo.loss"}
"""The setting that names each kind of the user's own code."""
NAMED_BY["measures"] = "archive.function"
ACTING_ROLES = ("network", "algo")
"""The kinds of code that decide how a member acts, so that playing a stored run needs them."""

# These say where a run is and how to open it. They are not part of the experiment, nor stored.
# A downloaded run must not be able to name a cluster, which would be sent the user's token.
LAUNCH_ONLY = ("MODELDIR", "LOAD", "BEST", "TEST", "run.ray_address")
_SHARED_BY_SPECIES = (
    *("run.", "env.", "world.", f"{SPECIES}."),
    *("checkpoint.seconds", "checkpoint.snapshots", "checkpoint.every"),
    *map(str.lower, LAUNCH_ONLY),
)
AGENTS = "agents"
"""`species.NAME.agents` lists the agents that form that species."""
SPECIES_ROLES = ("network", "algo", "loss")
_A_SPECIES_OWN = ("run.worlds", "run.until_score", "env.normalize_")
SHIPPED = (  # Recipes name these, or their tasks' originals, so a run may too.
    "mpe2.simple_spread_v4:parallel_env",
    "mpe2.simple_tag_v4:parallel_env",
    "pettingzoo.classic.tictactoe.tictactoe:env",
    "forge.blade.kuhn:KuhnPoker",
    "forge.trinity.recipes.hopper:hopper",
    "forge.trinity.recipes.lander:lander",
    "forge.trinity.recipes.minatar:Network",
    "forge.trinity.recipes.ways_of_life:measures",
)


@dataclass(frozen=True)
class Code:
    """The user's own objects. A run stores their names, and never the objects."""

    env: Any = None
    """The environment's maker, or a variant's rulebook once a `Task` has extracted it."""
    network: Callable[..., Any] | None = None
    algo: type | None = None
    loss: Callable[..., Any] | None = None
    measures: Callable[..., Any] | None = None
    assign: Callable[[Any, int], int] | None = None
    weights: Any = None
    maps: tuple[Any, ...] = ()
    """What the files in `world.maps` hold, once the runner has read them for its workers."""
    basis: Any = None
    """The `Basis` of the weights, once the runner has found it for its workers."""
    additions: Additions = NOTHING
    """What a variant adds to the survival world, once a `Task` has found that out."""
    declared: tuple[Declared, ...] = ()
    """The inner classes `Settings` of the run's parts, once the runner has gathered them."""
    vouched: frozenset[str] | None = None
    """The import paths that the user has allowed. `None` allows all, for a config they wrote."""
    sharing: Any = None
    """In a worker: the `Sharing` of the species that learn in the same worlds as this one."""
    by_species: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    """The code that was given for single species, by species and then by role."""
    preset: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The values that a recipe, a stored run or Forge itself chose, by their dotted names."""
    named: frozenset[str] = frozenset()
    """The settings that the user has set since then, even if to the same values."""
    loss_takes_gradients: bool = False
    """Whether the loss calls autograd itself, so that it needs the network in plain torch."""
    untraced: tuple[tuple[str, str], ...] | None = None
    """The methods of the loss or learner that its trial could not compile, each with the reason."""
    driven: bool = False
    """Whether an `Evaluator` chooses the rows. `algo` then only says how they act."""
    told_of_unread: bool = False
    """Whether the user has been told which of their settings nothing reads."""

    def with_learner(self, setting: str, learner: type) -> Self:
        """Return a copy that holds the class given as the value of a `learner` setting."""
        if not setting.startswith(f"{SPECIES}."):
            return dataclasses.replace(self, algo=learner)
        own = {**self.by_species.get(name := setting.split(".")[1], {}), "algo": learner}
        return dataclasses.replace(self, by_species={**self.by_species, name: own})


@dataclass(frozen=True)
class Config(Section):
    """All the settings of a run. `docs/settings.md` explains each one.

    `NPOP` is the number of members, `MODELDIR` is the run's folder, and `SHAREINIT` starts all
    members from the same weights. `LOAD` loads the latest checkpoint and `BEST` the best one.
    `TEST` plays without learning or writing.

    The other arguments are sections: `run`, `env`, `world`, `network`, `algo`, `es`, `ga`, `pbt`,
    `selection`, `opponents`, `evaluation`, `optim`, `checkpoint`, `own`, `schedule` and so on. A
    section may be given as a mapping: `Config(NPOP=4, world={"combat": True})`.
    """

    NPOP: int = setting(8, "The number of members, which are the policies of the population", low=1)
    MODELDIR: str = setting("logs/default", "The run's folder")
    SHAREINIT: bool = setting(False, "Start all members from the same random weights")
    LOAD: bool = setting(False, "Resume from the latest checkpoint, as `forge resume` does")
    BEST: bool = setting(False, "Resume from the best checkpoint, as `forge resume --best` does")
    TEST: bool = setting(False, "Play in unseen worlds without learning, and write nothing")

    run: RunConfig = field(default_factory=RunConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    world: WorldConfig = field(default_factory=WorldConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    es: Any = field(default_factory=dict)
    ga: Any = field(default_factory=dict)
    pbt: Any = field(default_factory=dict)
    selection: Any = field(default_factory=dict)
    opponents: OpponentsConfig = field(default_factory=OpponentsConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    own: dict[str, Any] = field(default_factory=dict, hash=False)
    """The user's own settings, as plain values, so that a run opens without their classes."""
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    league: Any = field(default_factory=dict)
    cmaes: Any = field(default_factory=dict)
    pgpe: Any = field(default_factory=dict)
    ars: Any = field(default_factory=dict)
    map_elites: Any = field(default_factory=dict)
    cma_mae: Any = field(default_factory=dict)
    archive: ArchiveConfig = field(default_factory=ArchiveConfig)
    shaping: ShapingConfig = field(default_factory=ShapingConfig)
    novelty: Any = field(default_factory=dict)
    nsga2: Any = field(default_factory=dict)
    species: dict[str, Any] = field(default_factory=dict, hash=False)
    """The settings in which a species differs, each as `NAME.SETTING`."""
    neat: Any = field(default_factory=dict)
    cem_rl: Any = field(default_factory=dict)
    code: Code = field(default=Code(), compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self._comes_with().items():
            part, _, key = name.partition(".")
            if value and not getattr(section := getattr(self, part), key):
                object.__setattr__(self, part, dataclasses.replace(section, **{key: value}))

    def _comes_with(self) -> Mapping[str, float | None]:
        """Other sections' settings that the algorithm turns on, with the defaults it gives."""
        return getattr(ALGORITHM_SECTIONS.get(spelling(self.algo.name)), "comes_with", {})

    @classmethod
    def field_kinds(cls) -> dict[str, Any]:
        return field_types(cls) | ALGORITHM_SECTIONS

    def _sections(self) -> list[str]:
        return [name for name, value in vars(self).items() if isinstance(value, Section)]

    @property
    def backend(self) -> str:
        """`run.backend`, with `auto` settled."""
        automatic = "inline" if self.run.workers == 1 else "process"
        automatic = "ray" if self.run.ray_address else automatic
        return automatic if self.run.backend == "auto" else self.run.backend

    @property
    def _inner_learner(self) -> str:
        """The setting that names the algorithm's learner, if it holds one."""
        return f"{spelling(self.algo.name)}.learner"

    @property
    def algorithm_section(self) -> str:
        """The algorithm's section of settings. A subclass of one of Forge's inherits that one's."""
        if self.own_name("algo") != self.algo.name:
            return spelling(self.algo.name)
        return getattr(declared_by(self.own_code("algo")), "section", OWN)

    @property
    def learns_in_a_search(self) -> bool:
        """Whether a learner, if there is one, works on rows that a search keeps replacing."""
        return self.algorithm_section in ("cem_rl", "map_elites")

    @property
    def given(self) -> frozenset[str]:
        """The settings that the user chose, and not a recipe, a stored run or a default."""
        preset, usual = self.code.preset, defaults()
        edited = (  # As by the constructor, or by `dataclasses.replace`.
            name
            for name, value in self.flat().items()
            if not any(name in own and same(value, own[name]) for own in (usual, preset))
        )
        return self.code.named.union(edited)

    def as_preset(self, given: Iterable[str] = ()) -> Self:
        """A copy in which only the settings in `given` count as the user's own choice."""
        return self.with_code(preset=self.flat(), named=frozenset(given))

    def adjusted(self, settings: Mapping[str, Any]) -> Self:
        """Like `updated`, for changes that Forge makes and the user did not ask for."""
        config = self.updated(settings)
        return config.with_code(preset=config.flat(), named=self.given)

    @property
    def agents_by_species(self) -> dict[str, list[str]]:
        """The settings `species.NAME.agents`. Each is a list, or text with commas between names."""
        found = {}
        for key, given in self.species.items():
            if key.partition(".")[2] == AGENTS:
                names = given if isinstance(given, list | tuple) else str(given).split(",")
                found[key.partition(".")[0]] = [str(name).strip() for name in names]
        return found

    @property
    def main_members(self) -> int:
        """The number of members that represent the run in a game: all but the exploiters."""
        return self.NPOP - self.league.exploiters

    @property
    def server_device(self) -> str:
        """The server's device. On Ray it is the CPU, as the trainer's machine may have no GPU."""
        return "cpu" if self.backend == "ray" else self.run.device

    @property
    def names_own_code(self) -> bool:
        """Whether anything but Forge's own environments, networks and algorithms would run."""
        return any(name and not is_standard(name) for name in map(self.own_name, NAMED_BY))

    def updated(self, settings: Mapping[str, Any]) -> Self:
        """A copy with `settings` changed: `{"optim.lr": 0.01}`, or nested, in any letter case."""
        values, changes, arguments = self.flat(), {}, set[str]()
        names, code = {name.lower(): name for name in values}, self.code
        for key, value in flatten(settings, whole=KWARGS):
            spelt = spelling(key)
            if spelt == KWARGS and isinstance(value, Mapping):
                values[KWARGS] = {**values[KWARGS], **value}
                arguments |= {f"{KWARGS}.{name}" for name in value}
                continue
            if spelt.startswith(f"{KWARGS}."):  # These names are the environment's, as typed.
                path = key.strip().split(".")[2:]
                values[KWARGS] = _with(values[KWARGS], path, tagged.decode(key, value))
                arguments.add(f"{KWARGS}.{path[0]}")
                continue
            if spelt.startswith(f"{SPECIES}."):
                names[spelt := key.strip()] = _name_for_a_species(key, names)
                value = "none" if value is None else value
            elif spelt.rpartition(".")[0] == OWN:
                names.setdefault(spelt, spelt)
                value = "none" if value is None else value  # TOML has no null.
            if (name := names.get(spelt)) is None:
                if spelt in (*self._sections(), OWN, SPECIES):
                    raise InputError(
                        f"{key} is a section of settings, and cannot be {brief(value)}."
                    )
                raise unknown("setting", key, values)
            if isinstance(value, type) and name.endswith(".learner"):
                code, value = code.with_learner(name, value), name_of(value)
            if name in changes:
                raise InputError(f"The setting {name} is given twice.")
            changes[name] = value
        if spelling(str(changes.get("algo.name", self.algo.name))) != spelling(self.algo.name):
            values |= {k: 0 for k, own in self._comes_with().items() if own in (None, values[k])}
        code = dataclasses.replace(code, named=code.named.union(changes, arguments))
        nested = _nest(values | changes)
        for name in self._sections():  # Checking an unchanged section again would take most time.
            if all(nested[name][key] is old for key, old in vars(getattr(self, name)).items()):
                nested[name] = getattr(self, name)
        config = type(self)(**nested, code=code)
        # A whole stored config names the settings of every algorithm, though nobody chose them.
        return config if stored_config.missing_from(changes) else config.as_preset()

    def using(
        self,
        env: Any = None,
        network: Any = None,
        assign: Any = None,
        algo: Any = None,
        loss: Any = None,
        measures: Any = None,
    ) -> Self:
        """A copy with the user's own code: each a callable or, except for `assign`, a name.

        `network`, `algo` and `loss` may be by species: a mapping, or `NAME=CODE,NAME=CODE`.
        """
        config = self
        roles = {"env": env, "network": network, "assign": assign, "algo": algo, "loss": loss}
        for role in SPECIES_ROLES:
            if each := by_species(roles[role]):
                config, roles[role] = config._with_each(role, each), each.get(self.env.species)
        code = config.code
        for role, given in (roles | {"measures": measures}).items():
            if isinstance(given, str) and role != "assign":
                config = config.updated({config._setting_for(role, given): given.strip()})
                vouched = None if code.vouched is None else code.vouched | {given.strip()}
                # Naming an algorithm such as pbt keeps the class that was given as its learner.
                held = getattr(code, role) if ":" not in given else None
                held = held if held and name_of(held) == config.own_name(role) else None
                code = Code(**{**vars(code), "vouched": vouched, role: held})
            elif role == "algo" and hasattr(given, "learn") and not isinstance(given, type):
                raise InputError(f"Give the class {type(given).__name__} as algo, not an instance.")
            elif callable(given):
                name = {"env.assign": "own"}
                if role != "assign":
                    name = {config._setting_for(role, given): name_of(given)}
                config, code = config.updated(name), dataclasses.replace(code, **{role: given})
            elif given is not None:
                raise InputError(
                    f"{role} must be a function or class that makes one, not {brief(given)}."
                )
        code = dataclasses.replace(code, named=config.code.named)
        return dataclasses.replace(config, code=code)._with_words_settled()

    def _setting_for(self, role: str, given: Any) -> str:
        """Return the setting that names `given`. A Learner may replace the one inside `pbt`."""
        if role == "algo" and self.own_name(role) not in (None, self.algo.name):
            code = (
                follow(given.strip(), role)
                if ":" in str(given) and isinstance(given, str)
                else given
            )
            if hasattr(code, "learn"):
                return self._inner_learner
        return NAMED_BY[role]

    def vouching_for(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy that may import any learner that the user's own `settings` name."""
        named = flatten(settings, whole=KWARGS)
        paths = {str(own).strip() for key, own in named if spelling(key).endswith(".learner")}
        return (
            self if self.code.vouched is None else self.with_code(vouched=self.code.vouched | paths)
        )

    def _with_words_settled(self) -> Self:
        """Decide whether `env.kwargs.x=no` is false or text, now that the environment is known."""
        unsettled = {
            key: value
            for key, value in self.env.kwargs.items()
            if f"{KWARGS}.{key}" in self.code.named and keywords.is_unsettled(value)
        }
        if not unsettled:
            return self
        if self.env.id.lower().startswith("gym:") and self.env.id.count(":") > 1:
            self.check_vouched("env", self.env.id)  # Gymnasium's id names a module to import.
        known = keywords.parameters_of(self.env.id, lambda: self.own_code("env"))
        meant = {
            key: keywords.settled(f"{KWARGS}.{key}", value, known.get(key, keywords.Parameter()))
            for key, value in unsettled.items()
        }
        return self.updated({KWARGS: meant})

    def _with_each(self, role: str, each: Mapping[str, Any]) -> Self:
        known = dict(self.code.by_species)
        known |= {name: {**known.get(name, {}), role: given} for name, given in each.items()}
        names = {}
        for name, given in each.items():
            # The species' own algorithm may hold a learner, which `given` then replaces.
            own = {
                key.partition(".")[2]: value
                for key, value in self.species.items()
                if key.startswith(f"{name}.") and key.endswith(("algo.name", ".learner"))
            }
            setting = self.updated(own)._setting_for(role, given)
            path = given if isinstance(given, str) else name_of(given)
            names[f"{SPECIES}.{name}.{setting}"] = path
        return (self if self.env.species else self.updated(names)).with_code(by_species=known)

    def with_code(self, **changes: Any) -> Self:
        return dataclasses.replace(self, code=dataclasses.replace(self.code, **changes))

    def untrusted(self) -> Self:
        """A copy whose import paths are not followed until they are given again, to `using`."""
        run = dataclasses.replace(self.run, ray_address=None)
        code = Code(vouched=frozenset(), preset=self.code.preset, named=self.code.named)
        return dataclasses.replace(self, run=run, code=code)

    def own_code(self, role: str) -> Any:
        """The user's code for a role in `NAMED_BY`: as it was given, or else imported."""
        path = self.recorded_name(role)
        if role == "env" and is_standard(path):
            return follow(path_of(path), role)
        if (code := getattr(self.code, role)) is None:
            self.check_vouched(role, path)
            code = follow(path, role)
        if not callable(code):
            raise InputError(f"The {role} {path} is not a function or a class.")
        return code

    def recorded_name(self, role: str) -> str:
        """The name of the code in a role. Where an algorithm holds a learner, it names that."""
        values = self.flat()
        name = values[NAMED_BY[role]]
        return values.get(self._inner_learner, name) if role == "algo" else name

    def own_name(self, role: str) -> str | None:
        """`recorded_name` if that is the user's code, and `None` if it is Forge's."""
        return name if ":" in (name := self.recorded_name(role)) else None

    def acting_code(self) -> dict[str, Any]:
        """The user's code that its members need in order to act, by role, as `using` takes it."""
        return {role: self.own_code(role) for role in ACTING_ROLES if self.own_name(role)}

    def check_vouched(self, role: str, path: str) -> None:
        if self.code.vouched is not None and path not in (*self.code.vouched, *SHIPPED):
            whose = f"{self.env.species}=" * (bool(self.env.species) and role in SPECIES_ROLES)
            raise InputError(
                f"This run used your own {role}, {path}. A run holds no code, and Forge imports "
                f"none on its word: pass it again, with {role}= or --{role} {whose}{path}."
            )

    def flat(self) -> dict[str, Any]:
        """Every setting, by its dotted name."""
        values: dict[str, Any] = {}
        for name in field_types(Config):
            if isinstance(value := getattr(self, name), Section):
                values |= {f"{name}.{key}": own for key, own in vars(value).items()}
            elif name != "code":
                values.update(flatten({name: value}))
        return values

    def stored(self) -> dict[str, Any]:
        """The plain, nested form that a run keeps. `Config().updated(...)` restores it."""
        values = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in self.flat().items()
            if value is not None and name not in LAUNCH_ONLY
        }
        return _nest(values | {KWARGS: tagged.encode(KWARGS, self.env.kwargs)})


@functools.cache
def defaults() -> Mapping[str, Any]:
    """The values of a bare `Config()`, by their dotted names."""
    return Config().flat()


def by_species(given: Any) -> dict[str, Any]:
    """Return code by species from a mapping or `NAME=CODE,NAME=CODE`, and otherwise `{}`."""
    if isinstance(given, str) and "=" in given:
        pairs = (part.partition("=") for part in given.split(","))
        given = {name.strip(): code.strip() for name, _, code in pairs}
    for name, code in given.items() if isinstance(given, Mapping) else ():
        if not (callable(code) or (isinstance(code, str) and code)):
            raise InputError(f"The species {name!r} is given {brief(code)}: no code, and no name.")
    return dict(given) if isinstance(given, Mapping) else {}


def _name_for_a_species(key: str, names: Mapping[str, str]) -> str:
    """Return the stored form of `species.NAME.SETTING`. `names` maps spellings to settings."""
    _, species, own = [*key.strip().split(".", 2), ""][:3]
    if (spelt := spelling(own)) == AGENTS:
        return f"{SPECIES}.{species}.{AGENTS}"
    if spelt.startswith(_SHARED_BY_SPECIES) and not spelt.startswith(_A_SPECIES_OWN):
        raise InputError(f"{key}: all species share {own}, so set it for the whole run.")
    if spelt not in names and spelt.rpartition(".")[0] != OWN:
        raise unknown(f"setting of the species {species!r},", own, names.values())
    return f"{SPECIES}.{species}.{names.get(spelt, spelt)}"


def _with(table: Any, path: list[str], value: Any) -> Any:
    """`table` with `value` at `path`. A table is merged into one that is there."""
    if not (path or type(value) is dict):
        return value
    merged = dict(table) if isinstance(table, Mapping) else {}
    for key, item in [(path[0], value)] if path else value.items():
        merged[key] = _with(merged.get(key), path[1:], item)
    return merged


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        section, _, key = (name.partition if name.startswith(SPECIES) else name.rpartition)(".")
        (nested.setdefault(section, {}) if section else nested)[key] = value
    return nested
