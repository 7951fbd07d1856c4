"""Forge's speed beside its targets, as one table. It takes 35 minutes and an idle machine."""

import argparse
from collections.abc import Iterable, Iterator

import growth
import learning
import plain_module
import simulation
import speed
from common import Row, describe_machine

PARTS = {
    "training": speed.training,
    "start": speed.start,
    "simulation": simulation.rows,
    "module": plain_module.rows,
    "growth": growth.rows,
    "minute": learning.one_minute,
    "ten-minutes": learning.ten_minutes,
}


def rows(parts: Iterable[str]) -> Iterator[Row]:
    for name in parts:
        try:
            yield from PARTS[name]()
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("magent2", "stable_baselines3"):
                raise
            yield Row(name, f"Not measured: {error.name} is in the extra `peers`", "", None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Some of: {', '.join(PARTS)}.")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
    print(f"{describe_machine()}\n\n| Measure | Result | Target | Met |\n|---|---|---|---|")
    for row in rows(parts):
        print(row, flush=True)


if __name__ == "__main__":
    main()
