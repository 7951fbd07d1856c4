"""The settings that every run has. The defaults are the `classic` recipe's."""

from dataclasses import dataclass

from forge.core.errors import InputError, unknown
from forge.core.settings import Keywords, Section, setting
from forge.ethyr.search.bounds import RowBounds
from forge.ethyr.workers import BACKENDS

LIMITS = ("updates", "steps", "seconds", "until_score")
SURVIVAL = "survival"
STOCK_LOSS = "auto"
ALGORITHMS: tuple[str, ...] = ("pg", "ppo", "es", "cmaes", "pgpe", "ars", "ga", "map-elites")
ALGORITHMS += ("cma-mae", "pbt", "selection", "league")
ALGORITHMS += ("neat", "novelty", "nsga2")
OFF_POLICY = "sac", "td3", "dqn"
ALGORITHMS += (*OFF_POLICY, "cem-rl")


@dataclass(frozen=True)
class RunConfig(Section):
    section = "run"

    seed: int = setting(0, "The seed of every random generator in the run", low=0)
    worlds: int = setting(
        64, "The number of copies of the environment, which are divided among the workers", low=1
    )
    workers: int = setting(
        2,
        "The number of workers that play worlds and compute gradients in parallel",
        low=1,
        high=4096,
    )
    backend: str = setting(
        "auto",
        "Where workers run. `auto` means `ray` if there is a `ray_address`, `inline` (in this "
        "process) for one worker, and otherwise `process`",
        choices=("auto", *BACKENDS),
    )
    staleness: int = setting(
        0,
        "For gradient methods: how many updates a slow worker may fall behind. With 0, every "
        "update waits for all workers",
        low=0,
    )
    device: str = setting("cpu", "`cpu`, `cuda:N`, or `cuda` to spread workers over all GPUs")
    updates: int | None = setting(
        None, "Stop when the run has made this many updates, resumes included", low=0
    )
    steps: int | None = setting(
        None, "Stop when the run has played this many agent-steps, resumes included", low=0
    )
    seconds: float | None = setting(
        None, "Stop after this many seconds of training. Each resume counts from 0", low=0
    )
    worker_timeout: float = setting(
        300.0, "A worker that is silent for this many seconds counts as lost", low=0.1
    )
    worker_restarts: int = setting(
        3, "How many times lost workers are replaced before training stops", low=0
    )
    ray_address: str | None = setting(
        None, "The Ray cluster to join, as `HOST:PORT` or `auto`. It is not stored with the run"
    )
    until_score: float | None = setting(
        None, "Stop when the moving average of the score reaches this"
    )


@dataclass(frozen=True)
class EnvConfig(Section):
    section = "env"

    id: str = setting(
        SURVIVAL,
        "The environment: `survival`, `compiled:NAME`, `gym:ID`, `envpool:ID`, or your own as "
        "`module:callable`",
    )
    kwargs: Keywords = setting({}, "Keyword arguments for the environment")  # noqa: RUF009
    vector: bool = setting(
        True,
        "Use Gymnasium's vectorised version of the environment, if it has one. In `optimise`, "
        "give the function many rows at once",
    )
    compiled: bool = setting(
        True, "Compile a `CompiledEnv`. Set it to false to debug one as plain Python"
    )
    seats: int | None = setting(
        None, "For PettingZoo: the most agents that are in one world at once", low=1
    )
    assign: str = setting(
        "turn",
        "Which member plays each agent: the members in turn, by team, by your `assign` "
        "function (`own`), or by species",
        choices=("turn", "team", "own", "species"),
    )
    normalize_observations: bool = setting(
        True,
        "Standardise Box observations by their running mean and variance. The survival world's "
        "`ANN` does not need it",
    )
    normalize_rewards: bool = setting(
        True,
        "Centre and scale rewards for learning. Scores and the survival world's rewards are "
        "never changed",
    )
    dimensions: int | None = setting(
        None, "The length of a row, if `id` is a function to optimise. `--size` sets it", low=1
    )
    low: tuple[float, ...] = setting(
        (),
        "The lower bounds of a function's rows: one for each number, or one for all. -1e100 "
        "means no bound",
    )
    high: tuple[float, ...] = setting(
        (), "The upper bounds of a function's rows. 1e100 means no bound"
    )
    species: str = setting("", "The species that this part of a run trains. Forge sets it")

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = {"low": len(self.low), "high": len(self.high)}
        size = self.dimensions or max(counts.values())
        for name in (name for name, count in counts.items() if count not in (0, 1, size)):
            raise InputError(f"env.{name} has {counts[name]} bounds, for rows of {size} numbers.")
        if any(counts.values()) and not (wide := (bounds := self.bounds).widths > 0).all():
            at = int(wide.argmin())
            raise InputError(
                f"A lower bound must be under its upper bound, but number {at} of a row has "
                f"{bounds.low[at]:g} and {bounds.high[at]:g} (env.low and env.high)."
            )

    @property
    def bounds(self) -> RowBounds:
        return RowBounds(self.low, self.high)


