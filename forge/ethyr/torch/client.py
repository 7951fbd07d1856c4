"""Training any torch model from many workers, through a parameter server."""

from forge.ethyr.torch.gradients import NonFiniteError
from forge.ethyr.torch.server import ParameterServer
from forge.ethyr.torch.serving.launcher import launch
from forge.ethyr.torch.serving.loose import pull_all, shared_tensor, sync_all
from forge.ethyr.torch.serving.optimizer import ServerOptimizer
from forge.ethyr.torch.serving.synced import SyncedModel
from forge.ethyr.torch.serving.worker import Worker
from forge.ethyr.workers import WorkerLostError

__all__ = [
    "NonFiniteError",
    "ParameterServer",
    "ServerOptimizer",
    "SyncedModel",
    "Worker",
    "WorkerLostError",
    "launch",
    "pull_all",
    "shared_tensor",
    "sync_all",
]
