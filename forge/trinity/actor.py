"""One trained member, acting on one observation at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from forge.blade.adapters import MASK
from forge.blade.adapters.spaces import Codec
from forge.core.errors import InputError, unknown
from forge.core.seeds import generator
from forge.ethyr.normaliser import Normaliser
from forge.ethyr.torch import checkpoint
from forge.ethyr.torch.memory import Memory
from forge.ethyr.torch.policy import ModulePolicy
from forge.ethyr.torch.save import Saver
from forge.trinity.config import Config
from forge.trinity.folder import check_rules
from forge.trinity.task import Task

_ONLY = np.zeros(1, np.int64)


class Actor:
    """Call it with an observation, and its `info` if that holds a mask, to get an action."""

    def __init__(self, task: Task, saved: Mapping[str, Any], member: int, greedy: bool, seed: int):
        network, cpu = task.make_network(), torch.device("cpu")
        weights, size = saved["params"][member, None], getattr(network, "state_size", 0)
        if (wanted := sum(p.numel() for p in network.parameters())) != weights.shape[1]:
            raise InputError(
                f"The network has {wanted} weights, but the checkpoint's has {weights.shape[1]}."
            )
        self.greedy = greedy
        self._spaces, self._rng = task.spaces, generator(seed, "actor")
        self._codecs = {name: Codec(task.spaces, *own) for name, own in task.agents.items()}
        self._alike = all(own == next(iter(task.agents.values())) for own in task.agents.values())
        self._memory = Memory(1, size, cpu) if size else None
        self._policy = ModulePolicy(network, task.spaces.sizes, cpu, self._memory)
        self._policy.load(weights)
        self._normaliser = Normaliser(1, task.normalised)
        if "normaliser" in saved.get("companions", {}):
            self._normaliser.load(saved["companions"]["normaliser"][member, None].numpy())
        self._survival = task.survival

    def __call__(self, observation: Any, info: Any = None, *, agent: Any = None) -> Any:
        """`agent` is the name of the one that acts, where agents have different spaces."""
        if not self._alike and str(agent) not in self._codecs:
            raise unknown("agent", str(agent), self._codecs)
        codec = next(iter(self._codecs.values())) if self._alike else self._codecs[str(agent)]
        seen = self._spaces.empty(1)
        codec.write(seen, 0, observation, info)
        if not self._spaces.has_a_choice(seen[MASK]).all():
            raise InputError("The action mask leaves no legal action.")
        if self._survival:
            seen["targets"] = seen["targets"] != 0
        if self._memory:
            seen |= self._memory.addresses(_ONLY)
        noise = None if self.greedy else self._rng.random((1, self._spaces.parts), np.float32)
        decision = self._policy.act(self._normaliser.apply(seen, _ONLY), _ONLY, noise)
        if self._memory and decision.state is not None:
            self._memory.remember(_ONLY, decision.observations, decision.state)
        return codec.actions(self._spaces.bounded(decision.actions.numpy()))[0]

    def reset(self) -> None:
        """Forget the life so far. Call it when an episode begins, if the network is recurrent."""
        if self._memory:
            self._memory.forget(_ONLY)


def load(source: Path, member: int, best: bool, network: Any, greedy: bool, seed: int) -> Actor:
    saver = Saver(0, source)
    if source.is_file():
        saved = checkpoint.read(source)
    elif best and saver.holds_best_only():
        saved = checkpoint.read(saver.best_path)
    else:
        saved = saver.read_latest()
    about = checkpoint.with_arrays(saved["about"])
    check_rules(about)
    if "task" not in about:
        raise InputError(f"The checkpoint in {source} does not say what its weights are for.")
    if best and "saver" in saved and (saved := saved["saver"]["best"]) is None:
        raise InputError(f"{source} has no best checkpoint yet: no update has been scored.")
    if not 0 <= member < len(saved["params"]):
        raise InputError(f"Members are 0 to {len(saved['params']) - 1}, not {member}.")
    config = Config().updated(about["config"]).from_a_stranger().using(network=network)
    return Actor(Task.described(config, about["task"]), saved, member, greedy, seed)
