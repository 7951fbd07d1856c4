"""A sweep's runs: each one's config, and the name of its folder."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forge.blade.lib import run_files
from forge.blade.lib.sweep_files import spelled
from forge.core import tagged
from forge.core.compare import same
from forge.core.errors import InputError, brief, shortened
from forge.core.imports import name_of
from forge.core.settings import spelling
from forge.trinity.config import KWARGS, NAMED_BY, Config
from forge.trinity.config.training import LIMITS
from forge.trinity.species.settings import of_species

SEED = "run.seed"

_FIXED = ("MODELDIR", "LOAD", "BEST", "TEST", "run.backend", "run.ray_address")
_ROLES = {name: role for role, name in NAMED_BY.items()}
_WORD = re.compile(r"(?!(?:true|false|null|nan|infinity)$)[a-z][a-z0-9_]*")
_OF_A_SPECIES = re.compile(r"species\.([^.]+)\.(.+)", re.IGNORECASE)
_UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]+")
_LONGEST_NAME, _LONGEST_VALUE = 150, 32


class Point(NamedTuple):
    name: str
    values: dict[str, Any]
    """The varied settings, in a form that JSON can hold. `exact_values` has the originals."""
    config: Config
    derived: list[str]
    """The settings that the user's function gave it."""
    suited: Sequence[str] = ()
    """The settings that its algorithm's defaults have changed."""

    @property
    def path(self) -> Path:
        return Path(self.config.MODELDIR)

    @property
    def folders(self) -> list[Path]:
        """The folders of the run's populations that exist so far."""
        return list(run_files.populations(self.path).values())

    @property
    def exact_values(self) -> dict[str, Any]:
        return {name: _value(self.config, name) for name in self.values}

    @property
    def limits(self) -> dict[str, float]:
        limits = {name: getattr(self.config.run, name) for name in LIMITS}
        return {name: limit for name, limit in limits.items() if limit is not None}


def true_name(key: str) -> str:
    """Return a setting's canonical name. The names in `env.kwargs` are left as they are."""
    if spelling(key).startswith(f"{KWARGS}."):
        return KWARGS + key.strip()[len(KWARGS) :]
    if of_one := _OF_A_SPECIES.fullmatch(key.strip()):
        return f"species.{of_one[1]}.{true_name(of_one[2])}"
    return _names().get(spelling(key), spelling(key))


@functools.cache
def _names() -> dict[str, str]:
    return {name.lower(): name for name in Config().flat()}


def checked(vary: Mapping[str, Sequence[Any]], given: Sequence[str]) -> dict[str, Sequence[Any]]:
    """Check `vary`, and return it by canonical names. `given` settings have a single value."""
    axes: dict[str, Sequence[Any]] = {}
    for key, values in vary.items():
        if (name := true_name(key)) == SEED:
            raise InputError(
                "Seeds are not varied by name: give --seeds, and --seed for the first."
            )
        if name in _FIXED:
            raise InputError(f"{name} cannot be varied: it says where the runs are, not what.")
        if name in axes:
            raise InputError(f"{shortened(name)} is varied twice.")
        if name in map(true_name, given):
            raise InputError(f"{shortened(name)} is both varied and given one value.")
        axes[name] = values
    return axes


def points(
    base: Callable[[Mapping[str, Any]], Config],
    axes: Mapping[str, Sequence[Any]],
    seeds: int,
    folder: Path,
    derive: Callable[[dict[str, Any]], Mapping[str, Any]] | None,
) -> Iterator[Point]:
    """Yield the runs seed by seed, so that an interrupted sweep has tried every variant."""
    variants: dict[str, tuple[dict[str, Any], Config]] = {}
    for combination in itertools.product(*axes.values()):
        given = dict(zip(axes, combination, strict=True))
        code = {k: own for k, own in given.items() if k in _ROLES and callable(own)}
        given |= {k: name_of(own) for k, own in code.items()}
        config = base(given).updated(given)
        roles = {_ROLES[k]: code.get(k) or _value(config, k) for k in given if k in _ROLES}
        config = config.using(**roles)
        values = {name: _value(config, name) for name in axes}
        if (stem := _stem(values)) in variants:
            raise InputError(f"A value is repeated: {brief(values)} would be trained twice.")
        variants[stem] = values, config
    for offset, (stem, (values, config)) in itertools.product(range(seeds), variants.items()):
        seed = config.run.seed + offset
        derived = derive({**values, SEED: seed}) if derive else {}
        if not isinstance(derived, Mapping):
            raise InputError(f"The function of settings gave {brief(derived)}, not a mapping.")
        name = f"{stem}seed={seed}"
        own = config.updated(derived) if derived else config
        if any(not same(_value(own, k), v) for k, v in values.items() if derived):
            raise InputError("The function of settings changes a setting that is varied.")
        own = own.updated({SEED: seed, "MODELDIR": folder / name})
        shown = {name: _for_json(value) for name, value in values.items()}
        yield Point(name, shown, own, [true_name(key) for key in derived])


def _value(config: Config, name: str) -> Any:
    flat = config.flat()
    if of_one := _OF_A_SPECIES.fullmatch(name):  # Only the species' config converts and checks it.
        own = of_species(config, of_one[1]).flat()
        flat |= {name: own[of_one[2]]} if of_one[2] in own else {}
    if name.startswith(f"{KWARGS}."):
        return functools.reduce(dict.__getitem__, name.split(".")[2:], flat[KWARGS])
    if name not in flat:
        raise InputError(f"{shortened(name)} is a section. Vary the settings in it, by name.")
    return list(flat[name]) if isinstance(flat[name], tuple) else flat[name]


def _for_json(value: Any) -> Any:
    """Return `value` if JSON can hold it, and otherwise its text."""
    value = value.item() if isinstance(value, np.generic) else value
    try:
        json.dumps(value, sort_keys=True)
    except TypeError:
        return str(value)
    return value


def _stem(values: Mapping[str, Any]) -> str:
    """Return a variant's folder name. If it is not exact, a checksum keeps it unique."""
    parts, exact = [], True
    values = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
    stored = {k: v if v is None else tagged.encode(k, v) for k, v in values.items()}
    for name, value in sorted(values.items()):
        text = value if isinstance(value, str) else spelled(_for_json(value))
        shown = _UNSAFE.sub("_", text).strip("_")[-_LONGEST_VALUE:]
        exact &= same(stored[name], value) and shown == text
        exact &= not isinstance(value, str) or bool(_WORD.fullmatch(text))
        parts.append(f"{_UNSAFE.sub('_', name)}={shown},")
    stem = "".join(parts)
    if exact and len(stem) <= _LONGEST_NAME:
        return stem
    checksum = hashlib.sha256(spelled(stored).encode(errors="backslashreplace")).hexdigest()
    return f"{stem[:_LONGEST_NAME].rstrip(',')},{checksum[:10]},"
