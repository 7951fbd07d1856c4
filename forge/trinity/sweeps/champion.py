"""Scoring the champion of each run of a sweep, on episodes that are the same for all runs."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from forge.blade.adapters.shared import SpeciesView
from forge.blade.adapters.species import team_of, teams
from forge.blade.env import NOBODY
from forge.blade.info import RANDOM
from forge.blade.lib.sweep_files import Champion
from forge.core.seeds import generator
from forge.trinity.acting import loop
from forge.trinity.acting.players import NetworkPlayer, Scripted
from forge.trinity.checkpoints import saved_policy
from forge.trinity.checkpoints.saved_policy import SavedPolicy
from forge.trinity.checkpoints.standing import MEMBER
from forge.trinity.evaluation.entries import Entry, common_ground
from forge.trinity.learners import learner_of
from forge.trinity.learners.off_policy import OffPolicy
from forge.trinity.runs import preflight
from forge.trinity.scoring import cohorts
from forge.trinity.scoring.games import play_lives, score_against
from forge.trinity.species.populations import populations
from forge.trinity.sweeps.grid import Point
from forge.trinity.sword import Sword
from forge.trinity.task import Task

_OPPONENTS = "evaluation.opponents"
_TICKS = 1000
_WORLDS_WITH_BIRTHS, _WORLDS_WITH_EPISODES = 8, 32
_ROUNDS, _TURN_BASED_ROUNDS = 4, 16  # The result of a game of turns is mostly noise.
_STRONG_CORRELATION = 0.4  # Noise alone gives about 0.1, in the episodes that are played.


def play(point: Point, sword: type[Sword]) -> dict[str, Champion]:
    """Play each population's champion, from the latest checkpoint and under the run's own rules."""
    if point.config.env.dimensions:  # A function's run has logged its best row.
        return {}
    configs = populations(point.config)
    code = {name: config.acting_code() for name, config in configs.items()}
    return {name: _play(point._replace(config=own), code, sword) for name, own in configs.items()}


def _play(point: Point, code: Mapping[str, Mapping[str, Any]], sword: type[Sword]) -> Champion:
    config, saved = point.config, saved_policy.read(point.path, best=False)
    entry = Entry(point.name, saved, code, sword if saved.needs_sword else Sword)
    rules = common_ground([entry], {}, config.code.env or config.env.id, config.env.species)
    worlds = _WORLDS_WITH_EPISODES if Task.of(rules).info.episodic else _WORLDS_WITH_BIRTHS
    task = preflight.check(rules.updated({"NPOP": 1, "run": {"worlds": worlds, "workers": 1}}))
    task = entry.behind_its_wrappers(task)
    in_turn = task.one_world_at_a_time(config)
    opponents = _opponents(point, task, in_turn)

    learner = learner_of(config, None)
    partners = bool(learner and (task.other_species or not opponents))
    policy = _policy(saved.without_exploiters(), task, partners)
    player, tally = entry._replace(source=policy).player(task, config.code.assign), np.zeros(3)
    if learner and issubclass(learner, OffPolicy) and isinstance(player, NetworkPlayer):
        player.greedy = True  # Its noise only explores, and is no part of what it has learned.
    for game, scripts in _games(entry, task, opponents):
        for _ in _rounds(game):
            tally += score_against(game, player, scripts, _TICKS, in_turn, task.info.episodic)
    return Champion(float(cohorts.mean(tally)), int(tally[cohorts.UNFINISHED]), opponents)


def _games(entry: Entry, task: Task, opponents: list[str]) -> list[tuple[Task, list[Scripted]]]:
    """The task of each game, and the scripts that share the seats of the champion's species."""
    if task.other_species:
        among = map(task.among_script, opponents) if opponents else [entry.company(task)]
        return [(own, []) for own in among if own]
    scripts = [Scripted(task, name) for name in opponents]
    # An episode has only so many seats, so there the champion meets one opponent at a time.
    if scripts and task.info.episodic:
        return [(task, [script]) for script in scripts]
    return [(task, scripts)]


def _rounds(task: Task) -> Iterator[None]:
    """Set each round's seed in the task, and yield. The seeds are the same for every run."""
    count = _TURN_BASED_ROUNDS if task.info.turn_based else _ROUNDS if task.info.episodic else 1
    for seed in generator(0, "sweep").integers(2**62, size=count).tolist():
        task.config = task.config.updated({"run.seed": seed})
        yield


