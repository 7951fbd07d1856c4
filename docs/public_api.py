"""The Sphinx directive `public`, which shows the docstrings of names in the public surface.

Plain autodoc would also show the methods and arguments that are private but have no underscore.
"""

import functools
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from docutils.nodes import Node
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.ext.napoleon import Config, GoogleDocstring
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

from tests.public_names import GIVEN, public_names

PUBLIC = {path: (owner, name, arguments) for path, owner, name, arguments in public_names()}
PUBLIC |= {name: (importlib.import_module(home), name, []) for name, home in GIVEN.items()}
STYLE = Config(napoleon_use_ivar=True, napoleon_use_rtype=False)


class Public(SphinxDirective):
    """Its content is the names to show. A class comes with its public methods and attributes."""

    has_content = True

    def run(self) -> list[Node]:
        names = " ".join(self.content).split()
        return self.parse_text_to_nodes("\n".join(describe(name, name) for name in names))


def describe(path: str, title: str) -> str:
    owner, name, arguments = PUBLIC[path]
    found = inspect.getattr_static(owner, name, None)
    is_member = inspect.isclass(owner)
    if is_member and not inspect.isfunction(found):
        return block("attribute", title, attribute_text(owner, name))
    found = getattr(owner, name)
    if not callable(found):
        return block("data", title, "")
    title += "" if path in GIVEN else signature(found, arguments)
    text = inspect.getdoc(found) or ""
    if inspect.isclass(found):
        return block("class", title, text, *members(found))
    return block("method" if is_member else "function", title, text)


def members(kind: type) -> Iterator[str]:
    """The attributes with no text of their own come first, in one line."""
    own = {name: path for path, (owner, name, _) in PUBLIC.items() if owner is kind}
    methods = [name for name in own if inspect.isfunction(inspect.getattr_static(kind, name, None))]
    bare = [name for name in own if name not in methods and not attribute_text(kind, name)]
    if unnamed := [name for name in bare if f" {name}: " not in (kind.__doc__ or "")]:
        yield "Attributes include " + ", ".join(f"`{name}`" for name in unnamed) + ".\n"
    for name in sorted(own, key=methods.__contains__):
        if name not in bare and name != "__init__":
            yield describe(own[name], name)


def attribute_text(kind: type, name: str) -> str:
    """A property's docstring, or the string that follows an attribute's definition."""
    found = inspect.getattr_static(kind, name, None)
    if isinstance(found, property | functools.cached_property):
        return inspect.getdoc(found) or ""
    for base in (base for base in kind.__mro__ if base.__module__.startswith("forge.")):
        texts = ModuleAnalyzer.for_module(base.__module__).find_attr_docs()
        if lines := texts.get((base.__qualname__, name)):
            return "\n".join(lines)
    return ""


def signature(function: Any, arguments: list[str]) -> str:
    if not arguments:
        return "" if inspect.isclass(function) else "()"
    shown = [
        each.replace(annotation=each.empty, default=_Default.of(each))
        for each in inspect.signature(function).parameters.values()
        if each.name in [name.lstrip("*") for name in arguments]
    ]
    return str(inspect.Signature(shown))


class _Default(str):
    """A default as a reader would type it."""

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> Any:
        if (value := parameter.default) is parameter.empty:
            return value
        text = getattr(value, "__name__", repr(value))
        return cls("..." if "<" in text else text)

    __repr__ = str.__str__


def block(directive: str, title: str, docstring: str, *inner: str) -> str:
    body = "\n\n".join([str(GoogleDocstring(docstring, STYLE)), *inner])
    return f".. py:{directive}:: {title}\n\n{textwrap.indent(body, '   ')}\n"


def warn_of_missing_names(app: Sphinx, env: BuildEnvironment) -> None:
    shown = {path.rpartition(".")[2] for path in env.domains.python_domain.objects}
    for path, (owner, name, _) in PUBLIC.items():
        if inspect.ismodule(owner) and not (
            name in shown or inspect.ismodule(getattr(owner, name))
        ):
            logging.getLogger(__name__).warning("%s is on no page under docs/api", path)


def setup(app: Sphinx) -> None:
    app.add_directive("public", Public)
    app.connect("env-check-consistency", warn_of_missing_names)
