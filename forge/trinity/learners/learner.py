"""Learner: the base class of gradient methods, Forge's own and the user's."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from gymnasium.spaces import Space
from torch import nn
from torch.utils._pytree import tree_leaves

from forge.core.errors import InputError
from forge.ethyr.torch.rl.one_member.gradient import Step, step_of
from forge.ethyr.torch.rl.one_member.minibatch import Minibatch, learning_now
from forge.ethyr.torch.rl.one_member.network import Outputs
from forge.ethyr.torch.rl.one_member.reports import described
from forge.ethyr.torch.rl.one_member.traced_loss import TracedLoss
from forge.trinity.config import Config
from forge.trinity.networks.harness import check_parameters


class Learner(nn.Module):
    """The base class of gradient methods, such as PPO and SAC. Give your subclass as `algo=`.

    Write it as if there were one policy: each worker makes an instance for each member. Override
    `loss` to be called on minibatches of each rollout, as in PPO. Or override `learn` to choose
    the batches and the optimiser steps yourself. docs/learners.md has examples.

    Attributes:
        observation_space: One agent's observation space.
        action_space: One agent's action space.
    """

    Network: ClassVar[Callable[..., nn.Module] | None] = None
    """The network to use if the user gives none. It is made as by `build`."""
    fixed: ClassVar[Mapping[str, float]] = MappingProxyType({})
    """Settings of the section `algo` that this method fixes, with their values."""
    defaults: ClassVar[Mapping[str, Any]] = {"NPOP": 1, "optim.lr": 1e-3}
    """Settings for a run that names it and no recipe."""
    logs: ClassVar[tuple[str, ...]] = ()
    """The values that its losses report, so that a sweep's `metric` may name them."""

    config: Config
    """The settings that the run began with."""
    settings: Any
    """This member's present values of the inner class `Settings`, if there is one."""
    observation_space: Space[Any]
    action_space: Space[Any]
    network: nn.Module
    """The network that acts, with this member's present weights."""
    workers_per_member: float
    """How many workers a member plays on, on average. Each has only a share of its steps."""

    def __init__(self) -> None:
        """Forge calls this before it sets the attributes above, and calls `setup` afterwards."""
        super().__init__()

    def setup(self) -> None:
        """Make what the method needs beside `self.network`, and set it on `self`.

        Trainable parameters join the member's row of weights. Frozen parameters and buffers are
        the member's state, which `learn` may edit. Any other attribute, such as a `ReplayMemory`,
        stays on its worker. All are saved, and copied when the member is.
        """

    def build(self, make: Callable[..., nn.Module]) -> nn.Module:
        """Make a module, such as a critic, from the two spaces.

        Args:
            make: Its class. If that takes `hidden`, it is given `network.hidden`.
        """
        return make(self.observation_space, self.action_space, **width_for(make, self.config))

    def act(self, observations: Any, outputs: Outputs, greedy: bool) -> Any:
        """Return `[n, parts]` actions, or those and their `[n]` log-probabilities.

        Choices count from 0, and the bounds of a Box are at -1 and 1.

        Args:
            observations: Those of `n` agents of this member, as the network is given them.
            outputs: What the network has made of them.
            greedy: Whether to take the best actions, without exploring.
        """
        policy, value = outputs.policy, outputs.value
        if greedy:
            actions = policy.mode()
        else:
            actions = policy.sample(torch.rand(len(value), policy.parts, device=value.device))
        return actions, policy.log_prob(actions)

    def learn(self, rollout: Minibatch) -> Iterator[Any]:
        """Yield a loss for each optimiser step. After a `yield`, the weights are the new ones.

        Args:
            rollout: All the steps that this member has just played on this worker.
        """
        for batch in rollout.minibatches():
            yield self.loss(batch)

    def loss(self, batch: Minibatch) -> Any:
        """Return the number to minimise, or that and a dict of values to log.

        Args:
            batch: Some steps of this member.
        """
        raise InputError(f"The learner {type(self).__name__} needs a method `loss` or `learn`.")

    def minimise(self, loss: Any, of: Any = None, lr: float | None = None) -> Step:
        """Describe a step for `learn` to yield, which changes only some of the parameters.

        Args:
            loss: A number to minimise, or that and a dict of values to log.
            of: The modules or parameters to change. By default, all that the loss depends on.
            lr: The learning rate of this step, in place of `optim.lr`.
        """
        if context := learning_now.get():
            context.unyielded += 1
        return step_of(loss, of, lr)

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Learner, method)


_FORGES_OWN = {*vars(nn.Module()), *inspect.get_annotations(Learner), "loss", "bonus"}


def width_for(make: Callable[..., nn.Module], config: Config) -> dict[str, int]:
    """The keyword that gives a learner's module the run's width, if it takes one."""
    takes_it = "hidden" in inspect.signature(make).parameters
    return {"hidden": config.network.hidden} if takes_it else {}


def attributes_of(learner: Learner) -> dict[str, Any]:
    """What the user has set on a learner, besides its modules, parameters and buffers."""
    given = vars(learner).items()
    return {k: own for k, own in given if k not in _FORGES_OWN and not isinstance(own, TracedLoss)}


def traced_methods(kind: type[Learner]) -> list[str]:
    """The names of a learner's methods that are compiled when they are called on a batch."""
    names = [name for name in dir(kind) if name == "bonus" or name.rpartition("_")[2] == "loss"]
    own = (name for name in names if getattr(kind, name) is not Learner.loss)
    return [name for name in own if inspect.isroutine(getattr(kind, name))]


def check_learner(learner: Learner) -> None:
    """Refuse what `setup` has made and the optimiser could not learn."""
    check_parameters(learner)
    known = {*learner.parameters(), *learner.network.parameters()}
    for name, value in attributes_of(learner).items():
        for leaf in tree_leaves(value):
            tensors = leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]
            if any(getattr(own, "requires_grad", False) and own not in known for own in tensors):
                raise InputError(
                    f"{type(learner).__name__}.{name} would never be learned, as torch does not "
                    "register it. Use nn.ModuleList for modules, and nn.Parameter for a tensor."
                )


def actions_of(
    learner: Learner, observations: Any, outputs: Outputs, greedy: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Call `act`. Returns `[n, parts]` actions and their log-probabilities, or NaN for those."""
    given = learner.act(observations, outputs, greedy)
    actions, log_prob = given if isinstance(given, tuple) else (given, None)
    rows, parts = outputs.value.shape[0], outputs.policy.parts
    shapes = [(rows, parts), (rows,)] if parts == 1 else [(rows, parts)]
    if not torch.is_tensor(actions) or actions.shape not in shapes:
        raise InputError(
            f"{type(learner).__name__}.act must return a tensor of actions of shape {shapes[0]}, "
            f"not {described(actions)}."
        )
    if log_prob is None:
        log_prob = torch.full_like(outputs.value, torch.nan)
    elif not torch.is_tensor(log_prob) or log_prob.shape != (rows,):
        raise InputError(
            f"{type(learner).__name__}.act must return log-probabilities of shape {(rows,)}, "
            f"not {described(log_prob)}."
        )
    return actions.reshape(rows, parts), log_prob
