"""Learners: how one member acts, what it keeps of its experience, and what it minimises."""

from collections.abc import Mapping
from typing import Any, TypeGuard

from forge.core.errors import InputError
from forge.core.signatures import check_method
from forge.trinity.config import Config
from forge.trinity.learners.dqn import DQN
from forge.trinity.learners.learner import Learner
from forge.trinity.learners.ppo import PPO, PolicyGradient
from forge.trinity.learners.sac import SAC
from forge.trinity.learners.td3 import TD3

__all__ = ["DQN", "LEARNERS", "SAC", "TD3", "Learner", "is_learner", "learner_of"]

LEARNERS: dict[str, type[Learner]] = {"pg": PolicyGradient, "ppo": PPO}
LEARNERS |= {"sac": SAC, "td3": TD3, "dqn": DQN}
"""Forge's learners, by the names that `algo.name` and the `learner` settings take."""

_CALLS = {
    "__init__": (),
    "setup": (),
    "act": ("observations", "outputs", "greedy"),
    "learn": ("rollout",),
    "loss": ("batch",),
}
_MAY_BE_FIXED = (
    "clip",
    "discount",
    "entropy",
    "epochs",
    "gae_lambda",
    "minibatches",
    "value_weight",
)


def is_learner(code: Any) -> TypeGuard[type[Learner]]:
    return isinstance(code, type) and issubclass(code, Learner)


def learner_of(config: Config, recorded: Mapping[str, Any] | None) -> type[Learner] | None:
    """Return the Learner class that a run's members use, if they use one.

    Args:
        config: The run's settings and code.
        recorded: If the weights only play, the task as their checkpoint describes it. It says
            whether the user's class is a Learner, the only kind of algorithm needed to play.
    """
    if (name := config.own_name("algo")) is None:
        return LEARNERS.get(config.recorded_name("algo"))
    if recorded is not None and not recorded.get("own_learner"):
        return None
    if not is_learner(found := config.own_code("algo")):
        if name == config.algo.name:  # A subclass of pbt or the like inherits its learner.
            return LEARNERS.get(getattr(getattr(config, config.algorithm_section), "learner", ""))
        raise InputError(f"The learner {name} must subclass forge.trinity.Learner.")
    for method, arguments in _CALLS.items():
        check_method(found, method, arguments, f"The learner {name}")
    if not (found.overrides("loss") or found.overrides("learn")):
        raise InputError(f"The learner {name} needs a method `loss` or `learn`.")
    if others := sorted(found.fixed.keys() - set(_MAY_BE_FIXED)):
        raise InputError(f"{name}.fixed may name {', '.join(_MAY_BE_FIXED)}, and not {others[0]}.")
    return found
