"""What the runner needs from an algorithm, and what every algorithm may use."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box

from forge.blade.adapters.bounds import Bounds
from forge.blade.lib import tables
from forge.blade.lib.log import Quill
from forge.core.errors import InputError
from forge.core.own_settings import declared_by
from forge.ethyr.moments import pooled
from forge.ethyr.torch.evolve import Spread
from forge.ethyr.torch.members import Members
from forge.ethyr.torch.rl.steps import LearningSettings
from forge.ethyr.torch.server.compiled import mean_of
from forge.ethyr.workers import Workers
from forge.trinity.acting import common_seeds
from forge.trinity.acting.summary import Summary, summary_of
from forge.trinity.algorithms import uses
from forge.trinity.config import Config
from forge.trinity.config.uses import Reads, Use
from forge.trinity.god import God
from forge.trinity.learners.off_policy import ActorCritic
from forge.trinity.pantheon import Model, Pantheon
from forge.trinity.recipes import RECIPES, load_config
from forge.trinity.sword import Report, Sword
from forge.trinity.task import Spec, seats


class Algorithm(ABC):
    """Decides what happens to the population in each update. A subclass writes `update`.

    Give the class as `algo=`. It may declare an inner class `Settings`. Draw random numbers from
    `self.rng`, which is saved, and keep any other state in `state_dict`.

    Args:
        pantheon: The server. Its `net` holds the members, and its `step` ends an update.
        workers: The workers, on which `compete` plays the members.

    Attributes:
        config: The run's `Config`.
        net: The population, a `Model`. Its weights are `net.params`.
        rng: A NumPy generator that is saved with the run.
    """

    settings: Any
    """The values of its inner class `Settings`, if it has one."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings for a run that names it and no recipe. They override its learner's `defaults`."""
    crowd = 0
    """A search's default population, as a multiple of CMA-ES's. It is 0 for other algorithms."""
    logs: tuple[str, ...] = ()
    """The columns that it adds to the log, so that a sweep's `metric` may name them."""
    god: type[God] = God
    """The kind of God that it needs."""
    ranks_members = False
    """Whether it compares members, so that there must be several, in the same roles."""
    allows_staleness = False
    """Whether it only collects and learns, so that it can go on without a slow worker."""
    shares_worlds = False
    """Whether each update calls `collect` once, so that other species can learn from that play."""
    freezes_opponents = False
    """Whether it adds to `pantheon.pool` itself, in place of the runner."""

    def __init_subclass__(cls) -> None:
        # Shared worlds are played before `update`, which a subclass's own may not expect.
        if "update" in vars(cls) and "shares_worlds" not in vars(cls):
            cls.shares_worlds = False

    def __init__(self, pantheon: Pantheon, workers: Workers) -> None:
        self.pantheon, self.workers, self.config = pantheon, workers, pantheon.config
        self.net, self.rng = pantheon.net, pantheon.net.rng
        if declared := declared_by(self):
            self.settings = self.net.hyperparameters.settings(declared)

    @classmethod
    def check(cls, spec: Spec) -> None:
        """Refuse a spec that it cannot run, before any file is written."""
        config = spec.config
        _check_squashed_actions(spec)
        if cls.ranks_members and config.NPOP == 1:
            raise InputError(
                f"{config.algo.name} needs 2 members or more, and NPOP is 1. {_remedy(spec)}"
            )
        if config.run.staleness and not cls.allows_staleness:
            raise InputError(
                "run.staleness is for pg and ppo, or another Learner on its own. Set it to 0, as "
                f"{config.algo.name} must hear from every worker in each update."
            )
        if cls.ranks_members and config.env.assign == "team":
            raise InputError(
                f"{config.algo.name} ranks all members together, so with env.assign=team it would "
                "select the easier team. Use env.assign=species, or turn."
            )

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        """Yield the settings that it reads outside its own section. By default, all of them."""
        yield Reads(f"{uses.FOR_LEARNERS} algo.* optim.* schedule.* shaping.* archive.*")

    @classmethod
    def adapted(cls, config: Config, resumed: Config | None) -> Config:
        """Return `config` with the settings that the user's imply. `resumed` is the old config."""
        return config

    def before_rollout(self) -> None:  # noqa: B027
        """The runner calls this before `update`, and before worlds that species share are played.

        Tell the workers here how to seat the members.
        """

    @abstractmethod
    def update(self) -> None:
        """Play one rollout and act on its results. It must call `Pantheon.step` once."""

    def collect(self, learning: LearningSettings | None) -> None:
        """Have every worker play a rollout with the server's weights."""
        self.workers.call(Sword.collect, self.net.members_for_rollout(), learning)

    def minibatch_gradients(self) -> list[Any]:
        """Return the workers' next gradients for `Model.stepOpt`, combined by node if possible."""
        if self._may_combine():
            return [self.workers.total(mean_of, Sword.learn_gradients, self.net.params)]
        return [report.gradients for report in self.next_reports()]

    def last_reports(self) -> list[Report] | Summary:
        """Return the last step's reports for `Pantheon.step`, with the lives and statistics."""
        steps, logs = (
            (self.pantheon.step, Pantheon.step),
            (self.pantheon.quill.scrawl, Quill.scrawl),
        )
        if self._may_combine(steps, logs):
            return self.workers.total(summary_of, Sword.learn_summary, self.net.params)
        return self.next_reports()

    def next_reports(self) -> list[Report]:
        """Each worker's report on its next optimiser step."""
        reports = self.workers.call(Sword.learn, self.net.params)
        self.net.as_sent = [report.gradients for report in reports]
        return reports

    def _may_combine(self, *methods: tuple[Any, Any]) -> bool:
        """Whether reports may be merged: not if an override expects one from each worker."""
        if self.workers.count == 1 or self.config.run.staleness:
            return False
        methods += (self.net.stepOpt, Model.stepOpt), (self.net.average, Model.average)
        return all(getattr(bound, "__func__", None) is stock for bound, stock in methods)

    def compete(self, perturbation: Spread | None = None) -> tuple[np.ndarray, list[Report]]:
        """Play a generation. Returns each member's fitness, and the reports for `Pantheon.step`.

        Fitness is the reward per life, or per agent-step where the score is lifetime, as every
        life then earns the same. A member that did not play has NaN.

        Args:
            perturbation: For a strategy: the noise with which workers spread the members around
                the first row. By default, the rows play as they are.
        """
        weights = self.net.first_row if perturbation else self.net.params
        if self.config.env.dimensions:  # A function is given nothing but the rows.
            reports = self.workers.call(Sword.compete, Members(weights), perturbation)
            return np.concatenate([report.info["fitness"] for report in reports]), reports
        self.reseat()
        members = self.net.members_with(weights)
        seeds = common_seeds.of_generation(self.net.task, self._generation_began())
        reports = self.workers.call(
            Sword.compete, members, perturbation, seeds, self._remembering()
        )
        earned, steps = (np.sum([r.info[name] for r in reports], 0) for name in ("earned", "steps"))
        lives = tables.concatenate([report.lives for report in reports])
        for report in reports:  # A search mixes rows, so they must share one normaliser.
            report.info["moments"] = pooled(report.info["moments"])
        earned = earned - self.config.algo.alive_bonus * steps
        return self.net.task.info.scoring.fitness(earned, steps, lives), reports

    def _remembering(self) -> LearningSettings | None:
        """The learner's settings, if it stores the steps of `compete`."""
        return None

    def _generation_began(self) -> int:
        """The update whose common seeds apply."""
        return self.pantheon.tick

    def reseat(self) -> None:
        """Shuffle the members over the seats, so that no score rests on a role or a partner."""
        task = self.net.task
        seated = task.seats > 1 and not task.info.scoring.counts_steps
        if seated and self.config.env.assign == "turn":
            seating = seats.shuffled(self.config, task.seats, self.rng)
            self.workers.call(Sword.tell_gods, {"seating": seating})

    @property
    def is_finished(self) -> bool:
        """Whether it has reached a goal of its own, which stops the run."""
        return False

    @property
    def rolled_back(self) -> bool:
        """Whether `Pantheon.step` restored the best, which makes the update's scores outdated."""
        return bool(self.pantheon.quill.row["rollback"])

    def _continue_from(self, state: Mapping[str, Any], branched: bool) -> None:
        """Load this algorithm's state from a checkpoint. The runner calls it."""
        self.load_state_dict(state)
        if branched:
            self.forget_scores()

    def forget_scores(self) -> None:  # noqa: B027
        """Drop the members' recorded scores, because they or their task have changed."""

    def state_dict(self) -> dict[str, Any]:
        """Return what the algorithm needs to resume exactly, as arrays and plain data."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Continue from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """


def _check_squashed_actions(spec: Spec) -> None:
    """SAC and TD3 scale the output of tanh to the bounds, so every dimension needs both."""
    if not (spec.learner and issubclass(spec.learner, ActorCritic)):
        return
    for _, space in spec.agents.values():
        if isinstance(space, Box) and not Bounds(space, spec.spaces.conventions).limited.all():
            raise InputError(
                f"{spec.learner.__name__} needs both bounds for each number of an action, and "
                f"{space} lacks some. Give the action space the range to search, or use ppo."
            )


def _remedy(spec: Spec) -> str:
    """Suggest the algorithm's own recipe, as rates tuned for one member suit several poorly."""
    config = spec.config
    recipe = f"{'cartpole' if spec.info.episodic else 'forage'}-{config.algo.name}"
    if recipe not in RECIPES:
        return "Add `--members 8`."
    env = "" if config.env.id == load_config(recipe).env.id else f" --env {config.env.id}"
    return f"Start from its own recipe, `forge train {recipe}{env}`, or add `--members 8`."
