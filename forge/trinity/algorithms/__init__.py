"""Each algorithm is one short loop over the server and the workers."""

import inspect

from forge.core.errors import InputError
from forge.trinity.algorithms.base import Algorithm, Watch
from forge.trinity.algorithms.es import EvolutionStrategy
from forge.trinity.algorithms.ga import GeneticAlgorithm
from forge.trinity.algorithms.learners import LEARNERS
from forge.trinity.algorithms.pbt import PopulationBasedTraining
from forge.trinity.algorithms.selection import Selection
from forge.trinity.config import Config

__all__ = ["Algorithm", "find"]

_BUILT_IN: dict[str, type[Algorithm]] = {
    **LEARNERS,
    "es": EvolutionStrategy,
    "ga": GeneticAlgorithm,
    "pbt": PopulationBasedTraining,
    "selection": Selection,
}
_CALLS = {
    "__init__": ("pantheon", "workers"),
    "update": (),
    "forget_scores": (),
    "state_dict": (),
    "load_state_dict": ("state",),
}


def find(config: Config) -> type[Algorithm]:
    if config.TEST:
        return Watch
    found = _BUILT_IN.get(config.algo.name) or config.own_code("algo")
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise InputError(f"The algo {config.algo.name} must subclass forge.trinity.Algorithm.")
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"The algo {config.algo.name} needs a method `{missing[0]}`.")
    for method, arguments in _CALLS.items():
        _check_call(found, method, arguments, config.algo.name)
    return found


def _check_call(kind: type[Algorithm], method: str, arguments: tuple[str, ...], name: str) -> None:
    if not isinstance(inspect.getattr_static(kind, method), classmethod | staticmethod):
        arguments = ("self", *arguments)
    try:
        inspect.signature(getattr(kind, method)).bind(*arguments)
    except TypeError as error:
        raise InputError(
            f"The algo {name} must have a method {method}({', '.join(arguments)}): {error}."
        ) from None
