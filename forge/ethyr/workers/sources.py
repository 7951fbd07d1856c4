"""The user's own modules, for workers on machines that lack the files."""

import contextlib
import importlib.abc
import importlib.util
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple


class Source(NamedTuple):
    code: bytes
    file: str
    is_package: bool


def own_sources() -> dict[str, Source]:
    """The modules that were imported from outside any installation, and all of their packages."""
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    files: dict[str, Path] = {}
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if file.suffix != ".py" or name.partition(".")[0] in ("forge", "__main__", "__mp_main__"):
            continue
        if name not in files and not any(map(file.is_relative_to, installed)):
            files[name] = file
            for inner in file.parent.rglob("*.py") if file.stem == "__init__" else ():
                parts = inner.relative_to(file.parent).with_suffix("").parts
                files[".".join((name, *parts)).removesuffix(".__init__")] = inner
    sources = {}
    for name, file in files.items():
        with contextlib.suppress(OSError):
            sources[name] = Source(file.read_bytes(), str(file), file.stem == "__init__")
        while name := name.rpartition(".")[0]:  # A namespace package has no file.
            sources.setdefault(name, Source(b"", name, True))
    return sources


class Importer(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Goes last in `sys.meta_path`, so that what a machine has installed comes first."""

    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources
        self._code = {source.file: source.code for source in sources.values()}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        known = fullname in self._sources
        return importlib.util.spec_from_loader(fullname, self) if known else None

    def get_filename(self, fullname: str) -> str:
        return self._sources[fullname].file

    def get_data(self, path: str) -> bytes:
        return self._code[path] if path in self._code else Path(path).read_bytes()

    def is_package(self, fullname: str) -> bool:
        return self._sources[fullname].is_package
