"""`combat` with a user's own rules, and with scripted opponents."""

import runpy
from collections.abc import Iterator
from statistics import median

from benchmarks.common import IDEAS, Rounds, Row, speed, spread

BERRIES = IDEAS / "berries.py"
FIGHTERS = {"opponents": {"share": 0.25, "scripted": ["fighter"], "snapshots": 0}}
SECONDS = 10


def rows() -> Iterator[Row]:
    cases = {
        "`berries.py`, a variant of the world": (
            {"env": runpy.run_path(str(BERRIES))["berries"]},
            0.5,
        ),
        "A quarter of the births going to `fighter`": ({"settings": FIGHTERS}, 0.33),
    }
    kinds = [{}, *(options for options, _ in cases.values())]
    for options in kinds:  # Compiling is start-up.
        speed("combat", updates=2, **options)
    # In turns, as a shared machine's speed drifts.
    rounds = [
        [speed("combat", seed=seed, seconds=SECONDS, **own) for own in kinds]
        for seed in Rounds.seeds()
    ]
    for column, (name, (_, target)) in enumerate(cases.items(), 1):
        rate = median(speeds[column] for speeds in rounds)
        ratios = [speeds[column] / speeds[0] for speeds in rounds]
        result = f"{rate:,.0f} agent-steps per CPU-second: {spread(ratios, '.2f')} times `combat`"
        yield Row(name, result, str(target), median(ratios) >= target)
