"""Configs as TOML: the user's files, and the `config.toml` in a run."""

import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from forge.blade.env import RULES_VERSION
from forge.blade.lib.run_files import CONFIG
from forge.core import tagged
from forge.core.errors import DamagedFileError, InputError, brief, check_version, shortened
from forge.core.extent import parse
from forge.core.files import publish, read_text
from forge.core.settings import flatten, spelling

FORMAT_VERSION = 1

_ORDER = "__order__"
_VERSIONS = {"format_version": FORMAT_VERSION, "rules_version": RULES_VERSION}
# Every run has these. Later settings do not belong here, as earlier runs lack them.
_ALWAYS_WRITTEN = {
    "": "NPOP SHAREINIT",
    "run.": "seed worlds workers backend staleness device worker_timeout worker_restarts",
    "env.": "id vector assign normalize_observations normalize_rewards",
    "world.": "combat agents random_cap births view agents_seen maps size border "
    "terrain_scale octaves water_below grass_below forest_below regrowth health "
    "food water food_gain water_gain food_use water_use heal_above healing "
    "starvation death_reward melee_range melee_damage ranged_range ranged_damage "
    "mage_range mage_damage freeze immune_age",
    "network.": "id recurrent embedding hidden compiled weights",
    "algo.": "name horizon discount value_weight entropy sequence gae_lambda clip epochs "
    "minibatches episode_ticks greedy",
    "es.": "sigma",
    "ga.": "sigma selection parents tournament crossover elites",
    "pbt.": "learner interval share factor redraw lr_min lr_max entropy_min entropy_max "
    "discount_min discount_max",
    "selection.": "learner extinction sigma grace",
    "opponents.": "share scripted snapshots interval",
    "evaluation.": "interval opponents worlds ticks",
    "optim.": "name lr weight_decay momentum clip anneal_updates anneal_to",
    "checkpoint.": "seconds snapshots smoothing rollback reset_tol",
}


def read(path: Path) -> dict[str, Any]:
    """The file's settings, once its versions (if it gives any) have been checked."""
    settings = _parse(path)
    for key in list(settings):
        if (name := key.lower()) in _VERSIONS:
            check_version(f"The {name.split('_')[0]} of {path}", settings.pop(key), _VERSIONS[name])
    return _with_kwargs(settings, lambda name, value: tagged.decode(name, _in_order(value)))


def read_whole(path: Path) -> dict[str, Any]:
    """A run's own file. A default in place of a lost setting would make it another experiment."""
    if not (settings := read(path)):
        raise _damaged(path, "it holds no settings")
    if missing := missing_from([name for name, _ in flatten(settings)]):
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise _damaged(path, f"it lacks the setting {missing[0]}{others}")
    return settings


def missing_from(names: Collection[str]) -> list[str]:
    """The settings that every run stores, and that are not among `names`."""
    present = set(map(spelling, names))
    wanted = (table + key for table, keys in _ALWAYS_WRITTEN.items() for key in keys.split())
    return [name for name in wanted if spelling(name) not in present]


def _damaged(path: Path, cause: str) -> DamagedFileError:
    return DamagedFileError(
        f"{path} is damaged: {cause}. Mend it, or delete it to use the copy in the checkpoint."
    )


def is_a_runs(path: Path) -> bool:
    """Whether Forge wrote this valid file, and not the user."""
    return _VERSIONS.keys() <= _parse(path).keys()


def write(run: Path, settings: Mapping[str, Any]) -> None:
    stored = {**_VERSIONS, **_with_kwargs(settings, lambda name, value: _with_order(value))}
    # A number that is cut short is still a number, so the file ends in a boolean.
    if last := stored.pop("checkpoint", None):
        stored["checkpoint"] = dict(sorted(last.items(), key=lambda item: type(item[1]) is bool))
    publish(run / CONFIG, tomli_w.dumps(stored).encode())


def _with_kwargs(settings: Mapping[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """A copy in which `change` has been made to each value in `env.kwargs`."""
    env = settings.get("env")
    if not (isinstance(env, dict) and isinstance(env.get("kwargs"), dict)):
        return dict(settings)
    kwargs = {key: change(f"env.kwargs.{key}", value) for key, value in env["kwargs"].items()}
    return {**settings, "env": env | {"kwargs": kwargs}}


def _with_order(value: Any) -> Any:
    """TOML puts a table's plain values before its tables, but an environment may go by order."""
    if not isinstance(value, dict):
        return list(map(_with_order, value)) if isinstance(value, list) else value
    table = {key: _with_order(item) for key, item in value.items()}
    may_move = any(map(_may_be_a_table, list(table.values())[:-1]))
    return table | {_ORDER: list(table)} if may_move else table


def _may_be_a_table(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)


def _in_order(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_in_order, value)) if isinstance(value, list) else value
    order = value[_ORDER] if isinstance(value.get(_ORDER), list) else []
    names = [name for name in [*map(str, order), *value] if name in value and name != _ORDER]
    return {name: _in_order(value[name]) for name in dict.fromkeys(names)}


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path, "config")
    try:
        return parse(str(path), text, tomllib.loads)
    except tomllib.TOMLDecodeError as error:
        # Quoted, the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+), column \d+\)$", str(error))
        line = ": " + brief(text.split("\n")[int(place[1]) - 1]) if place else "."
        raise InputError(f"{path} is not valid TOML: {shortened(str(error))}{line}") from None
