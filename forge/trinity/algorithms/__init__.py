"""Each algorithm is one short loop over the server and the workers."""

from forge.trinity.algorithms.base import Algorithm, Watch
from forge.trinity.algorithms.pg import PolicyGradient
from forge.trinity.algorithms.ppo import PPO

ALGORITHMS: dict[str, type[Algorithm]] = {"pg": PolicyGradient, "ppo": PPO}

__all__ = ["ALGORITHMS", "Algorithm", "Watch"]
