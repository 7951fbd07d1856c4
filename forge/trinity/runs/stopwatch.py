"""The time that a run has spent on training."""

from forge.core import training_time
from forge.ethyr.workers import Workers


class Stopwatch:
    """Times training, including saves but not start-up or periodic evaluations."""

    def __init__(self) -> None:
        self.seconds = self.cpu_seconds = 0.0
        """Totals over all resumes. A return to a checkpoint also resets them to its values."""
        self.in_call = 0.0
        """Wall-clock seconds since this was made. They never go back."""

    def start(self, workers: Workers) -> None:
        self._workers = workers
        self._clocks = self._read()

    def lap(self) -> float:
        """Count the time since the last lap or the start, and return its wall-clock seconds."""
        before, self._clocks = self._clocks, self._read()
        seconds, cpu_seconds = self._clocks[0] - before[0], self._clocks[1] - before[1]
        self.seconds += seconds
        self.in_call += seconds
        self.cpu_seconds += cpu_seconds
        return seconds

    def _read(self) -> tuple[float, float]:
        wall, cpu = training_time.clocks()
        return wall - self._workers.paused_seconds, cpu + self._workers.cpu_seconds
