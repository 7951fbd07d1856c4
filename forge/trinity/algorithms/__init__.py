"""Each algorithm is one short loop over the server and the workers."""

from forge.core.errors import InputError
from forge.core.imports import name_of
from forge.core.signatures import check_method
from forge.trinity.algorithms.ars import AugmentedRandomSearch
from forge.trinity.algorithms.base import Algorithm
from forge.trinity.algorithms.cem_rl import CEMRL
from forge.trinity.algorithms.cma_mae import CMAMAE
from forge.trinity.algorithms.cmaes import CMAES
from forge.trinity.algorithms.es import EvolutionStrategy
from forge.trinity.algorithms.ga import GeneticAlgorithm
from forge.trinity.algorithms.league import League
from forge.trinity.algorithms.learning import Learning
from forge.trinity.algorithms.map_elites import MapElites
from forge.trinity.algorithms.neat import NEAT
from forge.trinity.algorithms.novelty import NoveltySearch
from forge.trinity.algorithms.nsga2 import NSGA2
from forge.trinity.algorithms.outside import OutsideOptimiser
from forge.trinity.algorithms.pbt import PopulationBasedTraining
from forge.trinity.algorithms.pgpe import PGPE
from forge.trinity.algorithms.quality_diversity import QualityDiversity
from forge.trinity.algorithms.search import Search
from forge.trinity.algorithms.selection import Selection
from forge.trinity.algorithms.settings import AlgorithmSettings, with_own_settings
from forge.trinity.algorithms.strategy import Strategy
from forge.trinity.config import ALGORITHM_SECTIONS, Config
from forge.trinity.learners import LEARNERS, is_learner

__all__ = [
    "Algorithm",
    "AlgorithmSettings",
    "QualityDiversity",
    "Search",
    "Strategy",
    "find",
    "with_own_settings",
]

_BUILT_IN: dict[str, type[Algorithm]] = {
    **dict.fromkeys([*LEARNERS, "none"], Learning),
    "es": EvolutionStrategy,
    "ga": GeneticAlgorithm,
    "neat": NEAT,
    "cmaes": CMAES,
    "pgpe": PGPE,
    "ars": AugmentedRandomSearch,
    "pbt": PopulationBasedTraining,
    "selection": Selection,
    "league": League,
    "map-elites": MapElites,
    "cma-mae": CMAMAE,
    "novelty": NoveltySearch,
    "nsga2": NSGA2,
    "cem-rl": CEMRL,
}
ALGORITHM_SECTIONS.update(
    {own.Settings.section: own.Settings for own in _BUILT_IN.values() if hasattr(own, "Settings")}
)
_SEARCH_CALLS = {"start": ("rows",), "ask": (), "tell": ("rows", "fitness")}
_CALLS = {
    "__init__": ("pantheon", "workers"),
    "update": (),
    "forget_scores": (),
    "state_dict": (),
    "load_state_dict": ("state",),
}


def find(config: Config) -> type[Algorithm]:
    if config.TEST:
        return Learning
    if config.code.driven:
        return OutsideOptimiser
    if config.algo.name == name_of(OutsideOptimiser):
        raise InputError(
            "This run's optimiser was outside Forge, and drove an Evaluator. To go on from its "
            "weights, name an algorithm (--algo), or give the run to a new Evaluator as weights=."
        )
    found = _BUILT_IN.get(config.algo.name) or config.own_code("algo")
    if is_learner(found):
        return Learning
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise InputError(
            f"The algo {config.algo.name} must subclass forge.trinity.Algorithm or Learner."
        )
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"The algo {config.algo.name} needs a method `{missing[0]}`.")
    calls = _CALLS | (_SEARCH_CALLS if issubclass(found, Search) else {})
    for method, arguments in calls.items():
        check_method(found, method, arguments, f"The algo {config.algo.name}")
    return found
