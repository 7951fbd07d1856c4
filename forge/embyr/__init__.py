"""Looking at runs, finished or not. Nothing here imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forge.embyr.territory import exploration, niche_overlap

__all__ = ["exploration", "niche_overlap"]

_MODULES = ("territory",)


def __getattr__(name: str) -> Any:
    """Import on first use, so that reading a run or showing progress needs no matplotlib."""
    for module in _MODULES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
