"""Evolution strategies with mirrored sampling and centred ranks (Salimans et al., 2017)."""

from collections.abc import Iterator

import numpy as np

from forge.core.settings import setting
from forge.ethyr.torch.evolve import Perturbation, centred_ranks
from forge.trinity.algorithms import uses
from forge.trinity.algorithms.search import Search
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.config.uses import Use
from forge.trinity.task import Spec


class EvolutionStrategy(Search):
    """Every row holds the centre. The perturbed members exist on the workers alone."""

    class Settings(AlgorithmSettings):
        section = "es"

        sigma: float = setting(
            0.1,
            "The standard deviation of the noise that is added to each weight of the centre",
            low=1e-9,
            high=1e6,
        )

    settings: Settings
    centred = True
    crowd = 4
    defaults = {"optim.lr": 0.05}
    logs = ("es_seed",)

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        yield from super().settings_read(spec)
        yield from uses.of_optimiser(spec.config)

    def ask(self) -> Perturbation:
        self._gather_at_champion()
        return Perturbation(int(self.rng.integers(2**31)), self.settings.sigma, self.config.NPOP)

    def tell(self, rows: Perturbation, fitness: np.ndarray) -> None:
        # The optimiser descends, so it is given the gradient of a cost.
        self.net.step_centre(rows.gradient(-centred_ranks(fitness), self.net.first_row))
