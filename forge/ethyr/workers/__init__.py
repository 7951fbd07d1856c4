"""Objects that do a run's work side by side: in this process, or each in its own."""

from forge.ethyr.workers.base import Placement, Reply, WorkerLostError, Workers
from forge.ethyr.workers.inline import InlineWorkers
from forge.ethyr.workers.process import ProcessWorkers

BACKENDS: dict[str, type[Workers]] = {"inline": InlineWorkers, "process": ProcessWorkers}

__all__ = ["BACKENDS", "Placement", "Reply", "WorkerLostError", "Workers"]
