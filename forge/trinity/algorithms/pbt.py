"""Population-based training (Jaderberg et al., 2017)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from forge.core.errors import InputError
from forge.core.settings import OWN_CLASS, setting
from forge.ethyr.torch.evolve import ranking
from forge.ethyr.workers import Workers
from forge.trinity.algorithms.base import Algorithm
from forge.trinity.algorithms.copied_settings import refuse_if_copied
from forge.trinity.algorithms.learning import Learning
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.algorithms.traits import Trait
from forge.trinity.config import OWN, Config
from forge.trinity.config.config import defaults
from forge.trinity.config.schedules import SCHEDULED
from forge.trinity.config.training import OFF_POLICY
from forge.trinity.config.uses import Needs, Use, is_read
from forge.trinity.pantheon import Pantheon
from forge.trinity.population.hyperparameters import SHORT_NAMES, bounds_of, trait_named
from forge.trinity.task import Spec

_USUAL = tuple(SHORT_NAMES.values())
_REACH = 10.0  # A setting of Forge's that is not a share stays within this factor of its value.


class PopulationBasedTraining(Algorithm):
    """Ranks members by their score since the last replacement, and skips those with none."""

    class Settings(AlgorithmSettings):
        section = "pbt"

        learner: str = setting(
            "ppo",
            "The gradient method that trains each member",
            choices=("ppo", "pg", *OFF_POLICY, OWN_CLASS),
        )
        interval: int = setting(8, "The number of updates between two rounds of replacement", low=1)
        share: float = setting(
            0.25,
            "The weakest share of the members, which are replaced by copies of the strongest",
            low=0,
            high=0.5,
        )
        factor: float = setting(
            1.25, "A mutation multiplies or divides a hyperparameter by this", low=1, high=1e6
        )
        redraw: float = setting(
            0.1,
            "The probability that a mutation draws a new value within the bounds instead",
            low=0,
            high=1,
        )
        lr_min: float = setting(1e-4, "Lowest learning rate", low=0, high=1e6)
        lr_max: float = setting(2e-2, "Highest learning rate", low=0, high=1e6)
        entropy_min: float = setting(1e-4, "Lowest entropy weight", low=0)
        entropy_max: float = setting(3e-2, "Highest entropy weight", low=0)
        discount_min: float = setting(0.9, "Lowest discount", low=0, high=1)
        discount_max: float = setting(0.999, "Highest discount", low=0, high=1)
        lr_start: float | None = setting(
            None,
            "Members start with learning rates around this. Giving `optim.lr` sets it",
            low=0,
            high=1e6,
        )
        entropy_start: float | None = setting(
            None,
            "Members start with entropy weights around this. Giving `algo.entropy` sets it",
            low=0,
        )
        discount_start: float | None = setting(
            None,
            "Members start with discounts around this. Giving `algo.discount` sets it",
            low=0,
            high=1,
        )

        traits: tuple[str, ...] = setting(
            _USUAL,
            "The hyperparameters that evolve. Others that can are `algo.clip` and floats of your "
            "own, such as `own.epsilon`",
        )

        def check(self) -> None:
            # On a command line, a list without its brackets arrives as one text.
            object.__setattr__(self, "traits", (*" ".join(self.traits).replace(",", " ").split(),))
            for name in _USUAL:
                low, high = getattr(self, f"{name}_min"), getattr(self, f"{name}_max")
                if low > high:
                    raise InputError(
                        f"pbt.{name}_min is {low}, which is above pbt.{name}_max, {high}."
                    )

    settings: Settings
    defaults = {"NPOP": 8}
    ranks_members = shares_worlds = True

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        pbt, values = spec.config.pbt, spec.config.flat()
        yield from (read := list(Learning.settings_read(spec)))
        yield Needs("pbt.interval pbt.factor pbt.redraw", pbt.share, "pbt.share is 0")
        yield Needs("pbt.factor", pbt.redraw < 1, "pbt.redraw is 1")
        traits = {trait.setting: trait for trait in _traits(pbt, spec.config, read).values()}
        for name, short in SHORT_NAMES.items():
            yield Needs(f"pbt.{short}_*", name in traits, f"{short} is not a trait in this run")
        for name, (_, low, high, start, _) in traits.items():
            short = SHORT_NAMES.get(name, name)
            own = f"each member has its own {short}, from {low:g} to {high:g} (see the section pbt)"
            yield Needs(name, start == values[name] and low <= values[name] <= high, own)
            for key in (key for key, scheduled in SCHEDULED.items() if scheduled == name):
                yield Needs(f"schedule.{key}", False, own)

    @classmethod
    def check(cls, spec: Spec) -> None:
        super().check(spec)
        for name in () if spec.config.TEST else spec.config.pbt.traits:
            refuse_if_copied(trait_named(name, spec.config), spec)

    @classmethod
    def adapted(cls, config: Config, resumed: Config | None) -> Config:
        """Start members around a rate that the user gives, and widen default bounds to fit it."""
        given, values, changes = config.given, config.flat(), {}
        before = resumed.flat() if resumed and resumed.algo.name == config.algo.name else {}
        for name, short in SHORT_NAMES.items():
            start, lowest, highest = (f"pbt.{short}_{end}" for end in ("start", "min", "max"))
            source = start if start in given else name
            if source not in given or (value := values[source]) is None:
                continue
            if before.get(source) == value and before[start] is None:
                continue  # Nothing has changed, so the members keep the values that they found.
            around = Trait(name, *bounds_of(name, config), value).spread(2)
            changes[start] = value
            if lowest not in given:
                changes[lowest] = min(values[lowest], around.min())
            if highest not in given:
                changes[highest] = max(values[highest], around.max())
        return config.adjusted(changes)

    def __init__(self, pantheon: Pantheon, workers: Workers) -> None:
        super().__init__(pantheon, workers)
        self.learner = Learning(pantheon, workers)
        self.tally = np.zeros((self.config.NPOP, 2))
        self._read = list(Learning.settings_read(self.net.task))
        self._find_traits()
        self._starts = {trait.setting: trait.start for trait in self._traits}

    def _find_traits(self) -> None:
        self._traits_from = self.settings
        traits = _traits(self.settings, self.config, self._read)
        self._traits = list(traits.values())
        self.net.ancestry.columns |= {name: trait.setting for name, trait in traits.items()}

    def before_rollout(self) -> None:
        if self.settings is not self._traits_from:  # A callback may have changed their bounds.
            self._find_traits()
        self._bring_within_bounds()
        self.reseat()

    def update(self) -> None:
        pbt = self.settings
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
        """Bring the traits within their bounds, at the start or after the settings change."""
        present, count = self.net.ancestry.traits, self.config.NPOP
        # A setting that was removed from pbt.traits follows the run's value again.
        traits = {name: np.full(count, np.nan) for name in self._starts if name in present}
        for trait in self._traits:
            values = traits[trait.setting] = trait.bounded(present[trait.setting])
            unset = np.isnan(values)
            if trait.start is None:
                values[unset] = trait.draw(int(unset.sum()), self.rng)
            elif unset.any() or trait.start != self._starts.get(trait.setting):
                values[:] = self.rng.permutation(trait.spread(count))
        self._starts = {trait.setting: trait.start for trait in self._traits}
        changed = np.zeros(count, bool)
        for name, values in traits.items():
            if self.pantheon.tick == 0:  # Founders have yet to be logged.
                present[name][:] = values
            changed |= (values != present[name]) & ~(np.isnan(values) & np.isnan(present[name]))
        if len(members := np.flatnonzero(changed)):
            self.net.breed(members, members, traits={k: v[members] for k, v in traits.items()})

    def replace_the_weak(self, scores: np.ndarray) -> None:
        pbt = self.settings
        ranked = ranking(scores, self.rng)[: np.count_nonzero(~np.isnan(scores))]
        if not (count := min(int(np.ceil(pbt.share * len(ranked))), len(ranked) // 2)):
            return
        weak, strong = ranked[-count:], self.rng.choice(ranked[:count], count)
        beaten = scores[weak] < scores[strong]
        weak, strong = weak[beaten], strong[beaten]
        present = self.net.ancestry.traits
        traits = {
            own.setting: own.mutate(present[own.setting][strong], pbt.factor, pbt.redraw, self.rng)
            for own in self._traits
        }
        self.net.breed(strong, weak, traits=traits)

    def state_dict(self) -> dict[str, Any]:
        starts = {SHORT_NAMES.get(name, name): start for name, start in self._starts.items()}
        return {"totals": self.tally[:, 0], "lives": self.tally[:, 1], "starts": starts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tally.T[:] = state["totals"], state["lives"]
        names = {short: name for name, short in SHORT_NAMES.items()}
        self._starts = {names.get(name, name): start for name, start in state["starts"].items()}


def _traits(
    pbt: PopulationBasedTraining.Settings, config: Config, read: Sequence[Use]
) -> dict[str, Trait]:
    """The traits that evolve, by their names in `pbt.traits`. `read` is what the learner reads."""
    traits: dict[str, Trait] = {}
    for name in pbt.traits:
        setting = trait_named(name, config)
        if any(trait.setting == setting for trait in traits.values()):
            raise InputError(f"pbt.traits names {setting} twice.")
        if setting.startswith(f"{OWN}.") or is_read(setting, read):
            traits[name] = _trait(setting, pbt, config)
        elif pbt.traits != _USUAL:
            raise InputError(
                f"{name} cannot be a trait, as the learner {pbt.learner} never reads it."
            )
    return traits


def _trait(setting: str, pbt: PopulationBasedTraining.Settings, config: Config) -> Trait:
    if short := SHORT_NAMES.get(setting):
        ends = (getattr(pbt, f"{short}_{end}") for end in ("min", "max", "start"))
        return Trait(setting, *ends)
    (low, high), start = bounds_of(setting, config), config.flat()[setting]
    if high > 1 and not setting.startswith(f"{OWN}."):
        low, high = start / _REACH, (start or defaults()[setting]) * _REACH
    if math.isinf(high - low):
        raise InputError(
            f"{setting} cannot be a trait without both bounds, as values are drawn between them. "
            f"Declare it as setting({start}, low=..., high=...)."
        )
    return Trait.starting_at(setting, low, high, start)
