"""Objects that do a run's work side by side: in this process, each in its own, or on Ray."""

from forge.ethyr.workers.base import CapacityError, Placement, Reply, WorkerLostError, Workers
from forge.ethyr.workers.inline import InlineWorkers
from forge.ethyr.workers.on_ray import RayWorkers
from forge.ethyr.workers.process import ProcessWorkers

BACKENDS: dict[str, type[Workers]] = {
    "inline": InlineWorkers,
    "process": ProcessWorkers,
    "ray": RayWorkers,
}

__all__ = ["BACKENDS", "CapacityError", "Placement", "Reply", "WorkerLostError", "Workers"]
