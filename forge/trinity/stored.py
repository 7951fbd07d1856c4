"""Trained weights, from a run or a checkpoint file, with what is needed to play them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from forge.core.errors import InputError
from forge.ethyr.normaliser import empty_moments
from forge.ethyr.torch import checkpoint
from forge.ethyr.torch.save import Saver
from forge.trinity.config import Config
from forge.trinity.folder import check_rules
from forge.trinity.task import Task


class Stored(NamedTuple):
    config: Config
    description: dict[str, Any]  # Of its `Task`
    weights: torch.Tensor
    normaliser: torch.Tensor | None
    classes: dict[str, str]  # The user's own, by role

    def opened(self, network: Any = None, assign: Any = None) -> tuple[Task, np.ndarray]:
        """A task that makes the weights' network, and the moments that they normalise by."""
        task = Task.described(self.config.using(network=network, assign=assign), self.description)
        wanted = sum(weights.numel() for weights in task.make_network().parameters())
        if wanted != self.weights.shape[1]:
            raise InputError(
                f"The network has {wanted} weights, but the checkpoint's has "
                f"{self.weights.shape[1]}."
            )
        blank = empty_moments(len(self.weights), task.normalised)
        return task, blank if self.normaliser is None else self.normaliser.numpy()


def read(source: Path, best: bool) -> Stored:
    saver = Saver(0, source)
    if source.is_file():
        saved = checkpoint.read(source)
    elif best and saver.holds_best_only():
        saved = checkpoint.read(saver.best_path)
    else:
        saved = saver.read_latest()
    about = checkpoint.with_arrays(saved.get("about", {}))
    check_rules(about)
    if "task" not in about:
        raise InputError(f"The checkpoint in {source} does not say what its weights are for.")
    classes = saved.get("extra", {}).get("runner", {}).get("classes", {})
    if best and "saver" in saved and (saved := saved["saver"]["best"]) is None:
        raise InputError(f"{source} has no best checkpoint yet: no update has been scored.")
    config = Config().updated(about["config"]).from_a_stranger()
    normaliser = saved.get("companions", {}).get("normaliser")
    return Stored(config, about["task"], saved["params"], normaliser, classes)
