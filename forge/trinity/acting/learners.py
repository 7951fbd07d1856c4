"""A player's learners: one for each member, with that member's weights, state and settings."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Space

from forge.blade.env import NOBODY
from forge.core.errors import InputError
from forge.core.own_settings import give_settings, providing
from forge.core.seeds import generator
from forge.ethyr.torch.compiler.autograd import AutogradUsed, WithoutAutograd
from forge.ethyr.torch.compiler.recording.calls import Recordings
from forge.ethyr.torch.device import Seeded
from forge.ethyr.torch.members import Members
from forge.ethyr.torch.rl.memory import STATE
from forge.ethyr.torch.rl.one_member.forward_passes import ForwardPasses
from forge.ethyr.torch.rl.one_member.gradient import Differentiator
from forge.ethyr.torch.rl.one_member.minibatch import Minibatch
from forge.ethyr.torch.rl.one_member.network import MemberNetwork, as_written
from forge.ethyr.torch.rl.one_member.replay import ReplayMemory
from forge.ethyr.torch.rl.one_member.sketch import Sketch
from forge.ethyr.torch.rl.one_member.traced_loss import TracedBonus, TracedLoss, Tracing
from forge.ethyr.torch.rl.policy import ModulePolicy
from forge.ethyr.torch.rl.traced import TracedPolicy
from forge.ethyr.torch.save import exact
from forge.trinity.config import Config
from forge.trinity.learners import Learner
from forge.trinity.learners.learner import attributes_of, traced_methods
from forge.trinity.learners.numbers import note_numbers, recall_numbers
from forge.trinity.networks import own_module
from forge.trinity.networks.contents import Contents, contents, differences
from forge.trinity.task import Spec, has_own_loss, make_network
from forge.trinity.task.made_up import made_up

_CONSTANTS = Space, torch.dtype, torch.device, FunctionType, BuiltinFunctionType

ACT = "act"


class TakesGradientsError(InputError):
    """The user's loss needs its network in plain torch, and was given compiled outputs."""


class Member:
    """The user's code for one member on one worker."""

    def __init__(
        self, spec: Spec, policy: ModulePolicy, number: int, loss: Any, tracing: Tracing
    ) -> None:
        assert spec.learner
        module = make_network(spec)
        self.network = MemberNetwork(policy, number, module, own_module(module))
        self.gradient = Differentiator(list(self.network.parameters.values()))
        self.learner: Learner = getattr(module, "learner", None) or spec.learner()
        # A loss that keeps state belongs to a member, as a learner does.
        self._loss = copy.deepcopy(loss) if _has_state(loss) else loss
        if spec.has_own_learner:
            self.network.lend()
        elif isinstance(policy, TracedPolicy) and not (
            policy.obstacle or spec.config.code.loss_takes_gradients
        ):
            self.network.programs = policy.programs
        if isinstance(policy, TracedPolicy) and not policy.obstacle:
            self.network.without_gradient = ForwardPasses(self.network, tracing.compiler)
        self.losses = self._traced_losses(tracing)
        vars(self.learner).update(self.losses)
        weights = list(self.network.parameters.values())
        self.acting = Recordings(self.learner.act, module, weights)
        self._frozen = {k: own for k, own in module.named_parameters() if not own.requires_grad}
        self._first_contents = self._unsaved_contents()

    def _traced_losses(self, tracing: Tracing) -> dict[str, TracedLoss]:
        """Stand-ins for the learner's losses and bonus. The user's `loss=` replaces its own."""
        learner, loss, traced = self.learner, self._loss, {}
        own = {name: getattr(learner, name) for name in traced_methods(type(learner))}
        given = {} if loss is None else {"loss": loss}
        if callable(getattr(loss, "bonus", None)):
            given["bonus"] = loss.bonus
        for name, code in (own | given).items():
            call = functools.partial(self._call, code, name == "loss") if name in given else code
            kind, lasts = TracedBonus if name == "bonus" else TracedLoss, learner.overrides("learn")
            traced[name] = kind(name, code, call, self.network, tracing, lasts and name != "bonus")
            if name in given:
                traced[name].before = self._give_settings
        return traced

    def _give_settings(self) -> None:
        give_settings(self._loss, self._members, self.network.member)

    def _unsaved_contents(self) -> Contents:
        module, kept = self.network.module, [f"learner.{name}" for name in vars(self.learner)]
        saved = [*self.network.parameters.values(), *module.state_dict(keep_vars=True).values()]
        return contents(module, saved, {*kept, *self.network.state_names})

    def unsaved_edits(self) -> list[str]:
        """Return the network's attributes that have changed, though no checkpoint holds them."""
        if not self.network.is_lent:
            return []
        unfrozen = [name for name, own in self._frozen.items() if own.requires_grad]
        return unfrozen + differences(self._first_contents, self._unsaved_contents())

    def _call(self, function: Any, is_loss: bool, batch: Minibatch) -> Any:
        """Call the user's `loss=`. PPO's statistics are logged whatever that loss computes."""
        if is_loss or not isinstance(batch, Sketch):
            batch._forward(with_terms=not self.learner.overrides("act"))
        if not self.network.programs or isinstance(batch, Sketch):
            return function(batch)
        try:
            with WithoutAutograd():
                return function(batch)
        except AutogradUsed:
            raise TakesGradientsError(
                "The loss takes a gradient itself, or hooks into one, which it did not do when it "
                "was tried at the start. Compiled outputs cannot give those: set "
                "network.compiled=false."
            ) from None

    def load(self, members: Members) -> None:
        self._members = members
        self.network.load_state(members.state)
        give_settings(self.learner, members, self.network.member)
        self._as_loaded = {k: own.clone() for k, own in self.learner.named_buffers(recurse=False)}

    def rewind(self) -> None:
        """Undo what `act` has counted. A member that is only played stays as it was saved."""
        for name, values in self._as_loaded.items():
            self.learner.get_buffer(name).copy_(values)
        recall_numbers(self.learner)

    def _kept(self) -> dict[str, Any]:
        """Return the learner's attributes that are neither in the member's row nor its state."""
        attributes = attributes_of(self.learner).items()
        kept = {
            name: own
            for name, own in attributes
            if not (isinstance(own, _CONSTANTS) or _is_shared(own))
        }
        return kept | {"loss": self._loss} if _has_state(self._loss) else kept

    def state_dict(self) -> dict[str, Any]:
        kind, saved = type(self.learner).__name__, {}
        for name, value in self._kept().items():
            if isinstance(
                value, ReplayMemory
            ):  # Its blocks must stay where a checkpoint sees them.
                saved[name] = value.state_dict()
                continue
            whose = "The loss's state_dict" if name == "loss" else f"{kind}.{name}"
            saved[name] = exact.freeze(
                dict(value.state_dict()) if _has_state(value) else value, whose
            )
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        kept = self._kept()
        for name, frozen in saved.items():
            if isinstance(frozen, dict):  # A memory, which may have become a shared one
                if name in kept:
                    kept[name].load_state_dict(frozen)
            elif _has_state(kept.get(name)):
                kept[name].load_state_dict(exact.thaw(frozen))
            elif name != "loss":
                vars(self.learner)[name] = exact.thaw(frozen)


