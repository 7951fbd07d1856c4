"""The command that trains a grid of runs."""

import json
from collections import Counter
from typing import Any

import click

import forge
from forge.cli import options
from forge.core.errors import ForgeError, InputError, brief, shortened
from forge.core.literals import split_values


def _parse_axes(context: click.Context, flag: click.Parameter, pairs: tuple[str, ...]) -> Any:
    axes = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.lstrip("\ufeff").partition("="))
        if not (key and equals):
            raise InputError(f"--vary takes section.key=value,value,..., not {brief(pair)}.")
        if key in axes:
            raise InputError(f"{shortened(key)} is varied twice.")
        words = split_values(shortened(key), text) if text else []
        if not all(words):
            raise InputError(f"--vary {brief(pair)} has an empty value.")
        axes[key] = [options.read_setting(key, word) for word in words]
    return axes


@click.command()
@click.argument("recipe", required=False, metavar="[RECIPE | FILE.toml]")
@click.option("--run", required=True, metavar="DIR", help="The folder for all of the runs.")
@click.option("--seeds", default="1", metavar="N", help="Seeds for each variant. Default: 1.")
@click.option(
    "--vary",
    multiple=True,
    metavar="SECTION.KEY=A,B,...",
    callback=_parse_axes,
    help="Values to try. If it is repeated, all combinations are.",
)
@options.metric
@click.option("--jobs", metavar="N", help="Runs at once. Default: as many as the cores hold.")
@click.option("--seed", metavar="N", help="The first seed. Default: 0.")
@click.option("--members", metavar="P", help="Members of each population.")
@options.settings
@options.training
def sweep(recipe: str | None, as_json: bool, **flags: Any) -> None:
    """Train a run for each seed and combination of values. Given again, it goes on."""
    result = forge.sweep(recipe, **flags)
    states = Counter(run["state"] for run in result["runs"])
    summary = ", ".join(f"{number:,} {state}" for state, number in states.items())
    click.echo(json.dumps(result) if as_json else summary)
    if failed := [f"{run['run']}: {run['error']}" for run in result["runs"] if run["error"]]:
        raise ForgeError("\n  ".join(["These runs failed:", *failed]))
