"""Natural selection: births go to the members that survive, and one that dies out is replaced."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from forge.core.errors import InputError
from forge.core.settings import OWN_CLASS, setting
from forge.ethyr.workers import Workers
from forge.trinity.algorithms.base import Algorithm
from forge.trinity.algorithms.learning import Learning
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.config.training import OFF_POLICY
from forge.trinity.config.uses import Use
from forge.trinity.god import NaturalSelection
from forge.trinity.pantheon import Pantheon
from forge.trinity.sword import Sword
from forge.trinity.task import Spec


class Selection(Algorithm):
    """Members whose agents live longer get more births, in proportion to their living agents."""

    class Settings(AlgorithmSettings):
        section = "selection"

        learner: str = setting(
            "ppo",
            "The gradient method that trains each member, or `none`",
            choices=("ppo", "pg", "none", *OFF_POLICY, OWN_CLASS),
        )
        extinction: float = setting(
            0.5,
            "A member is replaced when its share of the living agents falls below this fraction of "
            "an even share",
            low=0,
            high=1,
        )
        sigma: float = setting(
            0.01,
            "The standard deviation of the mutation of the member that replaces it",
            low=0,
            high=1e6,
        )
        grace: int = setting(
            128,
            "For this many ticks, a new member gets at least an even share of the births",
            low=0,
        )

    settings: Settings
    defaults = {"NPOP": 8}
    god = NaturalSelection
    ranks_members = shares_worlds = True

    @classmethod
    def check(cls, spec: Spec) -> None:
        if spec.info.episodic:
            raise InputError(
                f"selection needs a world with births, and {spec.config.env.id} has episodes."
            )
        super().check(spec)

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        """Read what the learner reads. Selection itself counts the living and ignores rewards."""
        return Learning.settings_read(spec)

    def __init__(self, pantheon: Pantheon, workers: Workers) -> None:
        super().__init__(pantheon, workers)
        self.learner = Learning(pantheon, workers)
        self.forget_scores()

    def forget_scores(self) -> None:
        self.shares = np.full(self.config.NPOP, 1 / self.config.NPOP)
        self.ages = np.zeros(self.config.NPOP, np.int64)  # In ticks

    def before_rollout(self) -> None:
        self.workers.call(Sword.tell_gods, {"shares": self.shares})

    def update(self) -> None:
        selection, even = self.settings, 1 / self.config.NPOP
        self.learner.update()
        if not self.pantheon.steps.any():
            return

        living = self.pantheon.steps / self.pantheon.steps.sum()
        self.ages += self.config.algo.horizon
        if self.rolled_back:
            self.forget_scores()
        dying = (living < selection.extinction * even) | (living == 0)
        extinct = np.flatnonzero(dying & (self.ages >= selection.grace))
        thriving = np.where(living >= min(even, living.max()), living, 0)
        parents = self.rng.choice(len(living), len(extinct), p=thriving / thriving.sum())
        self.net.breed(parents, extinct, sigma=selection.sigma)
        self.ages[extinct] = 0

        # A newcomer needs time to fill its share, before it can be judged by its numbers.
        young = self.ages < max(selection.grace, 1)
        shares = np.where(young, np.maximum(living, even), living)
        self.shares = shares / shares.sum()

    def state_dict(self) -> dict[str, Any]:
        return {"shares": self.shares, "ages": self.ages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.shares, self.ages = state["shares"], state["ages"]
