"""Each algorithm is one short loop over the server and the workers."""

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


def find(config: Config) -> type[Algorithm]:
    if config.TEST:
        return Watch
    found = _BUILT_IN.get(config.algo.name) or config.own_code("algo")
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise InputError(f"The algo {config.algo.name} must subclass forge.trinity.Algorithm.")
    if found.update is Algorithm.update:
        raise InputError(f"The algo {config.algo.name} needs a method `update`.")
    return found
