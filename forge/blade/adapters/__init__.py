"""Other people's environments, behind the `Env` protocol."""

from forge.blade.adapters.source import Source
from forge.blade.adapters.spaces import MASK, Spaces

__all__ = ["MASK", "Source", "Spaces"]
