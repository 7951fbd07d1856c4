"""What workers load or write into their own copies of a table, and how the table takes it.

An edit sets values. As a delta it would be halved by a mean, doubled by a sum, and bent by the
updater.
"""

import copy
from collections.abc import Mapping, Sequence

import torch

from forge.ethyr.torch.clients.requests import Edit
from forge.ethyr.torch.optim import State
from forge.ethyr.torch.server import values
from forge.ethyr.torch.server.server import ParameterServer
from forge.ethyr.torch.server.table import Table
from forge.ethyr.torch.server.updaters import Push

_ROUNDING = 16  # Units in the last place by which machines may differ over the same edit.


class Edits:
    """The server's side, for one launch. `edits` are by worker, and are those of one round."""

    def __init__(self, server: ParameterServer) -> None:
        self._server = server
        self._editors: dict[str, _Editor] = {}

    def clash(self, name: str, edits: Mapping[int, Edit]) -> bool:
        """Whether they differ, and the table has no way to combine them."""
        return not self._averages(name, edits) and _differ(list(edits.values()))

    def apply(self, name: str, edits: Mapping[int, Edit], pushes: list[Push]) -> list[Push]:
        """Returns what is left of the round's pushes."""
        if not any(edit.where.any() or edit.state is not None for edit in edits.values()):
            return pushes
        if self._averages(name, edits) and _differ(list(edits.values())):
            return pushes
        self._editor(name).apply(edits)
        rests = {worker: edit.then for worker, edit in edits.items() if edit.then is not None}
        return [
            self._server.checked(name, push.worker, *rests[push.worker])
            if push.worker in rests
            else push
            for push in pushes
            if push.worker in rests or push.kind != "value"  # Such a value is from before the load.
        ]

    def preview(self, worker: int, unsent: Mapping[str, Edit]) -> ParameterServer:
        """The tables as one worker's edits, by table, would leave them."""
        edited = ParameterServer()
        for name in self._server:
            editor = copy.deepcopy(self._editor(name)) if name in unsent else None
            if editor:
                editor.apply({worker: unsent[name]})
            edited.hold(name, editor.table if editor else self._server[name])
        return edited

    def forget(self) -> None:
        """The tables have been replaced, so no earlier edit is in them."""
        self._editors.clear()

    def _editor(self, name: str) -> "_Editor":
        if name not in self._editors:
            self._editors[name] = _Editor(self._server[name])
        return self._editors[name]

    def _averages(self, name: str, edits: Mapping[int, Edit]) -> bool:
        """Whether the workers' whole pushes give the mean of their values, as in federated
        averaging. A sum or another updater would give values that no worker meant."""
        *_, updater, reduce = self._server[name].layout
        in_pushes = all(edit.then is not None for edit in edits.values())
        return in_pushes and (updater, reduce) == ("add", "mean")


class _Editor:
    """Applies edits to one table. One that several workers make counts once, however late."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._latest = torch.zeros_like(table.params, device="cpu").flatten()
        self._versions = torch.zeros_like(self._latest, dtype=torch.long)
        """For each element, the table's version after the edit that wrote `_latest`."""
        self._state: State = {}
        self._state_version = 0

    def apply(self, edits: Mapping[int, Edit]) -> None:
        """Where they differ by rounding, the lowest-numbered worker's holds."""
        table, ordered = self.table, sorted(edits.items(), reverse=True)
        fresh = {worker: edit.where & ~self._repeated(edit) for worker, edit in ordered}
        for worker, edit in ordered:
            table.assign(fresh[worker], edit.weights)
            table.updater.edited(worker, edit.where, edit.weights)
            self._record(edit, fresh[worker])
            if edit.state is not None and not (
                self._state_version > edit.seen and _equal(edit.state, self._state)
            ):
                table.updater.relearn(edit.state)
                self._state, self._state_version = edit.state, table.version

    def _record(self, edit: Edit, where: torch.Tensor) -> None:
        self._latest = edit.weights.where(where, self._latest)
        self._versions[where] = self.table.version

    def _repeated(self, edit: Edit) -> torch.Tensor:
        """Where another worker has made this edit already. Making it again would undo steps."""
        return (self._versions > edit.seen) & _alike(edit, self._latest)


def _differ(edits: Sequence[Edit]) -> bool:
    """Whether the edits of one round cannot all hold."""
    if len(edits) < 2:
        return False
    merged, taken = edits[0].weights, torch.zeros_like(edits[0].where)
    for edit in edits:
        claimed = edit.where | (edit.then is not None)  # A load is of the whole table.
        if (taken & claimed & ~_alike(edit, merged)).any():
            return True
        merged, taken = edit.weights.where(claimed, merged), taken | claimed
    states = [edit.state for edit in edits if edit.state is not None]
    return not all(_equal(state, states[0]) for state in states)


def _alike(edit: Edit, other: torch.Tensor) -> torch.Tensor:
    if edit.then is not None or not other.is_floating_point():
        return values.same(edit.weights, other)
    return edit.weights.isclose(other, rtol=_ROUNDING * torch.finfo(other.dtype).eps, atol=0)


def _equal(state: State, other: State) -> bool:
    return state.keys() == other.keys() and all(torch.equal(state[k], other[k]) for k in state)
