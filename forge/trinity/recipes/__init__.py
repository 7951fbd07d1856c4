"""Named configs, and the user's own TOML files, which build on them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forge.blade.lib import run_files, stored_config
from forge.core.compare import same
from forge.core.errors import InputError, unknown
from forge.core.files import PathLike
from forge.core.settings import flatten
from forge.trinity.config import Config
from forge.trinity.config.config import defaults
from forge.trinity.task import is_survival

DEFAULT, GENERAL, FUNCTION = "forage", "general", "function"
RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def load_config(recipe: PathLike = DEFAULT, base: str | Config | None = None) -> Config:
    """Return the `Config` of a `recipe`, which is a recipe's name or the path of a TOML file.

    A file holds changes to the recipe that it names. If it names none, it changes `base`,
    which by default is `forage`, or `general` for another environment.
    """
    path = Path(recipe).expanduser()
    if isinstance(recipe, str) and recipe.lower() in RECIPES:
        return _recipe(recipe)
    if not (path.is_file() or path.suffix.lower() == ".toml"):
        raise unknown("recipe", str(recipe), RECIPES)

    in_a_run = path.name == run_files.CONFIG and run_files.was_trained(path.parent)
    if not (settings := (stored_config.read_whole if in_a_run else stored_config.read)(path)):
        raise InputError(f"{path} is empty: it names no recipe and no setting.")
    bases = [settings.pop(key) for key in list(settings) if key.lower() == "recipe"]
    blank = Config().untrusted() if stored_config.is_a_runs(path) else Config()
    try:
        base = str(bases[-1]) if bases else base or default_recipe(blank.updated(settings))
        config = (base if isinstance(base, Config) else _recipe(base)).updated(settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if stored_config.is_a_runs(path):
        config = config.untrusted().as_preset(_chosen_in(settings))
    beside = [path.parent / Path(name).expanduser() for name in config.world.maps]
    return dataclasses.replace(
        config, world=dataclasses.replace(config.world, maps=tuple(map(str, beside)))
    )


def _chosen_in(stored: Mapping[str, Any]) -> list[str]:
    """Return the settings of a run's file that the user chose: those at no recipe's value."""
    shipped = [defaults(), *(dict(flatten(stored_config.read(own))) for own in RECIPES.values())]
    values = dict(flatten(stored))
    if values.get("world.maps"):
        values.pop("world.size", None)  # Forge took it from the maps.

    def is_shipped(name: str, value: Any) -> bool:
        known = (own[name] for own in shipped if name in own)
        return any(same(value, list(own) if isinstance(own, tuple) else own) for own in known)

    return [k for k, v in values.items() if k in defaults() and not is_shipped(k, v)]


def settings_without_recipe(recipe: PathLike) -> list[str] | None:
    """Return the settings in a user's file, or `None` if it is or names a recipe or a run."""
    if isinstance(recipe, str) and recipe.lower() in RECIPES:
        return None
    path = Path(recipe).expanduser()
    names = [name for name, _ in flatten(stored_config.read(path))]
    return None if "recipe" in map(str.lower, names) or stored_config.is_a_runs(path) else names


def default_recipe(config: Config) -> str:
    if config.env.dimensions:
        return FUNCTION
    return DEFAULT if is_survival(config) else GENERAL


def _recipe(name: str) -> Config:
    if name.strip().lower() not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    settings = stored_config.read(RECIPES[name.strip().lower()])
    base = settings.pop("recipe", None)
    return (_recipe(base) if base else Config()).updated(settings).as_preset()
