"""The Sphinx directive `public`, which shows the docstrings of names in the public surface.

Plain autodoc would also show the methods and arguments that are private but have no underscore.
"""

import functools
import importlib
import inspect
import re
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
STYLE = Config(napoleon_use_rtype=False)


class Public(SphinxDirective):
    """Its content is the names to show. A class comes with its public methods and attributes."""

    has_content = True

    def run(self) -> list[Node]:
        names = " ".join(self.content).split()
        return self.parse_text_to_nodes("\n".join(describe(name, name) for name in names))


def describe(path: str, title: str) -> str:
    owner, name, _ = PUBLIC[path]
    found = inspect.getattr_static(owner, name, None)
    is_member = inspect.isclass(owner)
    if is_member and not inspect.isfunction(found):
        return block("attribute", title, attribute_text(owner, name))
    found = getattr(owner, name)
    if not callable(found):
        return block("data", title, "")
    title += signature(found, PUBLIC.get(f"{name}.__init__", PUBLIC[path])[2])
    text = inspect.getdoc(found) or ""
    if inspect.isclass(found):
        return block("class", title, text, *members(found))
    return block("method" if is_member else "function", title, text)


def members(kind: type) -> Iterator[str]:
    """The attributes with no text of their own come first, in one line."""
    own = {name: path for path, (owner, name, _) in PUBLIC.items() if owner is kind}
    described = (kind.__doc__ or "").partition("Attributes:")[2]
    own = {name: path for name, path in own.items() if f" {name}: " not in described}
    methods = [name for name in own if inspect.isfunction(inspect.getattr_static(kind, name, None))]
    bare = [name for name in own if name not in methods and not attribute_text(kind, name)]
    if bare:
        yield "Attributes: " + ", ".join(f"`{name}`" for name in bare) + ".\n"
    for name in sorted(own, key=methods.__contains__):
        if name not in bare and name != "__init__":
            yield describe(own[name], name)


def attribute_text(kind: type, name: str) -> str:
    """The docstring of a property or an inner class, or the string that follows an attribute."""
    found = inspect.getattr_static(kind, name, None)
    if isinstance(found, property | functools.cached_property | type):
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
    docstring = re.sub(r"`?docs/([\w/-]+)\.md`?", r":doc:`/\1`", docstring)
    body = "\n\n".join([str(GoogleDocstring(docstring, STYLE)), *inner])
    return f".. py:{directive}:: {title}\n\n{textwrap.indent(body, '   ')}\n"


def warn_of_missing_names(app: Sphinx, env: BuildEnvironment) -> None:
    """A name that two modules export need be shown only once."""
    things = {
        path: (name, id(getattr(owner, name)))
        for path, (owner, name, _) in PUBLIC.items()
        if inspect.ismodule(owner) and not inspect.ismodule(getattr(owner, name))
    }
    shown = {things[path] for path in things.keys() & env.domains.python_domain.objects.keys()}
    for path in (path for path, thing in things.items() if thing not in shown):
        logging.getLogger(__name__).warning("%s is on no page under docs/api", path)


def setup(app: Sphinx) -> None:
    app.add_directive("public", Public)
    app.connect("env-check-consistency", warn_of_missing_names)
