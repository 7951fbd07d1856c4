"""The on-policy learners. Both keep `Learner.act`, which samples, and `Learner.learn`."""

import math
from types import MappingProxyType

from forge.trinity.learners.learner import Learner
from forge.trinity.loss import ppo_loss


class PPO(Learner):
    """Proximal policy optimisation (Schulman et al., 2017)."""

    loss = staticmethod(ppo_loss)


class PolicyGradient(PPO):
    """Neural MMO v1.0's policy gradient: one unclipped step on each rollout's full returns."""

    fixed = MappingProxyType({"clip": math.inf, "gae_lambda": 1.0, "epochs": 1, "minibatches": 1})
