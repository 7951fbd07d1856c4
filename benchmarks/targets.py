"""Forge's speed beside its targets, as one table. It takes about two hours.

It exits with status 1 if a target is missed, a part crashes, or nothing could be measured.
"""

import argparse
import traceback
from collections.abc import Iterable, Iterator

from benchmarks.common import Rounds, Row, judge
from benchmarks.scores import off_policy, survival
from benchmarks.speed import (
    compiled,
    convolutions,
    growth,
    own_env,
    own_loss,
    own_network,
    own_rules,
    own_world,
    plain_module,
    simulation,
    training,
)

PARTS = {
    "ppo": compiled.ppo,
    "es": compiled.es,
    "limit": compiled.limit,
    "particles": compiled.particles,
    "breakout": convolutions.breakout,
    "grids": convolutions.grids,
    "frames": convolutions.frames,
    "sac": off_policy.speeds,
    "training": training.rows,
    "start": training.start,
    "simulation": simulation.rows,
    "module": plain_module.rows,
    "release": plain_module.against_release,
    "network": own_network.rows,
    "loss": own_loss.rows,
    "env": own_env.rows,
    "world": own_world.rows,
    "rules": own_rules.rows,
    "growth": growth.rows,
    "minute": survival.one_minute,
    "ten-minutes": survival.ten_minutes,
}
PEERS = ("magent2", "stable_baselines3")


def rows(parts: Iterable[str]) -> Iterator[Row]:
    for name in parts:
        try:
            yield from PARTS[name]()
        except (Exception, SystemExit) as error:  # The other parts are still worth measuring.
            if isinstance(error, ModuleNotFoundError) and error.name in PEERS:
                yield Row(name, f"Not measured: {error.name} is in the extra `peers`", "", None)
            else:
                traceback.print_exc()
                yield Row(name, f"Crashed: {error!r}", "", False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Some of: {', '.join(PARTS)}.")
    parser.add_argument("--rounds", type=int, default=Rounds.count, help="Of each comparison.")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    parts, Rounds.count = args.parts or list(PARTS), args.rounds
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
    judge(rows(parts))


if __name__ == "__main__":
    main()
