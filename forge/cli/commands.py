"""The commands, and how errors become exit statuses."""

import gc
import json
import os
import signal
from collections.abc import Mapping
from typing import Any

import click

import forge
from forge.cli import options
from forge.core.errors import ForgeError, InputError
from forge.embyr.text.readable import readable_score
from forge.embyr.text.standings import standings

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # At Python's 700, imports set off many collections.


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ForgeError as error:
            notes = [note for note in getattr(error, "__notes__", ()) if "Traceback" not in note]
            click.echo("\n".join([f"Error: {error}", *notes]), err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="forge-pantheon")
def main() -> None:
    """Train populations of policies by reinforcement learning and neuroevolution."""
    # Cores are for workers, and only a process without threads can fork them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@main.command()
@click.argument("recipe", required=False, metavar="[RECIPE | FILE.toml]")
@click.option("--run", metavar="DIR", help="The run's folder. Default: a new one in logs/.")
@click.option("--seed", metavar="N", help="The seed of every random stream.")
@click.option("--members", metavar="P", help="Members of the population.")
@click.option("--from", "start", metavar="RUN|FILE", help="A run or checkpoint to build on.")
@options.best
@options.settings
@options.training
def train(recipe: str | None, as_json: bool, **flags: Any) -> None:
    """Start a run, from a recipe such as forage (the default) or cartpole, or from a file."""
    _show(forge.status(forge.train(recipe, **flags)), as_json)


@main.command()
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option("--size", metavar="D", help="Numbers in a row.")
@click.option("--start", metavar="X,Y,...|FILE.npy|RUN", help="The row to start from.")
@click.option("--bounds", metavar="LOW,HIGH", help="What every number of a row must be between.")
@click.option("--algo", metavar="NAME", help="A search, such as es or ga, or MODULE:CLASS.")
@click.option("--members", metavar="P", help="Rows in a generation.")
@click.option("--recipe", metavar="RECIPE|FILE.toml", help="Settings. Default: function.")
@click.option("--run", metavar="DIR", help="The run's folder. Default: a new one in logs/.")
@click.option("--seed", metavar="N", help="The seed of every random stream.")
@options.settings
@options.running
def optimise(function: str, as_json: bool, **flags: Any) -> None:
    """Maximise a function of a vector, which is called a row, with a search."""
    _show(forge.status(forge.optimise(function, **flags)), as_json)


@main.command()
@click.argument("run", metavar="DIR")
@options.best
@options.settings
@options.training
def resume(run: str, as_json: bool, **flags: Any) -> None:
    """Continue a run. With no limit given, its last limits apply."""
    _show(forge.status(forge.resume(run, **flags)), as_json)


@main.command()
@click.argument("run", metavar="DIR")
@options.as_json
def status(run: str, as_json: bool) -> None:
    """Show how a run stood at its latest checkpoint."""
    _show(forge.status(run), as_json)


@main.command()
@click.argument("run", metavar="DIR")
def archive(run: str) -> None:
    """Print a run's elites as CSV. Other commands take one as DIR@CELL, or DIR@best."""
    if (elites := forge.archive(run)).empty:
        raise InputError(f"{run} holds no elites.")
    click.echo(elites.to_csv(index=False), nl=False)


@main.command()
@click.argument("run", metavar="DIR")
def front(run: str) -> None:
    """Print a run's Pareto front as CSV. Other commands take a point as DIR@front:POINT."""
    if (points := forge.front(run)).empty:
        raise InputError(f"{run} holds no Pareto front.")
    click.echo(points.to_csv(index=False), nl=False)


@main.command("eval", cls=options.SeveralMaps)
@click.argument("run", metavar="DIR")
@options.best
@click.option("--maps", multiple=True, metavar="FILE...", help="Default: unseen, generated maps.")
@click.option(
    "--ticks",
    metavar="N",
    help="Score the lives that begin in N ticks. Default: 2000 in the survival world.",
)
@click.option(
    "--episodes",
    metavar="N",
    help="Or N episodes of each member, or of an evolution strategy's centre. Default: 100.",
)
@click.option("--member", metavar="N", help="Play only this member, or the `champion`.")
@click.option("--greedy", is_flag=True, help="Take the likeliest action, and do not sample.")
@options.play_seed
@click.option("--device", default="cpu", metavar="DEV", help="cpu, cuda or cuda:N.")
@click.option("--progress/--no-progress", default=True, help="Show progress if it takes long.")
@options.settings
@options.own_code
@options.as_json
def evaluate(run: str, as_json: bool, **flags: Any) -> None:
    """Score a run's members together. DIR may also be scripted:NAME."""
    _show(forge.evaluate(run, **flags), as_json)


@main.command()
@click.argument("entries", nargs=-1, required=True, metavar="ENTRY...")
@click.option("--agents", metavar="N", help="A world's cap. Default: the entries' largest.")
@click.option("--ticks", metavar="N", help="Score the lives that begin in N ticks. Default: 1000.")
@click.option("--worlds", metavar="N", help="Default: 16 survival worlds, or else 64 episodes.")
@options.play_seed
@options.best
@click.option("--csv", metavar="FILE", help="Also write the result there.")
@options.settings
@options.env
@options.networks
@options.algos
@options.trinities
@click.option("--pairs", is_flag=True, help="Give every two entries worlds of their own.")
@click.option("--past", metavar="N", help="Add this many of each run's earlier checkpoints.")
@click.option("--kin", is_flag=True, help="Make all the members of an entry kin.")
@options.as_json
def tournament(entries: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Compare runs, checkpoint files and scripted:NAME in shared, unseen worlds."""
    result = forge.tournament(*entries, **flags)
    if as_json:  # An interval may be open at one end, and JSON has no infinity.
        click.echo(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))
    else:
        click.echo(standings(result))


@main.command()
@click.option(
    "--env",
    required=True,
    metavar="SPEC",
    help="compiled:NAME, gym:ID, envpool:ID or MODULE:CALLABLE.",
)
@options.network
@options.algo
@click.option("--ticks", metavar="N", help="Ticks to play. Default: 1000.")
@options.settings
@options.as_json
def check(as_json: bool, **flags: Any) -> None:
    """Try an environment, and a network in it, and say what is wrong."""
    result = forge.check(**flags)
    warnings = [] if as_json else result.pop("warnings")
    _show(result, as_json)
    if not as_json:
        click.echo("\n" + ("\n".join(f"Warning: {w}" for w in warnings) or "Nothing is wrong."))


def _show(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(result))
        return
    plain = {name: value for name, value in result.items() if name != "species"}
    if "champion" in plain:  # It says the same in words.
        del plain["best_member"]
    is_bound = plain.pop("score_is_lower_bound", False)
    width = max(map(len, plain), default=0)
    for name, value in plain.items():
        is_score = name.endswith("score") and isinstance(value, float)
        text = readable_score(value, ",.1f") if is_score else _readable(value)
        if name == "score" and is_bound:
            text = f"at least {text}"
        click.echo(f"{name.replace('_', ' '):<{width}}  {text}")
    for name, own in result.get("species", {}).items():
        click.echo(f"\nThe species {name}")
        _show(own, as_json)


def _readable(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(
            f"{name} {f'{item:.3g}' if isinstance(item, float) else item}"
            for name, item in value.items()
        )
    if isinstance(value, list):
        return "  ".join(map(_readable, value))
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"
    return "none yet" if value is None else str(value)
