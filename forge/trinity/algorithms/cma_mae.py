"""CMA-MAE (Fontaine and Nikolaidis, 2023)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forge.core import memory
from forge.core.settings import setting
from forge.ethyr.search.cma import CMA, ROUNDING, bytes_needed
from forge.ethyr.search.thresholds import Thresholds
from forge.ethyr.torch.evolve import ranking
from forge.ethyr.torch.save import exact
from forge.ethyr.workers import Workers
from forge.trinity.algorithms.quality_diversity import QualityDiversity
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.pantheon import Pantheon
from forge.trinity.task import Spec, row_size


class CMAMAE(QualityDiversity):
    """Each emitter is a CMA-ES that climbs the margin of rows over their cells' thresholds."""

    class Settings(AlgorithmSettings):
        section = "cma_mae"

        sigma: float = setting(
            0.5,
            "The initial standard deviation of each emitter, which is one CMA-ES",
            low=1e-30,
            high=1e6,
        )
        covariance: str = setting(
            "auto",
            "`auto` is a full covariance for up to 1,000 weights, and a diagonal (`separable`) one "
            "for more",
            choices=("auto", "full", "separable"),
        )
        batch: int = setting(
            36, "The members are divided into emitters of at least this size", low=2
        )
        rate: float = setting(
            0.01,
            "The archive's learning rate, at which a cell's threshold rises. 0 gives CMA-ES, and 1 "
            "gives CMA-ME",
            low=0,
            high=1,
        )
        parents: str = setting(
            "half",
            "Whether an emitter learns from its better half, or only from the samples that beat "
            "their cells' thresholds",
            choices=("half", "improving"),
        )

        def is_separable(self, size: int) -> bool:
            return size > 1000 if self.covariance == "auto" else self.covariance == "separable"

        def shares(self, members: int) -> list[np.ndarray]:
            """The members of each emitter."""
            return np.array_split(np.arange(members), max(members // self.batch, 1))

    settings: Settings
    crowd = 4
    logs = ("restarts",)
    restarts = 0
    emitters: list[CMA]

    def __init__(self, pantheon: Pantheon, workers: Workers) -> None:
        super().__init__(pantheon, workers)
        self.shares = self.settings.shares(self.config.NPOP)
        self.thresholds = Thresholds.at_floor(self.archive.cells.count)
        self.renewals = self.archive.renewals

    @classmethod
    def check(cls, spec: Spec) -> None:
        super().check(spec)
        settings, size = spec.config.cma_mae, row_size(spec)
        emitters = len(settings.shares(spec.config.NPOP))
        needed = emitters * bytes_needed(size, settings.is_separable(size))
        what = f"A covariance of {size:,} weights for each emitter"
        memory.check_fits(what, needed, "Set cma_mae.covariance=separable.")

    def start(self, rows: np.ndarray) -> None:
        count = len(self.shares)
        means = self.archive.sample(count, self.rng) if len(self.archive.filled) else rows[:count]
        self.emitters = [self._emitter(mean) for mean in means]

    def _emitter(self, mean: np.ndarray) -> CMA:
        separable, dtype = self.settings.is_separable(len(mean)), self.net.task.dtype
        return CMA.within(
            self.net.bounds, mean, self.settings.sigma, separable, dtype, active=False
        )

    def ask(self) -> np.ndarray:
        if len(self.shares) != len(self.emitters):  # A resume changed `batch`.
            self.start(self.net.model)
        pairs = zip(self.emitters, self.shares, strict=True)
        self.samples = np.concatenate([own.sample(len(share), self.rng) for own, share in pairs])
        return self.net.bounds.fold(self.samples)

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        archive, offered = self.archive, self.archive.offered
        if self.renewals != archive.renewals:  # The thresholds were earned on an earlier task.
            self.thresholds.rebase(archive.fitness)
            self.renewals = archive.renewals
        if not len(archive.filled):
            return
        margins = self.thresholds.anneal(
            offered.cells, offered.fitness, self.settings.rate, self.config.archive.offset
        )
        rows = self.samples if self.net.bounds else rows  # Emitters know nothing of the folding.
        for index, share in enumerate(self.shares):
            results = offered.fitness[share], margins[share]
            if not self._adapt(self.emitters[index], rows[share], *results):
                self.emitters[index] = self._emitter(archive.sample(1, self.rng)[0])
                self.restarts += 1
        self.pantheon.quill.row["restarts"] = self.restarts

    def _adapt(
        self, emitter: CMA, rows: np.ndarray, fitness: np.ndarray, margins: np.ndarray
    ) -> bool:
        """Update an emitter. Returns `False` if it has stalled and must restart."""
        order = ranking(margins, self.rng)
        if self.settings.parents == "improving":  # The update takes the first half for parents.
            order = np.resize(order, 2 * np.count_nonzero(margins > 0))
        if not (len(order) and (placed := ~np.isnan(margins)).any()):
            return False
        if np.ptp(margins[placed]) <= ROUNDING * np.abs(fitness[placed]).max():
            return False
        emitter.update(rows[order])
        return not emitter.exhausted

    def state_dict(self) -> dict[str, Any]:
        return {
            "emitters": exact.freeze([vars(emitter) for emitter in self.emitters], "emitters"),
            "soft_archive": exact.freeze(vars(self.thresholds), "thresholds"),
            "renewals": self.renewals,
            "restarts": self.restarts,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.emitters = [CMA(**own) for own in exact.thaw(state["emitters"])]
        self.restarts, self.renewals = state["restarts"], state["renewals"]
        self.thresholds = Thresholds(**exact.thaw(state["soft_archive"]))