@dataclass(frozen=True)
class NetworkConfig(Section):
    section = "network"

    id: str = setting(
        "auto",
        "`auto` is Forge's default network for the environment's spaces. Give your own as "
        "`module:callable`",
    )
    recurrent: bool = setting(
        False, "Give the default network a memory: a GRU or, for `neat`, recurrent connections"
    )
    embedding: int = setting(
        32,
        "The width of the encoders of the survival world's `ANN`. It must be a multiple of 4",
        low=1,
        high=4096,
    )
    hidden: int = setting(
        64,
        "The width of the hidden layers. For `ANN` it must be a multiple of 4",
        low=1,
        high=16384,
    )
    compiled: bool = setting(
        True, "Compile the network where that is possible. If false, it runs in torch"
    )
    weights: str = setting(
        "random",
        "How members are initialised. Giving `weights=` sets it to `own`",
        choices=("random", "own"),
    )
    linear: bool = setting(
        False, "Make the default network a linear policy that starts at 0 and has no bias"
    )
    critic: bool = setting(
        True,
        "Give the default network a value head. Searches do not need one, and `ANN` always has one",
    )
    greedy: bool = setting(
        False, "For searches: always take the likeliest action, in training and afterwards"
    )
    central_critic: bool = setting(False, "Also give the critic the environment's global `state()`")


@dataclass(frozen=True)
class AlgoConfig(Section):
    section = "algo"

    name: str = setting("pg", f"`{'`, `'.join(ALGORITHMS)}`, or `module:Class`")
    loss: str = setting(
        STOCK_LOSS, "`auto` is the algorithm's loss. Give your own as `module:function`"
    )
    horizon: int = setting(32, "The length of an update's rollout, in ticks of each world", low=1)
    discount: float = setting(0.99, "The discount factor, gamma", low=0, high=1)
    value_weight: float = setting(0.25, "Weight of the value loss", low=0)
    entropy: float = setting(0.01, "Weight of the entropy bonus", low=0)
    sequence: int = setting(
        16, "For a recurrent network: the length of backpropagation through time, in ticks", low=1
    )
    gae_lambda: float = setting(
        0.9, "For `ppo`: the lambda of generalised advantage estimation", low=0, high=1
    )
    clip: float = setting(
        0.2, "For `ppo`: the probability ratio is clipped at this distance from 1", low=0
    )
    epochs: int = setting(1, "For `ppo`: the number of passes over each rollout", low=1)
    minibatches: int = setting(
        8, "For `ppo`: the number of optimiser steps in each pass", low=1, high=65536
    )
    episode_ticks: int = setting(
        1000, "For searches: an episode is truncated after this many ticks", low=1
    )
    greedy: bool = setting(False, "For searches: take the likeliest actions, in place of sampling")
    episodes: int = setting(
        1, "For searches: how many episodes each world plays in a generation", low=1
    )
    common_seeds: bool = setting(
        False,
        "For searches: evaluate all members on the same seeds, to reduce the noise in fitness",
    )
    fixed_seed: int | None = setting(
        None,
        "For searches: evaluate on the same seeds in every generation, counting up from this one",
        low=0,
        high=2**30,
    )
    alive_bonus: float = setting(
        0.0,
        "For searches: subtract this from each step's reward in fitness, to cancel a bonus for "
        "staying alive",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if ":" not in self.name:
            if (name := self.name.strip().lower()) not in ALGORITHMS:
                raise unknown("algo.name", self.name, ALGORITHMS)
            object.__setattr__(self, "name", name)


@dataclass(frozen=True)
class OptimConfig(Section):
    section = "optim"

    name: str = setting("adam", "The optimiser", choices=("adam", "sgd"))
    lr: float = setting(1e-3, "Learning rate", low=0, high=1e6)
    weight_decay: float = setting(
        1e-5,
        "This multiple of each weight is added to its gradient (an L2 penalty)",
        low=0,
        high=1e6,
    )
    momentum: float = setting(0.9, "SGD's momentum, or Adam's first beta", low=0, high=0.9999)
    clip: float = setting(
        5.0, "Each element of the gradient is clipped to plus or minus this", low=1e-9, high=1e30
    )
    anneal_updates: int = setting(
        0,
        "The learning rate falls linearly over this many updates. With 0, it stays constant",
        low=0,
    )
    anneal_to: float = setting(0.1, "The final learning rate, as a share of `lr`", low=0, high=1)
    fresh: bool = setting(
        False, "With `--from`, start with a new optimiser, in place of the other run's"
    )


@dataclass(frozen=True)
class CheckpointConfig(Section):
    section = "checkpoint"

    seconds: float = setting(
        10.0, "The seconds between two writes of the checkpoints and the log", low=0
    )
    every: int = setting(
        0, "Also keep a checkpoint after every so many updates. 0 turns this off", low=0
    )
    snapshots: int = setting(
        6, "How many earlier checkpoints are kept, besides those of `every`", low=1
    )
    smoothing: float = setting(
        0.9,
        "The decay of the score's moving average, which chooses the best checkpoint",
        low=0,
        high=1,
    )
    rollback: bool = setting(
        True, "Go back to the best checkpoint when the score has stopped improving"
    )
    reset_tol: int = setting(
        256, "With `rollback`: go back after this many updates without a new best", low=1
    )
