"""One trained member, acting on one observation at a time."""

from typing import Any

import numpy as np

from forge.blade.adapters import MASK
from forge.blade.adapters.spaces import Codec
from forge.core.errors import InputError, unknown
from forge.core.seeds import generator
from forge.ethyr.normaliser import Normaliser
from forge.ethyr.torch.policy import ModulePolicy
from forge.trinity.players import CPU, make_memory
from forge.trinity.stored import Stored

_ONLY = np.zeros(1, np.int64)


class Actor:
    """Call it with an observation, and its `info` if that holds a mask, to get an action."""

    def __init__(self, saved: Stored, member: int, network: Any, greedy: bool, seed: int) -> None:
        if not 0 <= member < len(saved.weights):
            raise InputError(f"Members are 0 to {len(saved.weights) - 1}, not {member}.")
        task, moments = saved.opened(network)
        self.greedy = greedy
        self._spaces, self._rng = task.spaces, generator(seed, "actor")
        self._codecs = {name: Codec(task.spaces, *own) for name, own in task.agents.items()}
        self._alike = all(own == next(iter(task.agents.values())) for own in task.agents.values())
        self._memory = make_memory(task, 1, CPU)
        self._policy = ModulePolicy(task.make_network(), task.spaces.sizes, CPU, self._memory)
        self._policy.load(saved.weights[member, None])
        self._normaliser = Normaliser(1, task.normalised)
        self._normaliser.load(moments[member, None])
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
