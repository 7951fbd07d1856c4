"""Playing what a run has learned."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.api.arguments import (
    Assign,
    BySpecies,
    OwnCode,
    as_list,
    count,
    output_file,
    spare_inputs,
    with_given,
)
from forge.api.own_code import code_for, for_each_species, given_for
from forge.blade.lib import run_files
from forge.core.errors import InputError, brief, unknown
from forge.core.files import PathLike, publish
from forge.core.imports import name_of
from forge.core.settings import to_number

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from forge.trinity import Config, Trinity
    from forge.trinity.acting.actor import Actor
    from forge.trinity.evaluation.entries import Entry


def evaluate(
    run: PathLike,
    *,
    member: int | str | None = None,
    best: bool = False,
    maps: PathLike | Sequence[PathLike] | None = None,
    ticks: int | None = None,
    episodes: int | None = None,
    greedy: bool = False,
    seed: int = 0,
    device: str = "cpu",
    settings: Mapping[str, Any] | None = None,
    env: OwnCode = None,
    network: BySpecies = None,
    algo: BySpecies = None,
    assign: Assign = None,
    trinity: Trinity | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Score a run's policies in new episodes or unseen worlds, without changing the run.

    All the members play, together where a world has several agents. To avoid a bias towards short
    lives, Forge chooses lives by when they begin, and plays each to its end. If a few last far
    longer than the rest it gives up on them. A mean lifetime then has `score_is_lower_bound` set,
    and a mean return is `None`.

    A run does not store code. If you trained it with your own `env`, `network`, `algo`, `assign`
    or `trinity`, give them again.

    Args:
        run: A run's folder, a checkpoint file, an elite such as `"RUN@best"`, or `"scripted:NAME"`.
        member: Play only this member, or with `"champion"` the policy that `load_policy` gives.
        best: Play the best checkpoint, in place of the latest.
        maps: Map files for the survival world. The default is generated terrain.
        ticks: Score the lives that begin in this many ticks. Where the score is lifetime, the
            default is 2,000.
        episodes: Score this many episodes of each member, in place of a number of `ticks`. Where
            the score is return, the default is 100. The members of an evolution strategy all hold
            its centre, so they share the episodes, rounded up to a whole number for each.
        greedy: Take the likeliest actions, in place of sampling.
        seed: The seed of the worlds and of the actions.
        device: `cpu`, `cuda` or `cuda:N`.
        settings: Changes to the run's settings, such as `env.kwargs` or the world's rules.
        env: The environment that the run trained in, if it is your own, or another to test in.
        network: Your network, or a dict of them by species.
        algo: Your subclass of `Learner`, or a dict of them by species.
        assign: Your function that says which member plays each agent.
        trinity: A `Trinity` with your `God` and `Sword`.
        progress: Whether to show progress if it takes long.

    Returns:
        A dict with the mean `score`, each member's score in `members`, and counts of what was
        played. A run of several species gives `{"species": {name: result}}`.
    """
    from forge.embyr.text.progress import now_and_then
    from forge.trinity.evaluation import scores
    from forge.trinity.trinity import checked

    if ticks is not None and episodes is not None:
        raise InputError("Give either ticks or episodes, not both.")
    ticks, episodes = count("ticks", ticks), count("episodes", episodes)

    code = for_each_species(run, {"env": env, "network": network, "algo": algo, "assign": assign})

    def play(one: PathLike) -> dict[str, Any]:
        config, script = open_for_play(one, best, maps, seed, device, settings, member, **code)
        return scores.evaluate(
            config,
            checked(trinity),
            script=script,
            ticks=ticks,
            episodes=episodes,
            greedy=greedy,
            progress=now_and_then("Evaluating") if progress else lambda line: None,
        )

    if folders := run_files.species(run):
        return {"species": {name: play(folder) for name, folder in folders.items()}}
    return play(run)


