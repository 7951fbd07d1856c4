"""Scoring a run's champions while it trains, for curves that mean the same for every method.

Training scores do not: a search logs the mean of its samples, and a learner the return of a policy
that explores.
"""

import time
from collections.abc import Mapping

from forge.blade.lib import sweep_files
from forge.blade.lib.sweep_files import Champion, CurvePoint
from forge.core import live, training_time
from forge.trinity.smith import Native
from forge.trinity.sweeps import champion
from forge.trinity.sweeps.grid import Point

# In shares of the run's limit. Points are denser at first, as the report's axes are logarithmic.
_FIRST, _GROWTH, _WIDEST_GAP = 0.005, 1.5, 0.1
# Scoring may take 3 CPU-seconds, plus a quarter of the CPU time that training has taken.
_FREE_SECONDS, _MOST_SHARE = 3.0, 0.25


class CurveRecorder:
    """An observer for `Native.run`. Its time is not counted as training."""

    def __init__(self, point: Point, native: Native) -> None:
        self._point, self._native = point, native
        self._due, self._spent = _FIRST, 0.0
        self._has_played = False

    def __call__(self, _: object) -> None:
        parts = self._native.parts.values()
        progress = self._progress()
        affordable = _FREE_SECONDS + _MOST_SHARE * min(part.cpu_seconds for part in parts)
        if not self._due <= progress < 1 or self._spent > affordable:
            return
        self._due = min(progress * _GROWTH, progress + _WIDEST_GAP)
        began = time.process_time()
        in_memory = {path: own for part in parts for path, own in part.live_checkpoints().items()}
        with training_time.paused(), live.serving(in_memory):
            found = champion.play(self._point, self._native.trinity.sword)
            for name, part in self._native.parts.items():
                steps = part.pantheon.quill.totals["agent_steps"]
                place = CurvePoint(part.pantheon.tick, int(steps), part.cpu_seconds)
                sweep_files.extend_curve(part.claim.path, scored(place, found, name))
        self._spent += (time.process_time() - began) * self._has_played  # The first may compile.
        self._has_played = True

    def _progress(self) -> float:
        """The share of its nearest limit that the run has used."""
        rows, limits = self._native.rows.values(), self._point.limits
        used = {
            "updates": self._native.pantheon.tick,
            "steps": sum(row["agent_steps"] for row in rows),
            "seconds": max(row["seconds"] for row in rows),
        }
        return max(own / limits[name] for name, own in used.items() if limits.get(name))


def scored(place: CurvePoint, champions: Mapping[str, Champion], species: str) -> CurvePoint:
    return place._replace(score=champions[species].score) if champions else place
