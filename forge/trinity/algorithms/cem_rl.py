"""CEM-RL: the cross-entropy method over TD3's actors (Pourchot and Sigaud, 2019)."""

import math
from collections.abc import Iterator

import numpy as np

from forge.core.errors import InputError
from forge.core.settings import OWN_CLASS, setting
from forge.trinity.algorithms.hybrid import Hybrid
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.algorithms.strategy import Strategy
from forge.trinity.config.uses import Needs, Use
from forge.trinity.task import Spec


class CEMRL(Hybrid, Strategy):
    """Samples actors from a Gaussian, improves half by gradients, and refits it to the fittest."""

    class Settings(AlgorithmSettings):
        section = "cem_rl"

        learner: str = setting(
            "td3", "The gradient method: TD3, or your subclass of it", choices=("td3", OWN_CLASS)
        )
        sigma: float = setting(
            0.03, "The least standard deviation of each weight, at the start", low=1e-9, high=1e6
        )
        final_sigma: float = setting(
            0.003, "The least standard deviation falls from `sigma` towards this", low=0, high=1e6
        )
        decay: float = setting(
            0.95,
            "The factor by which the least variance nears its final value in a generation",
            low=0,
            high=1,
        )
        actor_ratio: float = setting(
            0.2,
            "A learning actor's optimiser steps for each of the critics'",
            low=0,
            high=100,
        )

    settings: Settings
    defaults = {"NPOP": 10}
    logs = ("sigma",)

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        yield from super().settings_read(spec)
        yield Needs("own.policy_delay", False, "cem_rl.actor_ratio sets the actors' steps")

    @classmethod
    def check(cls, spec: Spec) -> None:
        super().check(spec)
        if not spec.shares_critics:
            raise InputError(
                f"cem_rl.learner must be td3 or a subclass of TD3, and {spec.learner_name} is not."
            )

    def start(self, rows: np.ndarray) -> None:
        super().start(rows)
        self.least_variance = self.settings.sigma**2
        self.variance = self.least_variance * self.is_actors

    def ask(self) -> np.ndarray:
        noise = self.rng.standard_normal((self.config.NPOP, len(self.centre)), np.float32)
        rows = (self.centre + np.sqrt(self.variance) * noise).astype(np.float32)
        learners = rows[: len(rows) // 2]
        if steps := self.critic_steps_due():
            for row in learners:  # The critics learn to judge each of them in turn.
                self.lead = self.with_shared_critics(row)
                self.train_lead("train_critics", math.ceil(steps / len(learners)))
            learners[:] = self.improved(learners, math.ceil(self.settings.actor_ratio * steps))
        return self.with_shared_critics(rows)

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        played = np.flatnonzero(np.isfinite(fitness))
        if not len(played):
            return
        own, count = self.settings, max(len(played) // 2, 1)
        fittest = rows[played[np.argsort(-fitness[played], kind="stable")[:count]]].astype(float)
        weights = np.log((1 + count) / np.arange(1, 1 + count))
        weights /= weights.sum()
        self.least_variance += (1 - own.decay) * (own.final_sigma**2 - self.least_variance)
        # The spread is taken around the old centre, so it grows along a direction of progress.
        # The authors' code divides by the count, and their paper does not. Without that, every
        # gradient step adds to the variance for good, until the samples are noise.
        spread = weights @ np.square(fittest - self.centre) / count
        self.variance = (spread + self.least_variance) * self.is_actors
        self.centre = self.with_shared_critics(weights @ fittest)
        self.pantheon.quill.row["sigma"] = math.sqrt(self.variance[self.is_actors].mean())
