"""The settings of a run's archive of elites."""

import math
from dataclasses import dataclass

from forge.blade.lib.archive_file import OWN_COLUMNS
from forge.core.errors import InputError, brief
from forge.core.settings import Section, setting

_MOST_MEASURES = 32


@dataclass(frozen=True)
class ArchiveConfig(Section):
    section = "archive"

    measures: tuple[str, ...] = setting(
        (),
        "The columns of `lives` that describe a policy's behaviour. With none, there is no archive",
    )
    function: str = setting(
        "", "Your `module:function` that computes further columns for `measures` to name"
    )
    low: tuple[float, ...] = setting(
        (0.0,), "The lower bound of each measure, or one bound for all", low=-1e100, high=1e100
    )
    high: tuple[float, ...] = setting(
        (1.0,), "The upper bound of each measure, or one bound for all", low=-1e100, high=1e100
    )
    kind: str = setting(
        "grid",
        "Whether the cells are a grid or a centroidal Voronoi tessellation",
        choices=("grid", "cvt"),
    )
    cells: tuple[int, ...] = setting(
        (20,), "With `grid`: the number of cells along each measure", low=1
    )
    centroids: int = setting(1024, "With `cvt`: the total number of cells", low=1, high=100_000)
    fitness: str = setting(
        "reward",
        "Whether elites are ranked by reward, or by the environment's score, such as lifetime",
        choices=("reward", "score"),
    )
    offset: float | None = setting(
        None,
        "The QD score and `cma-mae`'s thresholds count from this fitness. By default it "
        "follows the lowest fitness so far",
    )
    remeasure: int = setting(
        0, "Evaluate elites again after every so many generations. 0 turns this off", low=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        count = len(self.measures)
        if count > _MOST_MEASURES:
            raise InputError(f"An archive has at most {_MOST_MEASURES} measures, not {count}.")
        for name in self.measures:
            if name in OWN_COLUMNS or self.measures.count(name) > 1 or not name.isidentifier():
                raise InputError(
                    f"archive.measures cannot hold {brief(name)}. Each is a column's plain name, "
                    f"given once, and none of {', '.join(OWN_COLUMNS)}."
                )
        for key in ("low", "high", "cells") if count else ():
            if (given := len(getattr(self, key))) not in (1, count):
                raise InputError(f"archive.{key} has {given} values, for {count} measures.")
        for name, low, high in zip(self.measures, self.each("low"), self.each("high"), strict=True):
            if low >= high:
                raise InputError(f"archive.low must be under archive.high, and for {name} is not.")

    def each(self, key: str) -> list:
        """Return `low`, `high` or `cells`, with a value for each measure."""
        values = getattr(self, key)
        return list(values * len(self.measures))[: len(self.measures)]

    @property
    def count(self) -> float:
        """The number of cells, which may be far too many to allocate."""
        if not self.measures:
            return 0
        return self.centroids if self.kind == "cvt" else math.prod(map(float, self.each("cells")))
