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

    seed: int = setting(0, "Every random stream derives from it", low=0)
    worlds: int = setting(64, "Worlds in all, divided among the workers", low=1)
    workers: int = setting(2, "Workers", low=1, high=4096)
    backend: str = setting(
        "auto",
        "`auto` is `ray` with a `ray_address`, `inline` for one worker, and else `process`",
        choices=("auto", *BACKENDS),
    )
    staleness: int = setting(
        0, "Learners: updates that a slow worker may fall behind; 0 waits for all", low=0
    )
    device: str = setting("cpu", "`cpu`, `cuda:N`, or `cuda` to spread workers over all GPUs")
    updates: int | None = setting(None, "Stop at this many updates in all", low=0)
    steps: int | None = setting(None, "Stop at this many agent-steps in all", low=0)
    seconds: float | None = setting(None, "Stop after this much training in one call", low=0)
    worker_timeout: float = setting(300.0, "Seconds of silence that mean a worker hangs", low=0.1)
    worker_restarts: int = setting(3, "Times that lost workers are replaced in one call", low=0)
    ray_address: str | None = setting(
        None, "The Ray cluster to join, as `HOST:PORT` or `auto`. It is not stored with the run"
    )
    until_score: float | None = setting(None, "Stop when the smoothed score is this or more")


@dataclass(frozen=True)
class EnvConfig(Section):
    section = "env"

    id: str = setting(
        SURVIVAL, "`survival`, `compiled:NAME`, `gym:ID`, `envpool:ID` or `module:callable`"
    )
    kwargs: Keywords = setting({}, "Keyword arguments for it")  # noqa: RUF009
    vector: bool = setting(
        True, "Use a Gymnasium id's vector form, if it has one; give a function many rows at once"
    )
    compiled: bool = setting(True, "Compile a `CompiledEnv`. False runs it as Python, to debug it")
    seats: int | None = setting(None, "PettingZoo: most agents in a world at once", low=1)
    assign: str = setting(
        "turn",
        "How agents get members; `own` is your function",
        choices=("turn", "team", "own", "species"),
    )
    normalize_observations: bool = setting(True, "Standardise each Box, except for `ANN`")
    normalize_rewards: bool = setting(
        True, "Centre and scale the rewards that are learned from, except the survival world's"
    )
    dimensions: int | None = setting(
        None, "Makes `id` a function of rows of this many numbers", low=1
    )
    low: tuple[float, ...] = setting(
        (), "A function's lower bounds: one for each number, or one for all; -1e100 is none"
    )
    high: tuple[float, ...] = setting((), "Its upper bounds; 1e100 is none")
    species: str = setting("", "Forge sets it: the one species that this run is of")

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

    id: str = setting("auto", "`auto` chooses from the spaces; `module:callable` is your own")
    recurrent: bool = setting(False, "`auto`: add a GRU")
    embedding: int = setting(32, "`ANN`: width of its codes; a multiple of 4", low=1, high=4096)
    hidden: int = setting(
        64, "Width of the hidden layers. `ANN` needs multiples of 4", low=1, high=16384
    )
    compiled: bool = setting(True, "Compile the network, or its layers, where that is possible")
    weights: str = setting(
        "random", "What members start from; `own` is your `weights=`", choices=("random", "own")
    )
    linear: bool = setting(False, "`auto`: one matrix that starts at 0, with no bias")
    critic: bool = setting(True, "`auto`, except for `ANN`: estimate values. A search needs none")
    greedy: bool = setting(False, "For searches: never sample actions, in training or afterwards")
    central_critic: bool = setting(False, "Estimate values from the environment's `state()` too")


@dataclass(frozen=True)
class AlgoConfig(Section):
    section = "algo"

    name: str = setting("pg", f"`{'`, `'.join(ALGORITHMS)}`, or `module:Class`")
    loss: str = setting(STOCK_LOSS, "`auto` is the algorithm's; `module:function` is your own")
    horizon: int = setting(32, "Ticks in an update's rollout", low=1)
    discount: float = setting(0.99, "Discount per tick", low=0, high=1)
    value_weight: float = setting(0.25, "Weight of the value loss", low=0)
    entropy: float = setting(0.01, "Weight of the entropy bonus", low=0)
    sequence: int = setting(16, "Ticks that a recurrent network's gradient flows back", low=1)
    gae_lambda: float = setting(0.9, "`ppo`: lambda of the advantage estimate", low=0, high=1)
    clip: float = setting(0.2, "`ppo`: how far a probability's ratio may move from 1", low=0)
    epochs: int = setting(1, "`ppo`: passes over each rollout", low=1)
    minibatches: int = setting(8, "`ppo`: optimiser steps in a pass", low=1, high=65536)
    episode_ticks: int = setting(1000, "Searches: ticks after which an episode is cut", low=1)
    greedy: bool = setting(False, "Searches: take the likeliest actions, and do not sample")
    episodes: int = setting(1, "Searches: episodes in each world in a generation", low=1)
    common_seeds: bool = setting(False, "Searches: all members play from the same seeds")
    fixed_seed: int | None = setting(
        None, "Searches: common seeds count up from this in every generation", low=0, high=2**30
    )
    alive_bonus: float = setting(0.0, "Searches: the reward for each step that fitness leaves out")

    def __post_init__(self) -> None:
        super().__post_init__()
        if ":" not in self.name:
            if (name := self.name.strip().lower()) not in ALGORITHMS:
                raise unknown("algo.name", self.name, ALGORITHMS)
            object.__setattr__(self, "name", name)


@dataclass(frozen=True)
class OptimConfig(Section):
    section = "optim"

    name: str = setting("adam", "`ManualAdam` or `ManualSGD`", choices=("adam", "sgd"))
    lr: float = setting(1e-3, "Learning rate", low=0, high=1e6)
    weight_decay: float = setting(
        1e-5, "Share of each weight added to its gradient", low=0, high=1e6
    )
    momentum: float = setting(0.9, "SGD's momentum, or Adam's first beta", low=0, high=0.9999)
    clip: float = setting(
        5.0, "Bound on each element of the averaged gradient", low=1e-9, high=1e30
    )
    anneal_updates: int = setting(
        0, "Updates over which the rate falls linearly; 0 is never", low=0
    )
    anneal_to: float = setting(0.1, "Share of the rate that is left after them", low=0, high=1)
    fresh: bool = setting(False, "With `--from`, start the optimiser anew")


@dataclass(frozen=True)
class CheckpointConfig(Section):
    section = "checkpoint"

    seconds: float = setting(10.0, "Time between writes of the checkpoints and the log", low=0)
    every: int = setting(
        0, "Keep the checkpoint of each multiple of this many updates. 0 is off", low=0
    )
    snapshots: int = setting(6, "Earlier checkpoints kept, besides those of `every`", low=1)
    smoothing: float = setting(
        0.9, "Share of its past that the smoothed score keeps", low=0, high=1
    )
    rollback: bool = setting(
        True, "Go back to the best after `reset_tol` updates without a new one"
    )
    reset_tol: int = setting(256, "Saver's `resetTol`", low=1)
