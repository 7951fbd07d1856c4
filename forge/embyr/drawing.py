"""What the figures share. None of them touches pyplot, a display or matplotlib's settings."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter

from forge.blade import palette
from forge.blade.observed import MATERIAL_NAMES

INK, FAINT, ABSENT, GRID = "#22272e", "#8c959f", "#d0d5db", "#e4e7eb"
VALUE_COLOURS, VISIT_COLOURS = "viridis", "magma_r"
MOST_COLOURS = len(palette.MEMBERS)
WIDTH = 9.0

_DOTS_PER_INCH = 130
_LONGEST_NAME = 56
_MARGIN = 2


class Chart(Figure):
    """A figure that shows in a notebook by itself."""

    missing: str | None = None
    """Why there was nothing to draw, if so."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():  # A name may be in a script that the font lacks.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            FigureCanvasAgg(self).print_png(buffer)  # `savefig` would draw it twice.
        return buffer.getvalue()

    _repr_png_ = png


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
    panels = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(FAINT)
        axes.tick_params(color=FAINT, labelsize=9)
        axes.set_axisbelow(True)
    return figure, panels


def blank(reason: str) -> Chart:
    """Stands in for a figure, so that one notebook or report suits every run."""
    figure = Chart((WIDTH, 0.8), facecolor="white", dpi=_DOTS_PER_INCH)
    figure.text(0.5, 0.5, textwrap.fill(reason, 100), ha="center", va="center", parse_math=False)
    figure.missing = reason
    return figure


def over_training(axes: Axes, label: str) -> None:
    axes.set(xlabel="agent-steps", ylabel=label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(color=GRID)


def legend(
    place: Axes | Figure, entries: Sequence[tuple[Artist | tuple[Artist, ...], str]], **options: Any
) -> None:
    """The labels are set afterwards, as matplotlib drops `_a` and typesets `$a$`."""
    if isinstance(place, Axes):
        options = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)} | options
    handles: list[Any] = [handle for handle, _ in entries]
    box = place.legend(handles, ["."] * len(handles), frameon=False, fontsize=9, **options)
    for text, (_, label) in zip(box.get_texts(), entries, strict=True):
        text.set(text=shortened(label), parse_math=False)


def shortened(name: str, most: int = _LONGEST_NAME) -> str:
    """One line. Names tend to differ at their ends, so the middle goes."""
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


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