def tournament(
    *entries: PathLike | Sequence[PathLike],
    agents: int | None = None,
    ticks: int | None = None,
    worlds: int | None = None,
    seed: int = 0,
    best: bool = False,
    csv: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    env: OwnCode = None,
    network: BySpecies | Sequence[OwnCode] = None,
    algo: BySpecies | Sequence[OwnCode] = None,
    assign: Assign = None,
    trinity: Trinity | Sequence[Trinity] | None = None,
    pairs: bool = False,
    past: int | None = None,
    kin: bool = False,
) -> dict[str, Any]:
    """Play runs, checkpoints and scripts against each other, each with the same number of agents.

    If the environment has species, an entry plays one whole species, and meets the other species
    of every entry in turn. For example, the entries `A/species/adversary` and `B/species/agent`
    set one run's predators against another's prey.

    Args:
        *entries: Runs, single species' folders, checkpoint files and `"scripted:NAME"`. A script
            for one species is `"scripted:SPECIES/NAME"`.
        agents: The most agents in a survival world. The default is the entries' largest.
        ticks: Score the lives that begin in this many ticks. The default is 1,000. A world that has
            episodes plays only one.
        worlds: How many worlds to play. The default is 16 where the score is lifetime, and
            otherwise 64, each for one episode.
        seed: The seed of the worlds and of the actions.
        best: Play each run's best checkpoint, in place of its latest.
        csv: A file to write the result to.
        settings: Changes to the rules, in the sections `world` and `env.kwargs`.
        env: Your environment.
        network: Your network, or a list of them. Each entry takes the one that it trained with.
        algo: Your subclass of `Learner`, or a list of them.
        assign: Your function that says which member plays each agent.
        trinity: A `Trinity` with your `Sword`, or a list of them.
        pairs: Let every two entries meet alone. The result then has their `payoff` matrix, and
            any `cycles` in it.
        past: Add this many of each run's earlier checkpoints as entries.
        kin: Let the agents of one entry see each other as kin, even if their members differ.

    Returns:
        A dict. `entries` has each one's `name`, `score`, 95% `interval` and `rating`.
        `head_to_head[i][j]` is the share of worlds in which entry `i` outscored entry `j`. With
        species, `cross_play[i][j]` is the score of entry `i` among the other species of
        `against[j]`. Entries of several species give `{"species": {name: result}}`.
    """
    from forge.embyr.notebook import TournamentResult
    from forge.trinity.evaluation import tournaments
    from forge.trinity.evaluation.entries import common_ground
    from forge.trinity.evaluation.lineups import lineups
    from forge.trinity.task import is_survival

    names = [name for entry in entries for name in as_list(entry)]
    if wrong := [name for name in names if not isinstance(name, str | os.PathLike)]:
        raise InputError(
            f"An entry is a run, a checkpoint file or scripted:NAME, not {brief(wrong[0])}."
        )
    ticks, worlds, past = count("ticks", ticks), count("worlds", worlds), count("past", past)
    if len(names) < (1 if past else 2):
        raise InputError(
            "A tournament needs two entries or more. To score one, use `forge eval`, and for a "
            "run against its earlier selves, --past."
        )
    out, code = None if csv is None else output_file(csv), {"network": network, "algo": algo}
    # This refuses a single network for species that each had their own.
    for name in filter(run_files.species, names):
        for_each_species(name, {k: as_list(v)[0] for k, v in code.items() if len(as_list(v)) == 1})
    results = {}
    for species, lineup in lineups(list(map(os.fspath, names)), best, past).items():
        config = common_ground(lineup.entries, settings or {}, env, species)
        if agents is not None and not is_survival(config):
            raise InputError(
                f"agents is the survival world's cap. Give {config.env.id} env.kwargs."
            )
        config = with_given(config, {"run.seed": seed, "world.agents": count("agents", agents)})
        if out:
            folders = [own for name in names for own in run_files.species(name).values()]
            spare_inputs(out, [*names, *folders, *config.world.maps])
        lineup = lineup._replace(entries=_with_own_code(lineup.entries, code, as_list(trinity)))
        results[species] = tournaments.play(
            config, lineup, worlds=worlds, ticks=ticks, assign=assign, pairs=pairs, kin=kin
        )
    result = {"species": results} if len(results) > 1 else results[species]
    if out:
        publish(out.path, tournaments.as_csv(result))
    return TournamentResult(result)


def _with_own_code(
    entries: list[Entry], code: Mapping[str, Any], trinities: list[Any]
) -> list[Entry]:
    """Give each entry those of the user's networks, Learners and Swords that it trained with."""
    from forge.trinity import Sword
    from forge.trinity.trinity import checked

    swords = [own.sword for own in map(checked, trinities) if own.sword is not Sword]
    configs = [config for entry in entries for config in entry.configs().values()]
    sword_names = [entry.sword_name for entry in entries]
    entries = [
        entry._replace(
            code={name: code_for(own, configs, code) for name, own in entry.configs().items()},
            sword=given_for(entry.sword_name, sword_names, swords) or Sword,
        )
        for entry in entries
    ]
    if unused := [kind for kind in swords if all(entry.sword is not kind for entry in entries)]:
        raise InputError(f"No entry trained with the Sword {name_of(unused[0])}.")
    return entries


def load_policy(
    run: PathLike,
    member: int | None = None,
    *,
    best: bool = False,
    network: OwnCode = None,
    algo: OwnCode = None,
    greedy: bool = False,
    seed: int = 0,
    species: str | None = None,
    network_only: bool = False,
) -> Actor:
    """Load one trained policy as an `Actor`, which you call with an observation to get an action.

    Args:
        run: A run's folder, a checkpoint file, or an elite such as `"RUN@best"`.
        member: The policy's number in the population. The default is the run's champion: its
            fittest member, the centre of an evolution strategy, or an archive's best elite.
        best: Take the best checkpoint, in place of the latest.
        network: Your network, if the run used one.
        algo: Your subclass of `Learner`, if the run used one.
        greedy: Take the likeliest actions, in place of sampling.
        seed: The seed for sampling actions.
        species: In a run of several species, the one to take the policy from.
        network_only: Allow a run whose actions your own `Sword` chose. Such a run is otherwise
            refused, because its network alone is not the policy that was trained.
    """
    from forge.trinity.acting import actor
    from forge.trinity.checkpoints import saved_policy

    member = None if member is None else to_number("member", member, int)
    if species is not None and species not in (folders := run_files.species(run)):
        not_several = InputError(f"{run} is no run of several species.")
        raise unknown("species", str(species), folders) if folders else not_several
    saved = saved_policy.read(Path(run).expanduser() if species is None else folders[species], best)
    if not network_only:
        saved.check_acts_without_sword(
            run,
            "Play it with forge.evaluate(trinity=...), or give network_only=True to load the "
            "network alone.",
        )
    return actor.Actor(saved.one(member), {"network": network, "algo": algo}, greedy, seed)


