"""ServerOptimizer: a torch optimiser whose steps are taken on the server."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from forge.core.errors import InputError
from forge.ethyr.torch import values
from forge.ethyr.torch.serving.mirror import Mirror, trainable_start
from forge.ethyr.torch.serving.requests import Offer
from forge.ethyr.torch.serving.worker import current_worker, declaration
from forge.ethyr.torch.updaters import UPDATERS, Settings, updater_named

# Where torch's schedulers look for a setting. Adagrad's rate is its rho.
_GROUP_KEYS = {"momentum": {"mom": "momentum"}, "adagrad": {"rho": "lr"}}
# A group's other keys are the user's own, as in torch.
_SETTINGS = {"momentum"}.union(*(kind.defaults for kind in UPDATERS.values()))


class ServerOptimizer(torch.optim.Optimizer):
    """`step` pushes the gradients and pulls the weights, which start as worker 0's.

    Each parameter is a table `name/index`. `settings` are the updater's, and each group may have
    its own. They are sent with every step, so schedulers work. The state is on the server.
    """

    _mirror: Mirror | None = None  # A copy or a pickle has none.

    def __init__(
        self,
        params: Iterable[Any],
        updater: str = "sgd",
        *,
        reduce: str = "mean",
        name: str | None = None,
        **settings: Any,
    ) -> None:
        worker = current_worker("ServerOptimizer")
        self._updater, self._kind, self._reduce = updater, updater_named(updater), reduce
        self._prefix = worker._client_name("optimizer", name)
        self._mirror = Mirror(worker, tracks_changes=False)
        self._tables: dict[str, torch.Tensor] = {}
        self._names: dict[torch.Tensor, str] = {}
        self._group_keys = _GROUP_KEYS.get(updater, {})
        defaults = self._in_torch_terms(self._kind.defaults) | self._checked(settings)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every worker calls this, and worker 0's values start the new parameters."""
        mirror = self._connected()
        if isinstance(param_group, dict):
            if param_group.get("updater", self._updater) != self._updater:
                raise InputError("A ServerOptimizer has one updater. Make another for this group.")
            own = {key: param_group[key] for key in _SETTINGS & param_group.keys()}
            param_group = {k: v for k, v in param_group.items() if k not in own}
            param_group |= self._checked(own, self.defaults)
        super().add_param_group(param_group)
        try:
            group = self.param_groups[-1]
            fresh = enumerate(dict.fromkeys(group["params"]), len(self._tables))
            local = {f"{self._prefix}/{index}": weight for index, weight in fresh}
            options = self._updater, self._reduce, self._settings(group)
            mirror.open(
                local,
                {k: declaration(k, trainable_start(k, w), *options) for k, w in local.items()},
            )
        except BaseException:
            self.param_groups.pop()
            raise
        self._tables |= local
        self._names |= {weight: name for name, weight in local.items()}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A parameter that has a gradient on no worker is not stepped."""
        mirror, loss = self._connected(), None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        offers = {}
        for group in self.param_groups:
            settings = self._settings(group)
            for weight in group["params"]:
                name, grad = self._names[weight], weight.grad
                numbers = None if grad is None else values.as_tensor(grad, name)
                offers[name] = Offer("gradient", numbers, settings)
        mirror.exchange(self._tables, offers)
        return loss

    def pull(self) -> None:
        """Take the server's weights, without a step."""
        self._connected().pull(self._tables)

    def _connected(self) -> Mirror:
        if self._mirror is None:
            raise InputError("This ServerOptimizer is a copy, and has no connection.")
        return self._mirror

    def _checked(self, given: Mapping[str, Any], base: Settings | None = None) -> Settings:
        """Settings as a group holds them, from torch's names or the updater's."""
        ours = dict(given)
        for name, key in self._group_keys.items():
            if key in ours:
                ours.setdefault(name, ours.pop(key))
        return self._in_torch_terms(self._kind.checked(ours, base))

    def _in_torch_terms(self, settings: Settings) -> Settings:
        renamed = {
            key: settings[name] for name, key in self._group_keys.items() if name in settings
        }
        return {k: v for k, v in settings.items() if k not in self._group_keys} | renamed

    def _settings(self, group: Mapping[str, Any]) -> Settings:
        return {name: group[self._group_keys.get(name, name)] for name in self._kind.defaults}
