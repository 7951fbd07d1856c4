"""The command that resumes a run. A run stores no code, so the command names the user's again."""

import os
import shlex
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from forge.core.imports import path_to
from forge.trinity.config import NAMED_BY, Config
from forge.trinity.config.config import SHIPPED, SPECIES_ROLES
from forge.trinity.task.environments import ID_PREFIXES
from forge.trinity.trinity import Trinity


class _Given(NamedTuple):
    keyword: str
    """The argument of `forge.resume` that takes it."""
    words: str | None
    """The value of the command's flag, or `None` if only Python can give it."""


class ResumeCommand:
    """The arguments are as for `Native`, and `populations` has each one's config by species."""

    def __init__(
        self, config: Config, populations: Mapping[str, Config], trinity: Trinity, callbacks: Any
    ) -> None:
        self._config, self._populations = config, populations
        self._trinity, self._callbacks = trinity, callbacks
        self._paths: list[str] = []

    def fits(self, stored: Config) -> bool:
        """Whether a stored run names the same code, so that the command would not change it."""

        def names(config: Config) -> list[Any]:
            by_species = {k: v for k, v in config.species.items() if ":" in str(v)}
            return [*map(config.own_name, NAMED_BY), by_species]

        return names(stored) == names(self._config)

    def words(self, folder: Path, limits: Mapping[str, float] = {}) -> str:
        """A shell's command or, if that cannot name some of the code, what to do in Python."""
        if self._config.code.driven:
            return f"give {str(folder)!r} to a new forge.Evaluator as weights=."
        given, options = self._code(), dict[str, Any](limits)
        options |= {"ray_address": own} if (own := self._config.run.ray_address) else {}
        if any(own.words is None for own in given):
            arguments = [f"{name}=..." for name in dict.fromkeys(own.keyword for own in given)]
            arguments += [f"{name}={value!r}" for name, value in options.items()]
            call = f"forge.resume({', '.join([repr(str(folder)), *arguments])})"
            return f"in Python, call {call}, with the objects that you trained it with."
        flags = [(own.keyword.replace("callbacks", "callback"), own.words) for own in given]
        flags += [(name.replace("_", "-"), str(value)) for name, value in options.items()]
        shown = f"./{folder}" if str(folder).startswith("-") else str(folder)
        command = ["forge", "resume", shown, *(w for k, v in flags for w in (f"--{k}", str(v)))]
        return _search_path(self._paths) + shlex.join(command)

    def _code(self) -> list[_Given]:
        config, given = self._config, []
        for role in NAMED_BY:
            each = self._populations if role in SPECIES_ROLES else {"": config}
            paths = {
                name: self._path(getattr(own.code, role) or own.own_name(role))
                for name, own in each.items()
                if _is_the_users(own.own_name(role), role)
            }
            if None in paths.values():
                given.append(_Given(role, None))
            elif paths and ("" in paths or _is_shared(config, each, role)):
                given.append(_Given(role, next(iter(paths.values()))))
            elif paths:
                given.append(_Given(role, ",".join(f"{k}={path}" for k, path in paths.items())))
        given += [_Given("assign", None)] * (config.env.assign == "own")
        if self._trinity.custom_classes():
            given.append(_Given("trinity", self._path(self._trinity)))
        callbacks = self._callbacks
        several = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
        return given + [_Given("callbacks", self._path(own)) for own in several if own is not None]

    def _path(self, code: Any) -> str | None:
        if path := code.strip() if isinstance(code, str) else path_to(code):
            self._paths.append(path)
        return path


def _is_the_users(name: str | None, role: str) -> bool:
    if name and role == "env" and name.lower().startswith(ID_PREFIXES):
        return name.lower().startswith("gym:") and name.count(":") > 1  # It names a module.
    return name is not None and name not in SHIPPED


def _is_shared(config: Config, each: Mapping[str, Config], role: str) -> bool:
    """Whether the code in this role was given once, for all the species."""
    return all(own.own_name(role) == config.own_name(role) for own in each.values())


def _search_path(paths: Sequence[str]) -> str:
    """`PYTHONPATH=... `, if a command in this folder would not find the modules of `paths`."""
    inherited = [own for own in os.environ.get("PYTHONPATH", "").split(os.pathsep) if own]
    found = {Path(own).resolve() for own in (".", *inherited, *sysconfig.get_paths().values())}
    roots = []
    for name in (path.removeprefix("gym:").partition(":")[0] for path in paths):
        if not name.startswith("forge.") and (
            file := getattr(sys.modules.get(name), "__file__", "")
        ):
            roots.append(Path(file).parents[name.count(".") + (Path(file).stem == "__init__")])
    missing = [str(root) for root in dict.fromkeys(roots) if root.resolve() not in found]
    return f"PYTHONPATH={shlex.quote(os.pathsep.join(missing + inherited))} " if missing else ""
