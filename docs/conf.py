"""How Sphinx builds the manual. `make docs` runs it, and fails on any warning."""

import sys
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent
sys.path[:0] = [str(DOCS), str(DOCS.parent)]

project = "Forge"
extensions = ["myst_parser", "sphinx_click", "public_api"]
default_role = "literal"  # Docstrings put code between single backticks, as Markdown does.
myst_heading_anchors = 4
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "Forge"
html_show_copyright = False
html_copy_source = False
html_use_index = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]


def escape_at_signs(app: Any, context: Any, lines: list[str]) -> None:
    """Keep `DIR@CELL` in a command's help from becoming a link to an email address."""
    lines[:] = [line.replace("@", r"\@") for line in lines]


def setup(app: Any) -> None:
    app.connect("sphinx-click-process-description", escape_at_signs)
