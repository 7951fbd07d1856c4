"""A league: prioritised fictitious self-play, with exploiters (Vinyals et al., 2019)."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from forge.blade.env import NOBODY
from forge.core.errors import InputError
from forge.core.settings import OWN_CLASS, setting
from forge.ethyr.workers import Workers
from forge.trinity.acting import opponents
from forge.trinity.acting.matches import Matchups
from forge.trinity.algorithms.base import Algorithm
from forge.trinity.algorithms.learning import Learning
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.config.training import OFF_POLICY
from forge.trinity.config.uses import Needs, Use
from forge.trinity.pantheon import Pantheon
from forge.trinity.sword import Sword
from forge.trinity.task import Spec

PRIORITIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "hard": lambda win_rate: (1 - win_rate) ** 2,
    "even": lambda win_rate: win_rate * (1 - win_rate),
    "uniform": np.ones_like,
}


class League(Algorithm):
    """A league. The last `exploiters` members play only against the others, the main members.

    With species, the members meet frozen members of the other species and never of their own.
    """

    class Settings(AlgorithmSettings):
        section = "league"
        # AlphaStar's main agents played themselves in the other 35% of their games.
        comes_with: ClassVar = {"opponents.share": 0.65, "league.exploiters": None}

        learner: str = setting(
            "ppo",
            "The gradient method that trains each member",
            choices=("ppo", "pg", *OFF_POLICY, OWN_CLASS),
        )
        priority: str = setting(
            "hard",
            "Which opponents a member plays most: those that it loses to, those that it is even "
            "with, or all alike",
            choices=("hard", "even", "uniform"),
        )
        explore: float = setting(
            0.1,
            "The share of opponents that are drawn uniformly, whatever their priority",
            low=0,
            high=1,
        )
        memory: int = setting(
            200, "A win rate is estimated from about this many recent games", low=1
        )
        match_ticks: int = setting(
            512, "The length of a game in ticks, in worlds that have no episodes", low=1
        )
        handicap: float = setting(
            0.0, "A side that wins every game loses this share of its births", low=0, high=0.99
        )
        exploiters: int = setting(
            0,
            "How many members are exploiters, which play only frozen copies of the other members",
            low=0,
        )
        reset: int = setting(
            100,
            "After this many updates, an exploiter is frozen and starts again from new weights",
            low=1,
        )

    settings: Settings
    logs = ("win_rate",)
    freezes_opponents = shares_worlds = True

    @classmethod
    def check(cls, spec: Spec) -> None:
        super().check(spec)
        config = spec.config
        if config.env.assign != "turn":
            raise InputError(
                "In a league every member plays every side, so env.assign must be turn, not "
                f"{config.env.assign}."
            )

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        league = spec.config.league
        yield from Learning.settings_read(spec)
        has_births = not spec.info.episodic
        yield Needs("league.match_ticks league.handicap", has_births, "each game is one episode")
        yield Needs("league.handicap", not spec.other_species, "each species has its own seats")
        yield Needs("league.reset", league.exploiters, "league.exploiters is 0")
        yield Needs("league.explore", league.priority != "uniform", "league.priority is uniform")
        yield Needs("league.priority", league.explore < 1, "league.explore is 1")

    def __init__(self, pantheon: Pantheon, workers: Workers) -> None:
        super().__init__(pantheon, workers)
        self.learner = Learning(pantheon, workers)
        self.mains, self.exploiters = np.split(
            np.arange(self.config.NPOP), [self.config.NPOP - self.settings.exploiters]
        )
        self._has_species = bool(self.config.env.species)
        self._rivals = opponents.rivals(self.net.task) if self._has_species else self.mains
        """The members that are frozen at each interval."""
        self.records: dict[int, np.ndarray] = {}
        """By opponent's number, `[P, 2]`: each member's wins and games against it."""
        self.origins: dict[int, list[int]] = {}
        """For each frozen opponent's number, its member and the update at which it was frozen."""
        if pantheon.pool and not pantheon.tick:  # The runner has frozen a founder of each role.
            self._note_origins(np.arange(len(pantheon.pool.numbers)))

    def before_rollout(self) -> None:
        self.workers.call(Sword.set_matchups, self.matchups())

    def update(self) -> None:
        self.learner.update()
        if self.rolled_back:
            self.forget_scores()
        self._record(np.concatenate(self.workers.call(Sword.take_results)))
        if opponents.freezes_after(self.config, self.pantheon.tick):
            self._freeze(self._rivals)
        if len(self.exploiters) and self.pantheon.tick % self.settings.reset == 0:
            if not self._has_species:  # With species, the other species freeze them.
                self._freeze(self.exploiters)
            self.net.restart(self.exploiters)
            for record in self.records.values():
                record[self.exploiters] = 0

    def matchups(self) -> Matchups:
        """Return the pairs that may play. All members are equally likely to get a world."""
        league, numbers = self.settings, self._opponents()
        share = self.config.opponents.share if numbers else 0
        weights: dict[tuple[int, int], float] = {}
        win_rates = np.reshape([self.win_rates(n) for n in numbers], (-1, self.config.NPOP))
        for member in self.mains.tolist():
            priority = PRIORITIES[league.priority](win_rates[:, member])
            mixed = (1 - league.explore) * priority / priority.sum()
            for number, probability in zip(numbers, mixed, strict=True):
                weights[member, number] = share * (probability + league.explore / len(numbers))
            weights |= {(member, other): (1 - share) / len(self.mains) for other in self.mains}
        newest = {member: number for number, (member, _) in self.origins.items()}
        for exploiter, rival in itertools.product(self.exploiters, self._rivals):
            pair = exploiter, newest.get(rival, rival % len(self.mains))
            weights[pair] = weights.get(pair, 0) + 1 / len(self._rivals)
        odds = np.array(list(weights.values()))
        lead = np.array([self.win_rates(n)[member] - 0.5 for member, n in weights])
        births = 0.5 + league.handicap * lead
        pairs = np.array(list(weights), np.int32)
        return Matchups(pairs, odds / odds.sum(), births, league.match_ticks)

    def win_rates(self, opponent: int) -> np.ndarray:
        """Return `[P]` win rates against `opponent`. A prior of one draw keeps them off 0 and 1."""
        wins, games = self.records.get(opponent, np.zeros((self.config.NPOP, 2))).T
        return (wins + 0.5) / (games + 1)

    def _opponents(self) -> list[int]:
        return [*opponents.fixed(self.config), *self._frozen_opponents()]

    def _frozen_opponents(self) -> list[int]:
        """Return each member's newest frozen copies. Older ones stay only until they die out."""
        pool, by_member = self.pantheon.pool, dict[int, list[int]]()
        for number in pool.numbers.tolist() if pool else ():
            by_member.setdefault(self.origins.get(number, [NOBODY])[0], []).append(number)
        kept = self.config.opponents.snapshots
        return sorted(number for own in by_member.values() for number in own[-kept:])

    def _record(self, results: np.ndarray) -> None:
        """Add an update's games against opponents to the table, and log them."""
        results = results[results[:, 1] >= self.config.NPOP]
        of_mains = results[results[:, 0] < len(self.mains), 2]
        self.pantheon.quill.row["win_rate"] = of_mains.mean() if len(of_mains) else math.nan
        pairs, which = np.unique(results[:, :2].astype(int), axis=0, return_inverse=True)
        wins, games = np.bincount(which.ravel(), results[:, 2]), np.bincount(which.ravel())
        for (member, number), *new in zip(pairs.tolist(), wins, games, strict=True):
            record = self.records.setdefault(number, np.zeros((self.config.NPOP, 2)))[member]
            record += new
            record *= min(self.settings.memory / record[1], 1)
        self.pantheon.quill.add_games(
            {
                "member": pairs[:, 0],
                "opponent": np.array([os.fsencode(self._name(n)) for n in pairs[:, 1]], bytes),
                "games": games,
                "wins": wins,
                "win_rate": np.array([self.win_rates(n)[member] for member, n in pairs]),
            }
        )

    def _name(self, number: int) -> str:
        if number in self.origins:
            return "member {} at update {}".format(*self.origins[number])
        return opponents.fixed(self.config).get(number, f"snapshot {number}")

    def _freeze(self, members: np.ndarray) -> None:
        if not self.config.opponents.snapshots:
            return
        alive = itertools.chain(*self.workers.call(Sword.members_alive))
        self.pantheon.pool = pool = opponents.with_frozen(
            self.net, self.pantheon.pool, members, len(members), [*alive, *self._frozen_opponents()]
        )
        self.workers.call(Sword.set_pool, pool)
        self._note_origins(members)
        for number in self.origins.keys() - set(pool.numbers.tolist()):
            del self.origins[number]
            self.records.pop(number, None)

    def _note_origins(self, members: np.ndarray) -> None:
        assert self.pantheon.pool
        numbers = self.pantheon.pool.numbers[-len(members) :].tolist()
        for number, member in zip(numbers, members.tolist(), strict=True):
            self.origins[number] = [member, self.pantheon.tick]

    def forget_scores(self) -> None:
        self.records = {}

    def state_dict(self) -> dict[str, Any]:
        return {"records": self.records, "origins": self.origins}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pool = self.pantheon.pool
        self.records = {number: record.copy() for number, record in state["records"].items()}
        self.origins = {n: own for n, own in state["origins"].items() if pool and n in pool.numbers}
