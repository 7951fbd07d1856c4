"""`experiments/ideas/own_world.py` as it is shipped, beside `combat`.

It has the default network, and learns by PPO with one pass over each rollout.
"""

import importlib
import sys
from collections.abc import Iterator
from statistics import median

from benchmarks.common import IDEAS, Rounds, Row, speed, spread

SECONDS, TARGET = 10, 0.5


def rows() -> Iterator[Row]:
    sys.path.append(str(IDEAS))
    example = importlib.import_module("own_world")
    runs = {"env": example.Pasture, "settings": example.SETTINGS}, {"recipe": "combat"}
    for run in runs:  # Compiling is start-up.
        speed(**run, updates=1)
    rounds = [[speed(**run, seconds=SECONDS, seed=n) for run in runs] for n in Rounds.seeds()]
    own, combat = map(median, zip(*rounds, strict=True))
    ratios = [ours / theirs for ours, theirs in rounds]
    yield Row(
        "A world of your own, with the default network",
        f"{own:,.0f} agent-steps per CPU-second: {spread(ratios, '.2f')} times "
        f"`combat`'s {combat:,.0f}",
        str(TARGET),
        median(ratios) >= TARGET,
    )