class Learners:
    """A worker's `Member` for each member number. Each is made when it is first needed."""

    def __init__(self, spec: Spec, policy: ModulePolicy, learn: bool) -> None:
        self._spec, self.policy, self.learn = spec, policy, learn
        self._loss = make_loss(spec.config) if learn and has_own_loss(spec.config) else None
        self._made: dict[int, Member] = {}
        self._saved: dict[int, Mapping[str, Any]] = {}
        self._shared: dict[str, ReplayMemory] = {}
        self._saved_shared: dict[str, Any] = {}
        blank, run = spec.blank(0), spec.config.run
        self.observation_types = {name: blank[name].dtype for name in spec.normalised}
        self.workers = 1 if run.ray_address else run.workers
        self.on_this_machine = round(spec.config.NPOP * min(self.workers, spec.workers_per_member))
        self.name = getattr(spec.learner, "__name__", "")
        plain = spec.config.code.untraced
        self.tracing = Tracing(_not_traced(spec, policy) | dict(plain or {}), plain is not None)

    def __getitem__(self, number: int) -> Member:
        """Return the `Member`, with its network refreshed to the present weights."""
        if (member := self._made.get(number)) is None:
            member = Member(self._spec, self.policy, number, self._loss, self.tracing)
            self._made[number] = member
            self._share_memories(member.learner)
            member.load(self._members)
            member.load_state_dict(self._saved.pop(number, {}))
        member.network.refresh()
        return member

    def _share_memories(self, learner: Learner) -> None:
        """The first learner's shared memories take the place of every later one's."""
        for name, own in attributes_of(learner).items():
            if _is_shared(own):
                if name not in self._shared and name in self._saved_shared:
                    own.load_state_dict(self._saved_shared.pop(name))
                vars(learner)[name] = self._shared.setdefault(name, own)

    def load(self, members: Members) -> None:
        """Load `members`. A member copied from another inherits that one's learner attributes."""
        self._members = members
        if members.sources is not None:
            replaced = np.flatnonzero(members.sources != np.arange(len(members))).tolist()
            # A memory's state is a view, and its member may add to it before the copy is made.
            states = {source: self._state_of(source) for source in set(members.sources[replaced])}
            states = copy.deepcopy(states)
            inherited = {number: states[members.sources[number]] for number in replaced}
            if self._spec.workers_per_member < self._spec.config.run.workers:
                for number in (own for own in replaced if members.sources[own] != NOBODY):
                    inherited[number] = _with_memories(inherited[number], self._state_of(number))
            self._saved |= inherited
            self._made = {
                number: own for number, own in self._made.items() if number not in inherited
            }
        for member in self._made.values():
            member.load(members)

    def _state_of(self, number: int) -> Mapping[str, Any]:
        made = self._made.get(number)
        return made.state_dict() if made else self._saved.get(number, {})

    def edited_state(self, played: Iterable[int]) -> dict[int, dict[str, torch.Tensor]]:
        """Return the frozen parameters and buffers that the user's code changed, by member.

        Only the members that have `played` here note their numbers, as another's may be outdated.
        """
        for name in (name for own in self._made.values() for name in own.unsaved_edits()):
            if name not in self._set_by_forward:
                raise InputError(
                    f"{as_written(name)!r} was edited, but it is not persistent: the member would "
                    "not act with the edit, and a resume would lose it. Make it a persistent "
                    "buffer or a frozen parameter when the network or the learner is set up. "
                    "A run cannot freeze or unfreeze a parameter, nor replace a trainable one."
                )
        for number in played:
            note_numbers(self._made[number].learner)
        edits = {number: own.network.edited_state() for number, own in self._made.items()}
        return {number: edited for number, edited in edits.items() if edited}

    @functools.cached_property
    def _set_by_forward(self) -> list[str]:
        """A network may leave its activations in attributes, for a loss to read."""
        module, seen = make_network(self._spec), made_up(self._spec, 2, np.random.default_rng(0))
        for parameter in module.parameters():  # A layer may recompute a weight from these.
            parameter.data.add_(1)
        first, given = contents(module), {k: torch.from_numpy(own) for k, own in seen.items()}
        if size := getattr(module, "state_size", 0):
            given[STATE] = torch.zeros(2, size)
        with contextlib.suppress(Exception):  # It may rightly fail on made-up observations.
            module(given)
        return differences(first, contents(module))

    def state_dict(self) -> dict[str, Any]:
        kept = [self._state_of(number) for number in range(self._spec.config.NPOP)]
        shared = {name: own.state_dict() for name, own in self._shared.items()}
        return {"code": self._code(), "members": kept, "shared": {**self._saved_shared, **shared}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the learners' saved attributes, unless the learner or the loss has changed."""
        same_code = state.get("code") == self._code()
        self._made, self._saved = {}, dict(enumerate(state["members"] if same_code else ()))
        self._shared, self._saved_shared = {}, {**state.get("shared", {})} if same_code else {}

    def _code(self) -> list[str]:
        """Name the learner and the loss without modules, as `__main__` may change on resume."""
        learner = self._spec.learner if self._spec.has_own_learner else None
        return [getattr(learner, "__name__", ""), self._spec.config.algo.loss.rpartition(":")[2]]


def traced_names(spec: Spec) -> list[str]:
    """The names of the user's functions that are traced where they can be."""
    assert spec.learner
    names = [ACT] * spec.has_own_actions + list(traced_methods(spec.learner))
    has_bonus = has_own_loss(spec.config) and hasattr(spec.config.own_code("loss"), "bonus")
    return list(dict.fromkeys(names + ["bonus"] * has_bonus))


def _not_traced(spec: Spec, policy: ModulePolicy) -> dict[str, str]:
    """The functions that cannot be traced whatever they do, each with the reason."""
    names = [ACT, "loss", "bonus", *traced_methods(cast(type[Learner], spec.learner))]
    if not isinstance(policy, TracedPolicy) or policy.obstacle:
        return dict.fromkeys(names, "has a network that runs in plain torch")
    return dict.fromkeys(names[1:], "has a recurrent network") if policy.is_recurrent else {}


def make_loss(config: Config) -> Any:
    """The function or object that the user gave as `loss=`."""
    function = config.own_code("loss")
    if not isinstance(function, type):
        return function
    try:
        # Every worker must draw the same random layers and constants.
        with providing(config.own), Seeded(generator(config.run.seed, "loss"), torch.device("cpu")):
            return function()
    except TypeError as error:
        problem = f"is a class, so it is made with no arguments, which failed: {error}"
        raise InputError(f"The loss {config.algo.loss} {problem}. Give an instance.") from error


def _with_memories(parent: Mapping[str, Any], child: Mapping[str, Any]) -> dict[str, Any]:
    """The parent's saved attributes, but with the child's memories unless both have played here.

    Memories stay on their workers. A child would otherwise give up all its steps for none.
    """

    def filled(saved: Mapping[str, Any]) -> set[str]:
        return {k for k, own in saved.items() if isinstance(own, dict) and own["steps"]["added"]}

    kept = filled(parent) ^ filled(child)
    given = {name: own for name, own in parent.items() if name not in kept}
    return given | {name: child[name] for name in kept & child.keys()}


def _is_shared(part: Any) -> bool:
    return isinstance(part, ReplayMemory) and part.shared


def _has_state(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
