"""How Sphinx builds the manual. `make docs` runs it, and fails on any warning."""

import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent
sys.path[:0] = [str(DOCS), str(DOCS.parent)]

project = "Forge"
extensions = ["myst_parser", "sphinx_click", "public_api"]
default_role = "literal"  # Docstrings put code between single backticks, as Markdown does.
myst_heading_anchors = 4
smartquotes = False  # It would turn the two hyphens of a flag into a dash.
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 400

html_theme = "furo"
html_title = "Forge"
html_show_copyright = False
html_copy_source = False
html_use_index = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]
