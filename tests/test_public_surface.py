"""What has been released must stay. `public_surface.txt` records it."""

import dataclasses
import inspect
import json
import re

import pytest
from click.testing import CliRunner

import forge
from forge.blade.world.scripted import SCRIPTS
from forge.cli import main
from forge.ethyr.torch.server.updaters import UPDATERS
from forge.trinity import Config
from forge.trinity.config.training import ALGORITHMS
from forge.trinity.recipes import RECIPES
from tests.public_names import RECORD, public_names, recorded

# These take further arguments, which are private.
PARTLY_PUBLIC = {
    *("forge.trinity.Config", "forge.trinity.load_config", "forge.trinity.layers.Encoder"),
    *("forge.blade.lib.log.Quill", "forge.ethyr.torch.save.Saver", "Native.run"),
    *("Algorithm.compete", "Quill.scrawl", "Quill.close", "ManualAdam.step", "ManualSGD.step"),
    *("ParameterServer.pull", "ParameterServer.push", "ParameterServer.add", "Run.read_lives"),
}
PYTHON_ONLY = {"assign", "weights"}


def has(owner, name):
    """Attributes of instances count, without making any."""
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(base)
        or re.search(rf"self\.{name}\b[\w., ]*(: [^=\n]+)? = ", inspect.getsource(base))
        for base in getattr(owner, "__mro__", ())
        if base.__module__.startswith("forge.")
    )


def parameters(function):
    """As in its definition, with `=` for a default and no types."""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return re.findall(r"[^(), ]+", str(inspect.Signature(bare)).replace("=0", "="))


def public_parameters(path, owner, name, arguments):
    found = getattr(owner, name, None)
    if not (arguments or inspect.isfunction(found)):
        return []  # An attribute, or a class that users give no arguments
    words = parameters(found)
    return [w for w in words if w.rstrip("=") in arguments] if path in PARTLY_PUBLIC else words


def python_surface():
    """The recorded names that exist, and any others that a public module has in `__all__`."""
    surface = {}
    for path, owner, name, arguments in public_names():
        if inspect.ismodule(owner):
            surface = {f"{owner.__name__}.{each}": [] for each in owner.__all__} | surface
        if has(owner, name):
            surface[path] = public_parameters(path, owner, name, arguments)
    return surface


def choices_surface():
    config = Config()
    surface = {"recipes": RECIPES, "scripts": SCRIPTS, "algorithms": ALGORITHMS}
    surface |= {f"updater {name}": kind.defaults for name, kind in UPDATERS.items()}
    for name in config.flat():
        section, _, key = name.rpartition(".")
        fields = dataclasses.fields(getattr(config, section) if section else config)
        surface.setdefault(f"settings {section}".strip(), []).append(key)
        if choices := next(field for field in fields if field.name == key).metadata["choices"]:
            surface[f"choices {name}"] = choices
    return surface


def keys(result, prefix=""):
    for key, value in result.items():
        yield prefix + key
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, dict):
            yield from keys(inner, f"{prefix}{key}.")


def command_surface(run, folder):
    surface = {}
    for name, command in main.commands.items():
        words = [word for own in command.params for word in own.opts + own.secondary_opts]
        surface[f"forge {name}"] = [word for word in words if word.startswith("-")]
    for name, *flags in [
        ["status"],
        ["eval", "--ticks", 20],
        ["tournament", "scripted:still", "--ticks", 20, "--worlds", 2],
        ["replay", "--ticks", 1, "--warmup", 0, "--out", folder / "replay.html"],
    ]:
        result = CliRunner().invoke(main, list(map(str, [name, run, *flags, "--json"])))
        assert result.exit_code == 0, (name, result.output, result.exception)
        surface[f"json {name}"] = keys(json.loads(result.stdout))
    return surface


@pytest.fixture(scope="module")
def present(unbroken, tmp_path_factory):
    commands = command_surface(unbroken, tmp_path_factory.mktemp("surface"))
    surface = python_surface() | commands | choices_surface()
    return {name: list(words) for name, words in surface.items()}


