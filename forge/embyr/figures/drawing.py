"""What the figures share. None of them touches pyplot, a display or matplotlib's settings."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import ScaledTranslation

from forge.blade import palette
from forge.blade.observed import MATERIAL_NAMES
from forge.embyr.tables.curves import LIFETIME

INK, FAINT, ABSENT, GRID = "#22272e", "#8c959f", "#d0d5db", "#e4e7eb"
VALUE_COLOURS, VISIT_COLOURS = "viridis", "magma_r"
MOST_COLOURS = len(palette.MEMBERS)
WIDTH = 9.0
POINTS = 100
NO_SCORE = "No score has been logged yet."

_DOTS_PER_INCH = 130
_LONGEST_NAME = 56
_FEW_POINTS = 12  # So few that each gets a mark; a line through one point would not show.
_MARGIN = 2
_NOTE_LETTERS, _NOTE_LINE = 14, 0.17  # Letters an inch, and inches a line.
_AXIS_LABELS = 0.45  # Inches below a panel.

Entries = Sequence[tuple[Artist | tuple[Artist, ...], str]]


class Key(NamedTuple):
    entries: Entries
    columns: int


class Chart(Figure):
    """The Matplotlib `Figure` that each `plot_` function returns. It shows itself in a notebook."""

    missing: str | None = None
    """Why there was nothing to draw, if so."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.panels: list[Axes] = []
        self.keys: dict[Axes, Key] = {}
        self.notes: list[str] = []
        """What the figure cuts, pools or leaves out."""
        self._notes_height = 0.0

    def note(self, *sentences: str) -> None:
        self.notes += sentences
        if self.notes:
            self.write_below(self.notes)

    def write_below(self, sentences: Sequence[str]) -> None:
        """In place of what stood there. The figure grows, so that its panels keep their size."""
        width = int(_NOTE_LETTERS * self.get_figwidth())
        lines = [line for own in sentences for line in textwrap.wrap(printable(own), width)]
        self.supxlabel("\n".join(lines), x=0.01, ha="left", size=9, color=INK, parse_math=False)
        self.set_figheight(self.get_figheight() + _NOTE_LINE * len(lines) - self._notes_height)
        self._notes_height = _NOTE_LINE * len(lines)

    def png(self) -> bytes:
        buffer = io.BytesIO()
        with any_script():
            FigureCanvasAgg(self).print_png(buffer)  # `savefig` would draw it twice.
        return buffer.getvalue()

    _repr_png_ = png


@contextlib.contextmanager
def any_script() -> Iterator[None]:
    """For laying out text: a name may be in a script that the font lacks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def chart(
    title: str, height: float, rows: int = 1, columns: int = 1, **options: Any
) -> tuple[Chart, list[Axes]]:
    figure = Chart(
        (WIDTH, height),
        layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08),
        facecolor="white",
        dpi=_DOTS_PER_INCH,
    )
    figure.suptitle(title, x=0.01, ha="left", weight="bold", color=INK, parse_math=False)
    figure.panels = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in figure.panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(FAINT)
        axes.tick_params(color=FAINT, labelsize=9)
        axes.set_axisbelow(True)
    return figure, figure.panels


def blank(reason: str) -> Chart:
    """Stands in for a figure, so that one notebook or report suits every run."""
    figure = Chart((WIDTH, 0.8), facecolor="white", dpi=_DOTS_PER_INCH)
    figure.text(0.5, 0.5, textwrap.fill(reason, 100), ha="center", va="center", parse_math=False)
    figure.missing = reason
    return figure


def line(axes: Axes, curve: pd.Series, **style: Any) -> Any:
    marker = "o" if len(curve) <= _FEW_POINTS else None
    style = {"linewidth": 1.3, "markersize": 4, "marker": marker} | style
    return axes.plot(curve.index, curve, **style)[0]


def band(axes: Axes, low: pd.Series, high: pd.Series, **style: Any) -> Any:
    return axes.fill_between(low.index, low, high, linewidth=8 * (len(low) == 1), **style)


def finish_scores(axes: Axes, label: str) -> None:
    over_training(axes, label)
    axes.set_xlim(left=0)
    if label == LIFETIME:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.04)


def over_training(axes: Axes, label: str) -> None:
    axes.set(xlabel="agent-steps", ylabel=label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(color=GRID)


def legend(axes: Axes, entries: Entries, *, below: bool = False, columns: int = 1) -> None:
    """The labels are set afterwards, as matplotlib drops `_a` and typesets `$a$`."""
    figure = cast(Chart, axes.figure)
    figure.keys[axes] = Key(entries, columns)
    place: dict[str, Any] = {"bbox_to_anchor": (1.01, 1)}
    if below:
        lowered = axes.transAxes + ScaledTranslation(0, -_AXIS_LABELS, figure.dpi_scale_trans)
        place = {"bbox_to_anchor": (0, 0), "bbox_transform": lowered, "borderpad": 0}
        place |= {"columnspacing": 1.0, "borderaxespad": 0.3}
    handles: list[Any] = [handle for handle, _ in entries]
    style: dict[str, Any] = {"loc": "upper left", "ncols": columns, "frameon": False, "fontsize": 9}
    if any("\n" in label for _, label in entries):
        style["labelspacing"] = 1.1
    box = axes.legend(handles, ["."] * len(handles), **style, **place)
    for text, (_, label) in zip(box.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def shortened(name: str, most: int = _LONGEST_NAME) -> str:
    """One line. Names tend to differ at their ends, so the middle goes."""
    name = printable(name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def member_colours(members: Iterable[int]) -> dict[int, str]:
    """For up to eight members: their own colours or, if two would share one, one each in turn."""
    own = {int(member): palette.member_colour(member) for member in members}
    return (
        own if len(set(own.values())) == len(own) else dict(zip(own, palette.MEMBERS, strict=False))
    )


def visit_colours() -> Colormap:
    """Without the palest part of the scale, so that one visit shows against none."""
    return ListedColormap(colormaps[VISIT_COLOURS](np.linspace(0.08, 1, 256)))


def value_range(values: np.ndarray) -> tuple[float, float]:
    """The ends of a colour scale. A few extreme tiles must not flatten the rest."""
    low, high = np.nanpercentile(values, (1, 99)).tolist()
    return low, max(high, low + 1e-6)


def framing(terrain: np.ndarray) -> list[int]:
    """Top, left, bottom and right (the last two exclusive) of a map without most of its lava."""
    land = np.argwhere(terrain != MATERIAL_NAMES.index("lava"))
    corners = (
        np.maximum(land.min(0) - _MARGIN, 0),
        np.minimum(land.max(0) + 1 + _MARGIN, terrain.shape),
    )
    return np.concatenate(corners).tolist()


def member_label(member: int) -> str:
    return f"member {member}" if member >= 0 else "no member"
