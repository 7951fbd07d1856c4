"""Population-based training (Jaderberg et al., 2017)."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from forge.core.errors import InputError
from forge.core.settings import setting
from forge.ethyr.torch.evolve import ranking
from forge.ethyr.workers import Workers
from forge.trinity.algorithms.base import Algorithm
from forge.trinity.algorithms.learners import LEARNERS
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.config import Config
from forge.trinity.config.uses import Needs, Use
from forge.trinity.pantheon import Pantheon
from forge.trinity.population.hyperparameters import TRAITS
from forge.trinity.task import Task

_SPREAD = 2.0  # Members start up to this factor above and below a value that is given.


class PopulationBasedTraining(Algorithm):
    """A member is judged by its score since the last replacement. With none, it is left alone."""

    class Settings(AlgorithmSettings):
        section = "pbt"

        learner: str = setting("ppo", "What each member learns by", choices=("ppo", "pg"))
        interval: int = setting(8, "Updates between replacements", low=1)
        share: float = setting(
            0.25, "The weakest share, which copies the strongest", low=0, high=0.5
        )
        factor: float = setting(1.25, "A mutation multiplies or divides by this", low=1, high=1e6)
        redraw: float = setting(
            0.1, "Chance that it draws within the bounds instead", low=0, high=1
        )
        lr_min: float = setting(1e-4, "Lowest learning rate", low=0, high=1e6)
        lr_max: float = setting(2e-2, "Highest learning rate", low=0, high=1e6)
        entropy_min: float = setting(1e-4, "Lowest entropy weight", low=0)
        entropy_max: float = setting(3e-2, "Highest entropy weight", low=0)
        discount_min: float = setting(0.9, "Lowest discount", low=0, high=1)
        discount_max: float = setting(0.999, "Highest discount", low=0, high=1)
        lr_start: float | None = setting(
            None, "Members start around this rate; giving `optim.lr` sets it", low=0, high=1e6
        )
        entropy_start: float | None = setting(None, "The same for `algo.entropy`", low=0)
        discount_start: float | None = setting(None, "The same for `algo.discount`", low=0, high=1)

        def check(self) -> None:
            for name in ("lr", "entropy", "discount"):
                low, high = self.bounds(name)
                if low > high:
                    raise InputError(
                        f"pbt.{name}_min is {low}, which is above pbt.{name}_max, {high}."
                    )

        def bounds(self, trait: str) -> tuple[float, float]:
            return getattr(self, f"{trait}_min"), getattr(self, f"{trait}_max")

        def starts(self) -> dict[str, float | None]:
            return {trait: getattr(self, f"{trait}_start") for trait in TRAITS}

    settings: Settings
    ranks_members = True

    @classmethod
    def settings_read(cls, task: Task) -> Iterator[Use]:
        pbt, values = task.config.pbt, task.config.flat()
        yield from LEARNERS[pbt.learner].settings_read(task)
        yield Needs("pbt.interval pbt.factor pbt.redraw", pbt.share, "pbt.share is 0")
        yield Needs("pbt.factor", pbt.redraw < 1, "pbt.redraw is 1")
        for trait, start in pbt.starts().items():
            low, high = pbt.bounds(trait)
            own = f"each member has its own {trait}, from {low:g} to {high:g} (see the section pbt)"
            is_start = start == values[TRAITS[trait]]
            yield Needs(TRAITS[trait], is_start and low <= start <= high, own)
            yield Needs(f"schedule.{trait}", False, own)

    @classmethod
    def adapted(cls, config: Config, resumed: Config | None) -> Config:
        """A rate that the user gives is where members start. Bounds not given make room for it."""
        given, values, changes = config.given, config.flat(), {}
        before = resumed.flat() if resumed and resumed.algo.name == config.algo.name else {}
        for trait, name in TRAITS.items():
            start, lowest, highest = (f"pbt.{trait}_{end}" for end in ("start", "min", "max"))
            source = start if start in given else name
            if source not in given or (value := values[source]) is None:
                continue
            if before.get(source) == value and before[start] is None:
                continue  # Nothing has changed, so the members keep the values that they found.
            low, high = np.sort(spread(trait, value, 3)[[0, -1]]).tolist()
            changes[start] = value
            if lowest not in given:
                changes[lowest] = min(values[lowest], low)
            if highest not in given:
                changes[highest] = max(values[highest], high)
        return config.adjusted(changes)

    def __init__(self, pantheon: Pantheon, workers: Workers) -> None:
        super().__init__(pantheon, workers)
        self.learner = LEARNERS[self.settings.learner](pantheon, workers)
        self.tally = np.zeros((self.config.NPOP, 2))
        self._starts = self.settings.starts()

    def update(self) -> None:
        pbt = self.settings
        self._bring_within_bounds()
        self.reseat()
        self.learner.update()
        scoring = self.net.task.info.scoring
        self.tally += self.pantheon.tally
        due = self.pantheon.tick % pbt.interval == 0
        if due and not self.rolled_back:
            self.replace_the_weak(scoring.score(self.tally))
        if due or self.rolled_back:
            self.forget_scores()

    def forget_scores(self) -> None:
        self.tally[:] = 0

    def _bring_within_bounds(self) -> None:
        """At the start, and after a resume from another algorithm or with other settings."""
        pbt, traits, changed = self.settings, {}, np.zeros(self.config.NPOP, bool)
        for name, values in self.net.traits.items():
            traits[name], unset = values.clip(*pbt.bounds(name)), np.isnan(values)
            if (start := pbt.starts()[name]) is None:
                traits[name][unset] = draw(pbt, name, unset.sum(), self.rng)
            elif unset.any() or start != self._starts[name]:
                around = self.rng.permutation(spread(name, start, len(values)))
                traits[name] = around.clip(*pbt.bounds(name))
            if self.pantheon.tick == 0:  # Founders have yet to be logged.
                values[:] = traits[name]
            changed |= traits[name] != values
        members, self._starts = np.flatnonzero(changed), pbt.starts()
        self.net.breed(members, members, traits={k: v[members] for k, v in traits.items()})

    def replace_the_weak(self, scores: np.ndarray) -> None:
        pbt = self.settings
        ranked = ranking(scores, self.rng)[: np.count_nonzero(~np.isnan(scores))]
        if not (count := min(int(np.ceil(pbt.share * len(ranked))), len(ranked) // 2)):
            return
        weak, strong = ranked[-count:], self.rng.choice(ranked[:count], count)
        beaten = scores[weak] < scores[strong]
        weak, strong = weak[beaten], strong[beaten]
        traits = {
            name: mutate(pbt, name, values[strong], self.rng)
            for name, values in self.net.traits.items()
        }
        self.net.breed(strong, weak, traits=traits)

    def state_dict(self) -> dict[str, Any]:
        return {"totals": self.tally[:, 0], "lives": self.tally[:, 1], "starts": self._starts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tally.T[:] = state["totals"], state["lives"]
        self._starts = state.get("starts", dict.fromkeys(TRAITS))


def spread(trait: str, value: float, count: int) -> np.ndarray:
    """Values on both sides of `value`, evenly apart in the logarithm."""
    scaled = _scale(trait, np.array(value)) * _SPREAD ** np.linspace(-1, 1, count)
    return _scale(trait, scaled).clip(0, 1 if trait == "discount" else 1e6)


def draw(
    pbt: PopulationBasedTraining.Settings, trait: str, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Within the bounds: evenly in the logarithm, unless one of them has none."""
    low, high = np.sort(_scale(trait, np.array(pbt.bounds(trait))))
    share = rng.random(count)
    drawn = low * (high / low) ** share if low > 0 else high * share
    return _scale(trait, drawn).clip(*pbt.bounds(trait))


def mutate(
    pbt: PopulationBasedTraining.Settings, trait: str, values: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    factors = pbt.factor ** rng.choice([-1.0, 1.0], len(values))
    nudged = _scale(trait, _scale(trait, values) * factors).clip(*pbt.bounds(trait))
    redrawn = rng.random(len(values)) < pbt.redraw
    return np.where(redrawn, draw(pbt, trait, len(values), rng), nudged)


def _scale(trait: str, values: np.ndarray) -> np.ndarray:
    """A discount is varied by its distance from 1. This is its own inverse."""
    return 1 - values if trait == "discount" else values
