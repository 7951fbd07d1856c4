"""Configs as TOML: the user's files, and the `config.toml` in a run."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from forge.blade.env import RULES_VERSION
from forge.core.errors import InputError, check_version
from forge.core.files import publish, read_text

FORMAT_VERSION = 1
FILE_NAME = "config.toml"

_VERSIONS = {"format_version": FORMAT_VERSION, "rules_version": RULES_VERSION}


def read(path: Path) -> dict[str, Any]:
    """The file's settings, once its versions (if it gives any) have been checked."""
    try:
        settings = tomllib.loads(read_text(path, "config"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    for key in list(settings):
        if (name := key.lower()) in _VERSIONS:
            check_version(f"The {name.split('_')[0]} of {path}", settings.pop(key), _VERSIONS[name])
    return settings


def is_a_runs(path: Path) -> bool:
    """Whether Forge wrote this valid file, and not the user."""
    return _VERSIONS.keys() <= tomllib.loads(read_text(path, "config")).keys()


def write(run: Path, settings: Mapping[str, Any]) -> None:
    publish(run / FILE_NAME, tomli_w.dumps({**_VERSIONS, **settings}).encode())
