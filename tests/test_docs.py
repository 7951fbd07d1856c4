"""The manual and the launch script, run as a user would run them. `make docs` checks its links."""

import re
import runpy
import shlex
import sys

import click
import pytest

import forge
from forge.cli import main
from forge.core.errors import InputError
from forge.trinity import Config, load_config
from forge.trinity.recipes import RECIPES
from tests.helpers import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def each_page_with(found):
    pages = [page for page in PAGES if found(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def commands(page):
    """The words after `forge`, up to a pipe or a redirection, for each command in a shell block."""
    found = []
    for line in "".join(examples(page, "sh")).replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";|&<>")
        lexer.whitespace_split = True
        words = None
        for word in lexer:
            if not word.strip(";|&<>"):
                words = None
            elif word.endswith("[@]}"):  # An array of further flags
                continue
            elif words is not None:
                words.append(word)
            elif word == "forge":
                found.append(words := [])
    return [words for words in found if words]


def check_command(words):
    """Parse a command, and check its recipe, its algorithm and its settings. Nothing is run."""
    if {"--help", "--version"} & set(words):
        return
    name, command, rest = main.resolve_command(click.Context(main), words)
    # These flags import the reader's own code as they are parsed.
    rest = ["--env" if word == "--trinity" else word for word in rest]
    given = command.make_context(name, rest).params
    recipe = given.get("recipe")
    config = Config() if recipe is None or recipe.endswith(".toml") else load_config(recipe)
    settings = {"algo.name": given["algo"]} if isinstance(given.get("algo"), str) else {}
    if "=" in settings.get("algo.name", ""):  # One for each species
        settings = {}
    config = config.updated(settings | given.get("settings", {}))
    for key, values in given.get("vary", {}).items():
        for value in values:
            config.updated({key: value})


def test_the_page_of_settings_is_current():
    written = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))["page"]()
    assert (ROOT / "docs" / "settings.md").read_text() == written


def test_the_readmes_links_lead_to_pages_and_headings():
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", README.read_text())
    assert len(links) > 10
    for name, anchor in links:
        text = (ROOT / name if name else README).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], anchor


def test_the_page_of_commands_names_every_command_and_recipe():
    text = (ROOT / "docs" / "commands.md").read_text()
    assert [name for name in main.commands if f"`forge {name}" not in text] == []
    assert [name for name in RECIPES if f"`{name}`" not in text] == []


def test_the_example_config_loads(tmp_path):
    (text,) = examples(ROOT / "docs" / "commands.md", "toml")
    (tmp_path / "mine.toml").write_text(text)
    assert load_config(tmp_path / "mine.toml").world.combat


@each_page_with(commands)
def test_the_commands_parse(page):
    for words in commands(page):
        check_command(words)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("forge trian forage", "trian"),
        ("forge train forrage", "forrage"),
        ("forge train --algo sarsa", "sarsa"),
        ("cd logs && forge train \\\n  --second 5  # A comment", "--second"),
        ("forge eval logs/a --set optim.rate=1 | tee a.txt", "optim.rate"),
        ("forge sweep --run logs/a --vary algo.discount=0.9,2", "algo.discount"),
    ],
)
def test_a_wrong_command_in_a_page_is_found(line, named, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```sh\n{line}\n```\n")
    (words,) = commands(page)
    with pytest.raises((click.UsageError, InputError), match=named):
        check_command(words)


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.slow
@each_page_with(lambda page: examples(page, "python"))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page, "python")), {"__name__": "__main__"})
    runs = list(tmp_path.glob("logs/*"))
    assert bool(runs) == any("logs/" in example for example in examples(page, "python"))
    assert all(forge.status(run)["updates"] for run in runs)


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.slow
def test_the_launch_script_trains_branches_and_evaluates(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["forage.py", str(tmp_path), "--seconds", "1"])
    runpy.run_path(str(ROOT / "experiments" / "forage.py"))
    assert "Lifetime on unseen maps" in capsys.readouterr().out
    assert forge.load_run(tmp_path).events.kind.tolist() == ["branch"]
