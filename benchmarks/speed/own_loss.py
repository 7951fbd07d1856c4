"""A loss of your own beside the stock loss, and a learner of your own beside the limit."""

import functools
import runpy
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch

from benchmarks.common import ROOT, Rounds, Row, in_turns, speed, spread
from benchmarks.peers import programs
from forge.trinity.loss import ppo_loss

UPDATES, SECONDS = 450, 10
PQN_TARGET, PQN_UPDATES = 0.25, 244
# Of 4, 128, 128 and 2 units: a pass to act, one for the targets, and three in each of 4 epochs.
PQN_OPERATIONS = 2 * (4 * 128 + 128 * 128 + 128 * 2) * (2 + 3 * 4)


def cautious(batch: Any) -> torch.Tensor:
    """PPO, with a penalty on large values."""
    return ppo_loss(batch) + 1e-3 * batch.outputs.value.square().mean()


def standardising(batch: Any) -> torch.Tensor:
    """It needs two passes over the batch before the gradient's."""
    batch.advantages = (batch.advantages - batch.advantages.mean()) / (
        batch.advantages.std() + 1e-8
    )
    return ppo_loss(batch) + 1e-3 * batch.outputs.value.std()


def untraceable(batch: Any) -> torch.Tensor:
    return ppo_loss(batch) + 1e-3 * batch.outputs.value.median()


SHAPES = {
    "means and variances": (standardising, {}),
    "8 members": (cautious, {"NPOP": 8, "run.worlds": 512}),
    "64 members in 64 worlds": (cautious, {"NPOP": 64}),
    "a width of 256": (cautious, {"network.hidden": 256}),
    "an entropy weight that changes in each update": (
        cautious,
        {"schedule.entropy": "0:0.01 99:0"},
    ),
    "a recurrent network, in plain torch": (cautious, {"network.recurrent": True}),
    "a median, in plain torch": (untraceable, {}),
}


def rows() -> Iterator[Row]:
    cartpole = functools.partial(speed, "cartpole", updates=UPDATES)
    combat = functools.partial(speed, "combat", seconds=SECONDS)
    for name, stock, target in (("`cartpole`", cartpole, 0.8), ("`combat`", combat, 0.5)):
        ours = functools.partial(stock, loss=cautious)
        yield in_turns(f"{name} with a loss of your own", ours, stock, "the stock loss", target)
    yield _pqn()
    for name, (loss, settings) in SHAPES.items():
        stock = functools.partial(speed, "cartpole", updates=60, settings=settings)
        ours = functools.partial(stock, loss=loss)
        row = in_turns(f"`cartpole` with {name}", ours, stock, "the stock loss", 0)
        yield Row(row.measure, row.result, "", None)


def _pqn() -> Row:
    measure = "`pqn.py` on `compiled:CartPole-v1`"
    if not programs.BENCH.exists():
        return Row(measure, "Not measured: it needs `../shared`", "", None)
    learner = runpy.run_path(str(ROOT / "experiments" / "ideas" / "pqn.py"), run_name="pqn")["PQN"]
    ours = functools.partial(speed, "general", env="compiled:CartPole-v1", algo=learner, members=1)
    ours(updates=1)  # Compiling is start-up.
    rates, shares = [], []
    for seed in Rounds.seeds():
        rates.append(ours(updates=PQN_UPDATES, seed=seed))
        shares.append(rates[-1] * PQN_OPERATIONS / programs.operations_per_second())
    result = f"{median(rates):,.0f}: {spread(shares, '.0%')} of the limit"
    return Row(measure, result, f"{PQN_TARGET:.0%}", median(shares) >= PQN_TARGET)