@pytest.fixture(scope="module")
def released():
    return recorded()


def beyond(surface, other):
    """What `surface` has and `other` lacks, as lines of the record."""
    extra = {name: [w for w in surface[name] if w not in other.get(name, ())] for name in surface}
    return "\n".join(
        " ".join([f"{name}:", *words])
        for name, words in extra.items()
        if words or name not in other
    )


def test_nothing_that_was_released_has_gone(released, present):
    gone = beyond(released, present)
    assert not gone, f"Users rely on these:\n{gone}"


def test_all_that_is_public_is_recorded(released, present):
    new = beyond(present, released)
    assert not new, f"If these are meant to last, add them to {RECORD.name}:\n{new}"


def test_positional_arguments_keep_their_places(released):
    for name, words in python_surface().items():
        before = released.get(name, [])
        places = next((i for i, word in enumerate(before) if word[0] == "*"), len(before))
        assert words[:places] == before[:places], name


def test_each_public_name_of_a_module_is_in_its_all():
    for path, owner, name, _ in public_names():
        assert not inspect.ismodule(owner) or name in owner.__all__, path


@pytest.mark.parametrize("name", main.commands)
def test_a_command_and_its_function_take_the_same_arguments(name):
    function = getattr(forge, {"eval": "evaluate"}.get(name, name))
    flags = {own.name for own in main.commands[name].params} - {"as_json"}
    assert flags == inspect.signature(function).parameters.keys() - PYTHON_ONLY


def docstring(documented):
    """A class's must be its own, and not a base's or the signature that a dataclass is given."""
    if not inspect.isclass(documented):
        return inspect.getdoc(documented) or ""
    if not documented.__doc__ or documented.__doc__.startswith(f"{documented.__name__}("):
        return ""
    return f"{documented.__doc__}\n{vars(documented).get('__init__', lambda: None).__doc__ or ''}"


def unexplained(documented, arguments, public):
    """The `arguments` that a docstring leaves out.

    An argument is explained by an entry under `Args:`, by its name in backticks, or by a reference
    such as "as for `train`" to something in `public` that explains it.
    """
    text = docstring(documented)
    entries = " ".join(re.findall(r"^ +([\w*, ]+):", text.partition("Args:")[2], re.MULTILINE))
    named = re.findall(r"\w+", entries) + re.findall(r"`\**(\w+)", text)
    missing = [name for name in arguments if name not in named]
    for name in re.findall(r"[Aa]s\s+for\s+`(?:forge\.)?([\w.]+)`", text):
        if public.get(name, documented) is not documented:
            missing = unexplained(public[name], missing, public)
    return missing


def test_a_docstring_explains_each_public_function_and_argument():
    public = {
        name if inspect.ismodule(owner) else path: getattr(owner, name, None)
        for path, owner, name, _ in public_names()
    }
    gaps = {}
    for path, owner, name, arguments in public_names():
        documented = owner if name == "__init__" else getattr(owner, name, None)
        if not (inspect.isfunction(documented) or inspect.isclass(documented) or arguments):
            continue  # An attribute or a constant
        names = [word.lstrip("*") for word in arguments if word != "*"]
        if not docstring(documented):
            gaps[path] = "no docstring"
        elif missing := unexplained(documented, names, public):
            gaps[path] = missing
    assert not gaps, "\n".join(f"{path}: {gap}" for path, gap in gaps.items())


def test_an_argument_that_a_docstring_leaves_out_is_found():
    def function(size, rate, seed, width):
        """Uses `rate`, at any width. The other arguments are as for `train`.

        Args:
            size: How many.
        """

    arguments = ["size", "rate", "seed", "width"]
    assert unexplained(function, arguments, {"train": forge.train}) == ["width"]
    assert unexplained(function, arguments, {}) == ["seed", "width"]
