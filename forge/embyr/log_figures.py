"""Figures that need only a run's log."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from forge.blade import palette
from forge.core.files import PathLike
from forge.embyr import comparison, drawing, mortality
from forge.embyr.curves import LIFETIME, learning_curve, measure
from forge.embyr.drawing import FAINT, GRID, INK, MOST_COLOURS, Chart
from forge.embyr.run import opened

_POINTS = 100
_FEW_POINTS = 12  # So few that each gets a mark; a line through one point would not show.
_MOST_LINES = 64
_SPREADS = {"worst to best": (0, 0.13), "middle half": (0.25, 0.3)}  # Quantile, and opacity.
_DASHES = ("-", "--", ":", "-.")
_CAUSE_COLOURS = ("#d9c58b", "#5a3028", "#8f6fc4")
_NO_LIVES = "No life has been logged yet."


def plot_learning(run: PathLike) -> Chart:
    """`learning_curve` as a line for each member or, with more than eight, as their spread."""
    run = opened(run)
    curve = learning_curve(run).dropna(subset="score")
    if curve.empty:
        return drawing.blank("No score has been logged yet.")
    label = measure(run)
    name = "Lifetime" if label == LIFETIME else "Return"
    figure, (axes,) = drawing.chart(f"{name} over training", 4.2)
    members = curve.drop(columns="score").rename(columns=lambda name: int(name[len("score_") :]))
    entries = [(_line(axes, curve.score, **_everyone(members.shape[1])), "all members")]
    if members.shape[1] > MOST_COLOURS:
        for part, (share, alpha) in _SPREADS.items():
            bounds = members.quantile(share, axis=1), members.quantile(1 - share, axis=1)
            band = _band(axes, *bounds, color=palette.MEMBERS[0], alpha=alpha)
            entries.append((band, f"{part} of {members.shape[1]:,}"))
    elif members.shape[1] > 1:
        for member in members.columns:
            line = _line(axes, members[member].dropna(), color=palette.member_colour(int(member)))
            entries.append((line, drawing.member_label(int(member))))
    _finish_scores(axes, label)
    drawing.legend(axes, entries)
    return figure


def plot_comparison(*runs: comparison.Runs) -> Chart:
    """`compare_runs` as a line and a band for each group, with a panel for each environment."""
    panels: dict[tuple[str, str], list[tuple[str, list[pd.Series]]]] = {}
    for group in comparison.groups(comparison.named(runs)):
        if curves := comparison.seed_curves(group, _POINTS):
            run = next(iter(group.runs.values()))
            env = comparison.flat_settings(run).get(
                "env.id", "survival" if measure(run) == LIFETIME else ""
            )
            panels.setdefault((env, measure(run)), []).append((group.label, curves))
    if not panels:
        return drawing.blank("No score has been logged yet.")
    heights = [max(3.8, 0.8 + 0.21 * len(groups)) for groups in panels.values()]
    title = "Runs compared: means over seeds, with 95% intervals"
    figure, places = drawing.chart(title, 0.4 + sum(heights), len(panels), height_ratios=heights)
    for axes, ((env, label), groups) in zip(places, panels.items(), strict=True):
        drawing.legend(axes, [_group(axes, index, *group) for index, group in enumerate(groups)])
        _finish_scores(axes, label)
        if len(panels) > 1:
            axes.set_title(drawing.shortened(env), loc="left", size=10, parse_math=False)
    return figure


def _group(axes: Axes, index: int, label: str, curves: list[pd.Series]) -> tuple[Any, str]:
    colour, dashes = palette.member_colour(index), _DASHES[index // MOST_COLOURS % len(_DASHES)]
    table = comparison.over_seeds(curves, _POINTS).set_index("agent_steps")
    line = _line(axes, table.score, color=colour, linestyle=dashes, linewidth=2)
    if len(curves) == 1:
        return line, drawing.shortened(label, 40)
    for curve in curves:
        _line(axes, curve, color=colour, linewidth=0.6, alpha=0.5, markersize=2)
    band = _band(axes, table.low, table.high, color=colour, alpha=0.18)
    return (band, line), f"{drawing.shortened(label, 44)} ({len(curves)} seeds)"


def plot_survival(run: PathLike, *, last: float = mortality.LAST) -> Chart:
    """`survival_curve` for all members together, and for each."""
    lives = mortality.exposures(opened(run), last)
    if lives.empty:
        return drawing.blank(_NO_LIVES)
    counts = f"{len(lives):,} lives, {(~lives.died).sum():,} of them unfinished"
    figure, (axes,) = drawing.chart(f"Survival in the last {last:.0%} of training: {counts}", 4.2)

    surviving = mortality.kaplan_meier(lives).surviving

    def steps(own: pd.DataFrame, **style: Any) -> Any:
        curve = surviving if own is lives else mortality.kaplan_meier(own).surviving
        return axes.step([0, *curve.index], [1, *curve], where="post", **style)[0]

    members = lives[lives.member >= 0].groupby("member")
    entries = [(steps(lives, **_everyone(len(members))), "all members")]
    if len(members) > MOST_COLOURS:
        shown = members.size().nlargest(_MOST_LINES).index
        lines = [steps(members.get_group(m), color=FAINT, linewidth=0.5, alpha=0.6) for m in shown]
        entries.append((lines[0], f"each of {len(lines)} members"))
    elif len(members) > 1:
        for member in members.size().index:
            line = steps(members.get_group(member), color=palette.member_colour(member))
            entries.append((line, drawing.member_label(member)))
    # A few very long lives would squeeze the rest into a corner.
    oldest = min(surviving.index[surviving < 0.005], default=surviving.index[-1])
    axes.set(xlabel="age (ticks)", ylabel="share still alive")
    axes.set(xlim=(0, 1.03 * max(oldest, 1)), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color=GRID)
    drawing.legend(axes, entries)
    return figure


def plot_causes(run: PathLike, *, last: float = mortality.LAST) -> Chart:
    """The shares of the causes of death, over training and for each member."""
    run = opened(run)
    history = mortality.causes_over_training(run, _POINTS // 2)
    recent = mortality.causes_of_death(run, last=last)
    if history.empty:
        lived = len(run.updates) and run.updates.lives.iloc[-1]
        return drawing.blank("This log holds no causes of death." if lived else _NO_LIVES)
    figure, (trend, members) = drawing.chart("Causes of death", 3.8, 1, 2, sharey=True)
    edges = np.array([0, *history.index])
    _stack(trend, history, edges[:-1], np.diff(edges), align="edge", antialiased=False)
    drawing.over_training(trend, "share of deaths")
    trend.set_title("over training", loc="left", size=10)
    trend.yaxis.set_major_formatter(PercentFormatter(1))
    trend.set(xlim=(0, edges[-1]), ylim=(0, 1))
    if len(recent) > _MOST_LINES:  # Neighbours are pooled, or the bars would be too thin to see.
        size = -(-(recent.index.max() + 1) // _MOST_LINES)
        pooled = recent.groupby(recent.index // size * size).sum()
        _stack(members, pooled, pooled.index, size, align="edge", antialiased=False)
    else:
        _stack(members, recent, recent.index, 0.8)
    members.set_title(f"in the last {last:.0%} of it", loc="left", size=10)
    members.set_xlabel("member")
    members.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    keys = [
        (Patch(color=colour), name) for name, colour in zip(history, _CAUSE_COLOURS, strict=True)
    ]
    drawing.legend(members, [(patch, str(name)) for patch, name in reversed(keys)])
    return figure


def _stack(axes: Axes, counts: pd.DataFrame, places: Any, widths: Any, **options: Any) -> None:
    shares = counts.to_numpy() / counts.to_numpy().sum(1, keepdims=True)
    for share, top, colour in zip(shares.T, shares.cumsum(1).T, _CAUSE_COLOURS, strict=True):
        axes.bar(places, share, widths, top - share, color=colour, **options)


def _everyone(members: int) -> dict[str, Any]:
    """Where members have colours, one of them is black."""
    if 1 < members <= MOST_COLOURS:
        return {"color": FAINT, "linewidth": 6, "alpha": 0.45, "markersize": 11}
    return {"color": INK, "linewidth": 2, "zorder": 3}


def _line(axes: Axes, curve: pd.Series, **style: Any) -> Any:
    marker = "o" if len(curve) <= _FEW_POINTS else None
    style = {"linewidth": 1.3, "markersize": 4, "marker": marker} | style
    return axes.plot(curve.index, curve, **style)[0]


def _band(axes: Axes, low: pd.Series, high: pd.Series, **style: Any) -> Any:
    return axes.fill_between(low.index, low, high, linewidth=8 * (len(low) == 1), **style)


def _finish_scores(axes: Axes, label: str) -> None:
    drawing.over_training(axes, label)
    axes.set_xlim(left=0)
    if label == LIFETIME:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.04)
