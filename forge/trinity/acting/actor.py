"""One trained member, acting on one observation at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from forge.blade.adapters import normalising
from forge.blade.adapters.codec import Codec
from forge.blade.adapters.spaces import has_mask
from forge.blade.env import MASK
from forge.core.errors import InputError, unknown
from forge.core.seeds import generator
from forge.ethyr.torch.rl.policy import ModulePolicy
from forge.trinity.acting.players import NetworkPlayer
from forge.trinity.checkpoints.saved_policy import SavedPolicy
from forge.trinity.population import fit

_ONLY = np.zeros(1, np.int64)


class Actor:
    """A trained policy, from `load_policy`. Call it with an observation to get an action."""

    def __init__(
        self, saved: SavedPolicy, code: Mapping[str, Any], greedy: bool, seed: int
    ) -> None:
        spec = fit.saved_spec(saved, **code)
        self.greedy = greedy or spec.acts_greedily
        self._spaces, self._mask_leaf = spec.spaces, spec.info.mask_leaf
        self._agents, self._masked = spec.agents, saved.masked
        self._turn_based = spec.info.turn_based
        self._wrapper_statistics = spec.wrapper_statistics
        self._awaits_wrappers = bool(normalising.of_observations(spec.wrapper_statistics))
        self._codecs = {n: Codec(spec.spaces, *own, strict=True) for n, own in spec.agents.items()}
        self._alike = all(own == next(iter(spec.agents.values())) for own in spec.agents.values())
        # One observation at a time is not worth compiling for.
        spec.config = spec.config.updated({"network.compiled": False})
        self._player = NetworkPlayer(spec, slots=1)
        self._player.rng = generator(seed, "actor")
        self._player.load(saved.members)

    def restore_wrappers(self, env: Any) -> None:
        """Fix the normalising wrappers of `env` at the statistics that they had in training."""
        normalising.restore_wrappers(env, self._wrapper_statistics)
        self._awaits_wrappers = False

    def __call__(self, observation: Any, info: Any = None, *, agent: Any = None) -> Any:
        """Return an action.

        Args:
            observation: One observation, as the environment gives it.
            info: The environment's `info`, which is needed if it holds the action mask.
            agent: The name of the agent that acts, if agents have different spaces.
        """
        name = self._name(agent)
        seen = self._player.addressed(self._read(name, observation, info), _ONLY)
        self._player.greedy = self.greedy
        decision = self._player.choose_and_remember(seen, _ONLY, _ONLY)
        return self._codecs[name].actions(self._spaces.bounded(decision.actions.numpy()))[0]

    def probabilities(self, observation: Any, info: Any = None, *, agent: Any = None) -> np.ndarray:
        """Return the probability of each choice of a Discrete space, and change no memory.

        The arguments are as for `Actor.__call__`.
        """
        action = self._agents[name := self._name(agent)][1]
        if not isinstance(action, Discrete):
            raise InputError(f"probabilities is for a Discrete space of actions, not {action}.")
        player = self._player
        if player.spec.has_own_actions:
            raise InputError(
                f"{player.spec.learner_name} chooses its actions itself, so Forge does not know "
                "their probabilities."
            )
        seen = player.addressed(self._read(name, observation, info), _ONLY)
        assert isinstance(player.policy, ModulePolicy)
        logits = player.policy.outputs(player.choose(seen, _ONLY, sample=False).observations)
        return logits[0, : action.n].double().softmax(0).numpy()

    def _name(self, agent: Any) -> str:
        if not self._alike and str(agent) not in self._codecs:
            raise unknown("agent", str(agent), self._codecs)
        return next(iter(self._codecs)) if self._alike else str(agent)

    def _read(self, agent: str, observation: Any, info: Any) -> dict[str, np.ndarray]:
        if self._awaits_wrappers:
            raise InputError(
                "This policy was trained behind a NormalizeObservation wrapper, and a new one has "
                "other statistics. Call policy.restore_wrappers(env) before you reset the "
                "environment, and give the policy the wrapped environment's observations."
            )
        seen = self._spaces.empty(1)
        if not self._codecs[agent].write(seen, 0, observation, info):
            self._check_it_needs_no_mask(agent, info)
        for name, values in seen.items():
            if not np.isfinite(values).all():
                raise InputError(f"The observation {name!r} is NaN or infinite.")
        if self._turn_based and not seen[MASK].any():
            raise InputError(
                f"The {MASK} allows no move, so it is not this player's turn, or the game is "
                "over. Give the observation of env.agent_selection, as from env.last()."
            )
        seen[MASK] = self._spaces.with_defaults(seen[MASK])
        if self._mask_leaf:
            seen[self._mask_leaf[0]] = seen[self._mask_leaf[0]] != 0
        return seen

    def _check_it_needs_no_mask(self, agent: str, info: Any) -> None:
        """Refuse a missing mask, unless some training observations had none and `info` is given."""
        masked = True in self._masked or has_mask(self._agents[agent][0])
        if masked and (info is None or False not in self._masked):
            raise InputError(
                f"This policy was trained with an {MASK}, and cannot tell what is legal without "
                "one. Call it as policy(observation, info), with the environment's own, or as "
                f'policy(observation, {{"{MASK}": env.action_masks()}}).'
            )

    def reset(self) -> None:
        """Forget the life so far. Call it when an episode begins, if the network is recurrent."""
        if self._player.memory:
            self._player.memory.forget(_ONLY)
