"""A sweep's results as a figure, a table and a page."""

import itertools
import math
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from forge.blade import palette
from forge.embyr import pages
from forge.embyr.figures import drawing
from forge.embyr.figures.comparison import draw_comparison
from forge.embyr.figures.drawing import MOST_COLOURS, Chart
from forge.embyr.figures.variants import draw_variants
from forge.embyr.pages.report import picture
from forge.embyr.tables.aggregates import Estimate
from forge.embyr.tables.comparison import NONE, NamedRuns, named
from forge.embyr.tables.run import Run
from forge.embyr.tables.sweep_results import MOST_COMPARED, Results, as_csv, notes_of, verdict

_LETTERS = 26  # Of a line of a label.
_MOST_CURVES = 100
_ESTIMATES = (
    "The interquartile mean leaves out the lowest and the highest quarter of runs. Any bars are "
    "95% intervals. The top variant is shown to be better than another only if that one's bar of "
    "probability lies wholly above one half."
)
_VARIANTS = (
    "What the best variants are ranked by, over training. Thin lines are seeds, and a thick line "
    "is their interquartile mean. CPU time leaves out start-up, compiling and scoring champions."
)
_CURVES = (
    "The training scores of the best variants. Thin lines are seeds, and a thick line is their "
    "mean. They show how training went, and do not say how sure the ranking is."
)


def files_by_suffix(
    folder: Path, by_species: Mapping[str, Results], others: NamedRuns, sections: list[Any]
) -> dict[str, bytes]:
    """The page, the figure and the table. The page also has the `sections` of `others`."""
    figure = draw_estimates(by_species)
    files = {".png": figure.png(), ".csv": as_csv(by_species)}  # The page then rearranges it.

    def place(run: Run) -> str:
        """The species among whose curves another run is drawn."""
        own = run.config.get("env", {}).get("species")
        return own if own in by_species else next(iter(by_species))

    page = pages.render(
        "sweep",
        title=folder.resolve().name,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        estimates=picture(figure, _ESTIMATES),
        sections=[
            _section(name, found, [run for run in others.values() if place(run) == name])
            for name, found in by_species.items()
        ],
        others=sections,
    )
    return files | {".html": page}


def _section(species: str, found: Results, others: list[Run]) -> dict[str, Any]:
    counts = found.runs.variant.value_counts()
    sizes = counts[list(found.means)[:MOST_COLOURS]]
    drawn = found.runs.path[found.runs.variant.isin(sizes.index[sizes.cumsum() <= _MOST_CURVES])]
    variants = draw_variants(found.runs[found.runs.path.isin(drawn)], list(sizes.index))
    # Each algorithm's training score is another thing, so those of several are not compared.
    methods = {own.get("algo.name") for own in found.runs.settings}
    runs = [*drawn, *others] if others or variants.missing or len(methods) == 1 else []
    spent = found.runs.groupby("variant")[["agent_steps", "cpu_seconds"]].mean()
    curves = draw_comparison(named(runs), bands=False) if runs else None
    return {
        "species": species,
        "variants": None if variants.missing else picture(variants, _VARIANTS),
        "curves": picture(curves, _CURVES) if curves and not curves.missing else None,
        "measure": found.measure,
        "verdict": verdict(found),
        "means": [
            [name, counts[name], *_cells(mean), *map(_number, spent.loc[name])]
            for name, mean in found.means.items()
        ],
        "improvements": [
            [*pair, *_cells(found.improvements[pair])]
            for pair in itertools.combinations(list(found.means)[:MOST_COMPARED], 2)
        ],
    }


def draw_estimates(by_species: Mapping[str, Results]) -> Chart:
    """A row of panels for each species."""
    shown = [list(found.means)[:MOST_COMPARED] for found in by_species.values()]
    lines = max(_label(name).count("\n") + 1 for names in shown for name in names)
    height = sum(1.4 + len(names) * (0.2 + 0.16 * lines) for names in shown)
    columns = 1 + any(len(names) > 1 for names in shown)
    lows = (mean.low for found in by_species.values() for mean in found.means.values())
    title = "Variants" if all(map(math.isnan, lows)) else "Variants, with 95% intervals"
    figure, panels = drawing.chart(title, height, len(shown), columns)
    for row, ((species, found), names) in enumerate(zip(by_species.items(), shown, strict=True)):
        means, *others = panels[row * columns : (row + 1) * columns]
        _draw_rows(means, {name: found.means[name] for name in names}, names)
        means.set_xlabel(textwrap.fill(f"interquartile mean of {found.measure}", 40))
        means.set_title(species, loc="left", size=10, parse_math=False)
        for axes in others:
            _draw_rows(
                axes, {name: found.improvements[names[0], name] for name in names[1:]}, names
            )
            axes.axvline(0.5, color=drawing.FAINT, linewidth=1, linestyle="--")
            axes.set(xlim=(-0.03, 1.03), xlabel="probability that the\ntop one improves on it")
            axes.tick_params(labelleft=False)
    figure.note(*notes_of(by_species))
    return figure


def _draw_rows(axes: Axes, estimates: Mapping[str, Estimate], rows: list[str]) -> None:
    for name, (value, low, high) in estimates.items():
        row = rows.index(name)
        axes.plot(
            [low, high],
            [row, row],
            color=palette.MEMBERS[0],
            lw=8,
            alpha=0.45,
            solid_capstyle="butt",
        )
        axes.plot(value, row, "|", color=drawing.INK, markersize=14, markeredgewidth=2)
    axes.set_yticks(range(len(rows)), map(_label, rows), parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(axis="x", color=drawing.GRID)


def _label(name: str) -> str:
    return textwrap.fill(drawing.shortened(name, 8 * _LETTERS), _LETTERS)


def _number(number: float) -> str:
    if math.isnan(number):
        return NONE
    return f"{number:,.4g}" if abs(number) < 1e3 else f"{number:,.0f}"


def _cells(estimate: Estimate) -> list[str]:
    value, low, high = map(_number, estimate)
    return [value, NONE if math.isnan(estimate.low) else f"{low} to {high}"]
