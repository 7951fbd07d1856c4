"""A sweep's variants over training, by the measure that they are ranked by."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter, NullFormatter

from forge.blade import palette
from forge.embyr.figures import drawing
from forge.embyr.figures.drawing import Chart
from forge.embyr.tables.aggregates import trimmed_mean

_COSTS = {"agent_steps": "agent-steps", "cpu_seconds": "CPU-seconds"}
_POINTS = 200


def draw_variants(runs: pd.DataFrame, variants: Sequence[str]) -> Chart:
    """For each task, a panel against steps and one against CPU time. `runs` is as in `Results`."""
    runs = runs[runs.variant.isin(variants) & (runs.curve.map(len) > 0)]
    if runs.empty:
        return drawing.blank(drawing.NO_SCORE)
    tasks = runs.groupby("task", sort=False)
    title = "Variants against steps and against CPU time"
    figure, panels = drawing.chart(title, 0.5 + 3.6 * len(tasks), len(tasks), 2, sharey="row")
    for row, (task, of_task) in enumerate(tasks):
        for axes, (cost, label) in zip(panels[2 * row :], _COSTS.items(), strict=False):
            entries = []
            for variant, own in of_task.groupby("variant", sort=False):
                colour = palette.member_colour(variants.index(str(variant)))
                curves = [curve.set_index(cost).score for curve in own.curve]
                for curve in curves:
                    drawing.line(axes, curve, color=colour, linewidth=0.6, alpha=0.5, markersize=2)
                line = drawing.line(axes, _middle(curves), color=colour, linewidth=2.2, zorder=3)
                entries.append((line, drawing.shortened(str(variant))))
            axes.set(xscale="log", xlabel=f"{label} (logarithmic)")
            axes.set_ylabel(" or ".join(of_task.measure.unique()), parse_math=False, wrap=True)
            axes.xaxis.set_major_formatter(
                EngFormatter(sep="") if cost == "agent_steps" else "{x:g}"
            )
            if np.divide(*axes.get_xlim()[::-1]) > 10:  # Else there may be no major tick.
                axes.xaxis.set_minor_formatter(NullFormatter())
            axes.grid(color=drawing.GRID)
        drawing.legend(panels[2 * row], entries, below=True)
        if len(tasks) > 1:
            name = drawing.shortened(str(task))
            panels[2 * row].set_title(name, loc="left", size=10, parse_math=False)
    figure.set_figheight(figure.get_figheight() + 0.2 * len(variants) * len(tasks))
    return figure


def _middle(curves: list[pd.Series]) -> pd.Series:
    """The interquartile mean over seeds. A run that has ended keeps its last score."""
    start, end = (max(curve.index[at] for curve in curves) for at in (0, -1))
    places = np.geomspace(start, end, _POINTS if end > start else 1)
    samples = [np.interp(np.log(places), np.log(own.index.to_numpy(float)), own) for own in curves]
    return pd.Series(trimmed_mean(np.array(samples), 0), places)
