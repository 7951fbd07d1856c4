"""The commands that write something to look at."""

import json
from pathlib import Path
from typing import Any

import click

import forge
from forge.cli import options


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="DIR...")
@click.option("--out", default="report.html", metavar="FILE.html", help="Default: report.html.")
@options.metric
@click.option("--play/--no-play", default=True, help="Play each run, for its clip and maps.")
@options.best
@click.option("--ticks", metavar="N", help="Ticks to play for the maps. Default: 500.")
@options.play_seed
@options.env
@options.networks
@options.algos
@options.trinity
@options.as_json
def report(runs: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Write one page of figures for some runs, with the settings that differ."""
    show_file(forge.report(*runs, **flags), as_json)


@click.command()
@click.argument("run", metavar="DIR")
@click.option(
    "--out",
    default="replay.html",
    metavar="FILE",
    help=".html, .gif or .mp4. Default: replay.html.",
)
@click.option(
    "--member", metavar="N", help="The one that plays. With one agent, the default is the champion."
)
@options.best
@click.option("--ticks", metavar="N", help="Ticks to record. Default: 1000, or 200 for a clip.")
@click.option("--warmup", metavar="N", help="Ticks to play before that. Default: 200 if survival.")
@click.option("--maps", metavar="FILE", help="One map. Default: an unseen, generated one.")
@options.play_seed
@options.settings
@options.own_code
@options.as_json
def replay(run: str, as_json: bool, **flags: Any) -> None:
    """Record a world as a page, a GIF or an MP4. DIR may also be scripted:NAME."""
    show_file(forge.replay(run, **flags), as_json)


def show_file(path: Path, as_json: bool) -> None:
    written = {"out": str(path), "bytes": path.stat().st_size}
    click.echo(json.dumps(written) if as_json else click.format_filename(path))