def _opponents(point: Point, task: Task, in_turn: bool) -> list[str]:
    """The scripts that every run meets. There are none unless agents compete."""
    if task.seats == 1 and not task.other_species:
        return []
    varied = any(name.endswith(_OPPONENTS) for name in (*point.values, *point.derived))
    if point.config.evaluation.opponents and not varied:
        return list(point.config.evaluation.opponents)
    if task.other_species:  # Another script may have been written for one species' spaces.
        return [RANDOM] if not task.info.episodic or _species_conflict(task, in_turn) else []
    competes = not task.info.episodic or _returns_conflict(task, in_turn)
    return list(task.info.scripts) if competes else []


class _SpeciesReturns(loop.Observer):
    """Adds up what each species is scored by, in each world."""

    def __init__(self, task: Task) -> None:
        self._counts_steps = task.info.scoring.counts_steps
        self.totals = {name: np.zeros(task.config.run.worlds) for name in task.info.species}

    def after_step(self, turn: loop.Turn) -> None:
        view = cast(SpeciesView, turn.batch.env)
        amounts = np.where(turn.members == NOBODY, 0, 1 if self._counts_steps else turn.step.reward)
        self.totals[view.species][view.worlds] += amounts.reshape(len(view.worlds), -1).sum(1)


def _species_conflict(task: Task, in_turn: bool) -> bool:
    """Whether the species' returns fail to rise together, when all play at random."""
    task, rounds = task.among_script(RANDOM), []
    for _ in itertools.islice(_rounds(task), _ROUNDS):
        returns = _SpeciesReturns(task)
        play_lives(task, [Scripted(task, RANDOM)], _TICKS, in_turn, observers=[returns])
        rounds.append(np.column_stack(list(returns.totals.values())))
    totals = np.concatenate(rounds)
    return not np.ptp(totals, axis=0).all() or np.corrcoef(totals.T).min() < _STRONG_CORRELATION


def _returns_conflict(task: Task, in_turn: bool) -> bool:
    """Whether one agent's gain tends to be another's loss, when all play at random.

    Environments do not declare this. Among rivals a champion must be scored against scripts, and
    among partners with copies of itself.
    """
    rounds = []
    for _ in itertools.islice(_rounds(task), _ROUNDS):
        lives = play_lives(task, [Scripted(task, RANDOM)], _TICKS, in_turn)
        rounds.append(np.zeros((task.config.run.worlds, task.seats)))
        np.add.at(rounds[-1], (lives["place"], lives["seat"]), lives["amount"])
    returns = np.concatenate(rounds)
    returns = returns[:, np.ptp(returns, axis=0) > 0]
    has_teams = len(teams(task.agents)) > 1
    if returns.shape[1] < 2:
        return has_teams or task.info.turn_based
    least = np.corrcoef(returns.T).min()
    # Among many rivals no two are strongly opposed, but their returns still cancel in the sum.
    cancel = returns.sum(1).var() < returns.var(0).sum() / 2
    return bool(cancel or least < (_STRONG_CORRELATION if has_teams else -_STRONG_CORRELATION))


def _policy(saved: SavedPolicy, task: Task, partners: bool) -> SavedPolicy:
    """The champion or, where members have learned roles, the members that fill those roles."""
    config, standing = saved.config, saved.standing
    if config.env.assign == "own":
        return saved
    if standing is None or standing.kind != MEMBER or standing.outsider:
        roles = len(teams(task.agents)) if config.env.assign == "team" else 1
        return _rows(saved.champion(), [0] * roles)
    if standing.teams:
        agents = {team_of(name): name for name in task.agents}
        return _rows(saved, [standing.best_member(agents[team]) for team in standing.teams])
    keep_seats = math.gcd(config.NPOP, task.seats) > 1 and not task.info.turn_based
    if partners and keep_seats:
        first = standing.best_member() // task.seats * task.seats
        return _rows(saved, [(first + seat) % config.NPOP for seat in range(task.seats)])
    return saved.champion()


def _rows(saved: SavedPolicy, rows: list[int]) -> SavedPolicy:
    return saved._replace(
        config=saved.config.updated({"NPOP": len(rows)}),
        members=saved.members.take(rows),
    )