def load_genome(run: PathLike, member: int | None = None, *, best: bool = False) -> pd.DataFrame:
    """The genome of one member of a run of `neat`, with a row for each connection.

    The columns are the names of its `source` and `target`, their `source_kind` and `target_kind`,
    its `weight`, whether it is `enabled`, and whether it is `delayed` by a tick.

    Args:
        run: A run's folder, a checkpoint file or an elite.
        member: Its number. The default is the run's champion.
        best: Take the best checkpoint, in place of the latest.
    """
    from forge.trinity.checkpoints import saved_policy
    from forge.trinity.inspection.genomes import genome_table

    member = None if member is None else to_number("member", member, int)
    return genome_table(saved_policy.read(Path(run).expanduser(), best).one(member))


def archive(run: PathLike) -> pd.DataFrame:
    """A row for each of a run's elites: its `cell`, its measures and its `fitness`.

    Args:
        run: The run's folder.
    """
    from forge.embyr.tables.run import opened

    return opened(run).archive


def front(run: PathLike) -> pd.DataFrame:
    """A row for each point of a run's Pareto front: its number, `point`, and its objectives.

    Args:
        run: The run's folder.
    """
    from forge.embyr.tables.run import opened

    return opened(run).front


def load_elites(run: PathLike) -> dict[int, np.ndarray]:
    """Return a dict from each filled cell of a run's archive to the weights of its elite.

    Args:
        run: A run's folder or a checkpoint file.
    """
    saved = _kept_rows(run, is_front=False)
    return dict(zip(saved["cells"].tolist(), saved["rows"].numpy(), strict=True))


def load_front(run: PathLike) -> np.ndarray:
    """Return the weights of a run's Pareto front as `[points, D]`, in the order of `front`.

    For a run of `optimise`, they are the rows that the function was given.

    Args:
        run: A run's folder or a checkpoint file.
    """
    saved = _kept_rows(run, is_front=True)
    return saved["rows"][: len(saved["cells"])].numpy().copy()


def _kept_rows(run: PathLike, is_front: bool) -> Mapping[str, Any]:
    from forge.ethyr.torch.save import Saver, checkpoint
    from forge.trinity.checkpoints import elites

    run_files.check_one_population(path := Path(run).expanduser())
    latest = checkpoint.read(path) if path.is_file() else Saver(0, path).read_latest()
    return elites.archive_in(latest, path, is_front)


def open_for_play(
    run: PathLike,
    best: bool,
    maps: PathLike | Sequence[PathLike] | None,
    seed: int,
    device: str,
    settings: Mapping[str, Any] | None,
    member: int | str | None = None,
    **code: Any,
) -> tuple[Config, str | None]:
    """Return a config that loads a run's weights, and for `"scripted:NAME"` the script's name."""
    from forge.blade.info import SCRIPTED, script_name
    from forge.trinity import load_config
    from forge.trinity.checkpoints import elites, saved_policy
    from forge.trinity.runs import folder, unread
    from forge.trinity.task.given import starting_from

    script = None
    if isinstance(run, str) and run.lower().startswith(SCRIPTED):
        if member is not None:
            raise InputError(f"{run} is a script, which has no members to choose from.")
        config, script = load_config(), script_name(run)
    elif member is not None or elites.split(run)[1] or Path(run).expanduser().is_file():
        saved = saved_policy.read(Path(run).expanduser(), best)
        if member is not None:
            saved = saved.one(None if member == "champion" else to_number("member", member, int))
        place = Path(run).expanduser().absolute()
        config = saved.config.updated({"MODELDIR": place, "NPOP": len(saved.weights)})
        config = starting_from(config, saved)
    else:
        run_files.check_one_population(Path(run).expanduser())
        config = folder.open_config(run)
        place = Path(config.MODELDIR).absolute()  # The user's code may call `os.chdir`.
        config = config.updated({"MODELDIR": place, "LOAD": True, "BEST": best})
    if maps is not None and not isinstance(maps, str | os.PathLike):
        maps = list(maps)
    config = config.updated({"world.maps": ()}).updated(settings or {}).using(**code)
    unread.announce_in_play(config)
    config = with_given(
        config, {"run": {"seed": seed, "device": device}, "world.maps": maps or None}
    )
    return config, script
