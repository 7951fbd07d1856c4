"""Evolution strategies with mirrored sampling and centred ranks (Salimans et al., 2017)."""

import numpy as np

from forge.ethyr.torch.evolve import Perturbation, centred_ranks
from forge.trinity.algorithms.base import Algorithm


class EvolutionStrategy(Algorithm):
    """Every row holds the centre. The perturbed members exist on the workers alone."""

    ranks_members = True

    def update(self) -> None:
        members, params = self.config.NPOP, self.net.params
        others = np.arange(1, members)
        if not (params == params[0]).all():
            self.net.breed(0, others)
        perturbation = Perturbation(int(self.rng.integers(2**31)), self.config.es.sigma, members)

        fitness, reports = self.compete(perturbation)
        ascent = perturbation.gradient(centred_ranks(fitness), params)
        self.net.stepOpt([{0: -ascent}])
        self.net.table.copy_rows(np.zeros_like(others), others)

        reports[0].info["statistics"] = {"diversity": perturbation.sigma}
        self.pantheon.step(reports)
        self.pantheon.quill.row["es_seed"] = perturbation.seed
