"""Draw `docs/images/speed.svg` from the tables of `docs/performance.md`. It measures nothing.

Every row under the heading `SECTION` is drawn, so the chart cannot leave out a loss.
"""

import re
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.common import ROOT

PAGE, PICTURE = ROOT / "docs" / "performance.md", ROOT / "docs" / "images" / "speed.svg"
SECTION = "Against other libraries"
FASTER, SLOWER, INK = "#2a6fb0", "#d9651f", "#222222"
TICKS = (0.5, 1, 2, 4, 8, 16, 32, 64)


class Bar(NamedTuple):
    work: str
    ratio: str
    """As the table has it: a median, which its lowest and highest rounds may follow."""


def bars(page: str) -> dict[str, list[Bar]]:
    """The rows of the section's tables, under the heading of each."""
    section = page.partition(f"\n## {SECTION}\n")[2].partition("\n## ")[0]
    groups = {}
    for part in section.split("\n### ")[1:]:
        heading, *lines = part.replace("`", "").splitlines()
        header, _, *rows = (line.strip("| ").split(" | ") for line in lines if line.startswith("|"))
        groups[heading] = [Bar(row[0], row[header.index("Ratio")]) for row in rows]
    return groups


def draw(groups: dict[str, list[Bar]]) -> Figure:
    lines = sum(1.4 + len(group) for group in groups.values())
    figure = Figure((8.4, 1.1 + 0.205 * lines), layout="constrained")
    axes, line = figure.subplots(), 0.0
    beside = {"transform": axes.get_yaxis_transform(), "va": "center", "ha": "right"}
    for heading, group in groups.items():
        line += 1.4
        axes.text(-0.01, line, heading, weight="bold", **beside)
        for bar in group:
            line += 1
            ratio, *ends = map(float, re.findall(r"[\d.]+", bar.ratio))
            axes.barh(line, ratio - 1, 0.7, left=1, color=FASTER if ratio >= 1 else SLOWER)
            axes.plot(ends, [line] * len(ends), color=INK, linewidth=0.9, marker="|", markersize=4)
            axes.text(-0.01, line, bar.work, **beside)
            axes.text(1.07, line, bar.ratio.split()[0], **beside)
    axes.axvline(1, color=INK, linewidth=1)
    axes.set(xscale="log", xlim=(TICKS[0], 1.25 * TICKS[-1]), ylim=(line + 1, 0.6), yticks=[])
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.tick_params(labeltop=True, length=0)
    axes.grid(axis="x", color="#dddddd")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    axes.set_title("Forge's speed divided by the other library's", weight="bold")
    axes.set_xlabel("One CPU core, log scale. Lines span the lowest and highest rounds.")
    key = [
        Patch(color=FASTER, label="Forge is faster"),
        Patch(color=SLOWER, label="Forge is slower"),
    ]
    axes.legend(handles=key, loc="upper right", edgecolor="none", framealpha=1)
    return figure


def main() -> None:
    # Text stays text, and the file changes only when the figures do.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "speed"}):
        draw(bars(PAGE.read_text())).savefig(PICTURE, metadata={"Date": None})


if __name__ == "__main__":
    main()
