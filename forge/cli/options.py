"""Flags that commands share. Values stay text: the config converts and checks them."""

from collections.abc import Callable
from typing import Any

import click

from forge.core.errors import InputError, brief, shortened
from forge.core.imports import follow
from forge.core.literals import read_value, read_words


def _parse_settings(context: click.Context, flag: click.Parameter, pairs: tuple[str, ...]) -> Any:
    settings = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.lstrip("\ufeff").partition("="))
        if not equals:
            raise InputError(f"--set takes section.key=value, not {brief(pair)}.")
        settings[key if _is_untyped(key) else key.lower()] = read_setting(key, text)
    return settings


def read_setting(key: str, text: str) -> Any:
    return (read_value if _is_untyped(key) else read_words)(shortened(key), text)


def _is_untyped(key: str) -> bool:
    return key.lower().startswith("env.kwargs")


def _import_trinity(context: click.Context, flag: click.Parameter, path: str | None) -> Any:
    return None if path is None else follow(path, "trinity")


def _combine(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


best = click.option("--best", is_flag=True, help="Use the best checkpoint, not the latest.")
play_seed = click.option(
    "--seed", default="0", metavar="N", help="The seed of the maps and of play."
)
metric = click.option(
    "--metric",
    metavar="COLUMN",
    help="Rank a sweep by a logged column, such as qd_score. Default: champion.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="SECTION.KEY=VALUE",
    callback=_parse_settings,
    help="Change any setting. May be repeated.",
)
env = click.option(
    "--env",
    metavar="SPEC",
    help="compiled:NAME, gym:ID, envpool:ID or MODULE:CALLABLE that makes one.",
)
network = click.option("--network", metavar="MODULE:CALLABLE", help="Makes a network of your own.")
networks = click.option(
    "--network", multiple=True, metavar="MODULE:CALLABLE", help="A run's own. May be repeated."
)
algo = click.option("--algo", metavar="MODULE:CLASS", help="The Learner that a run trained with.")
algos = click.option(
    "--algo", multiple=True, metavar="MODULE:CLASS", help="A run's Learner. May be repeated."
)
trinity = click.option(
    "--trinity", metavar="MODULE:NAME", callback=_import_trinity, help="A Trinity of your own."
)
trinities = click.option(
    "--trinity",
    multiple=True,
    metavar="MODULE:NAME",
    callback=lambda context, flag, paths: [follow(path, "trinity") for path in paths],
    help="Has the Sword that a run acts through. May be repeated.",
)
own_code = _combine(env, network, algo, trinity)
running = _combine(
    click.option("--updates", metavar="N", help="Stop at this many updates in all."),
    click.option("--steps", metavar="N", help="Stop at this many agent-steps in all."),
    click.option("--seconds", metavar="S", help="Stop after this much training in this call."),
    click.option("--until-score", metavar="X", help="Stop when the smoothed score gets there."),
    click.option(
        "--callback",
        "callbacks",
        multiple=True,
        metavar="MODULE:NAME",
        help="A callback of your own. May be repeated.",
    ),
    click.option("--workers", metavar="N", help="Workers to divide the worlds among."),
    click.option("--backend", metavar="inline|process|ray", help="Where the workers run."),
    click.option("--ray-address", metavar="HOST:PORT", help="A Ray cluster to join, or auto."),
    click.option("--progress/--no-progress", default=True, help="Show progress as it trains."),
    as_json,
)
training = _combine(
    click.option(
        "--algo",
        metavar="NAME",
        help="ppo, pg, sac, td3, dqn, es, cmaes, pgpe, ars, ga, neat, map-elites, cma-mae, "
        "novelty, nsga2, cem-rl, pbt, selection, league or MODULE:CLASS.",
    ),
    click.option("--loss", metavar="MODULE:FUNCTION", help="A loss of your own."),
    click.option("--measures", metavar="MODULE:FUNCTION", help="Columns for archive.measures."),
    click.option("--device", metavar="DEV", help="cpu, cuda or cuda:N."),
    env,
    network,
    trinity,
    running,
)


class SeveralMaps(click.Command):
    """Lets `--maps` take every word up to the next flag, as a shell's `*.txt` gives them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        in_maps = False
        for word in args:
            if word.startswith("-"):
                in_maps = word.partition("=")[0] == "--maps"
            elif in_maps and spread[-1] != "--maps":
                spread.append("--maps")
            spread.append(word)
        return super().parse_args(ctx, spread)
