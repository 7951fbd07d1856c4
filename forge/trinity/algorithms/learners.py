"""The algorithms that others may wrap, by the names that `learner` settings take."""

from forge.trinity.algorithms.base import Algorithm, Watch
from forge.trinity.algorithms.pg import PolicyGradient
from forge.trinity.algorithms.ppo import PPO

LEARNERS: dict[str, type[Algorithm]] = {"pg": PolicyGradient, "ppo": PPO, "none": Watch}
