"""Who waits for whom: the clocks, rounds and barriers of the workers that share a server."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from forge.core.errors import ForgeError, InputError
from forge.ethyr.torch.clients.edits import Edits
from forge.ethyr.torch.clients.requests import (
    Answer,
    Barrier,
    Create,
    Edit,
    Exchange,
    Load,
    Recall,
    Request,
    Save,
)
from forge.ethyr.torch.server.server import ParameterServer
from forge.ethyr.torch.server.table import Table
from forge.ethyr.torch.server.updaters import Push
from forge.ethyr.workers import WorkerLostError


@dataclass
class _Wait:
    request: Request
    pushes: dict[str, Push] = field(default_factory=dict)
    """Checked, and held back while the worker is too far ahead."""
    seconds: float = 0.0


class Rounds:
    """Takes requests, and gives each its answer when that is due. It never blocks.

    A worker's clock on a table counts its pushes. Workers that have finished, or stand at the
    barrier, hold nobody up.
    """

    def __init__(
        self, server: ParameterServer, workers: int, staleness: int | None, timeout: float
    ) -> None:
        self._server, self._staleness, self._timeout = server, staleness, timeout
        self.running = set(range(workers))
        self.failure: Exception | None = None
        """Once set, every request is refused, except for the updaters' state."""
        self._active = set(self.running)
        self._waits: dict[int, _Wait] = {}
        self._answers: dict[int, Answer] = {}
        self._clocks: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._pending: dict[str, dict[int, Push]] = {}
        self._edits = Edits(server)
        self._refusals: dict[int, ForgeError] = {}
        """Of rounds that failed, for the workers that took part and have yet to be told."""
        self._sets: dict[str, tuple[int, frozenset[str]]] = {}
        """For each table: who first asked for it, and all the tables of that request."""

    def submit(self, worker: int, request: Request) -> None:
        try:
            self._waits[worker] = _Wait(request, self._checked(worker, request))
        except ForgeError as error:
            self._answers[worker] = Answer(error=error)
        if isinstance(request, Barrier):
            self._active.discard(worker)

    def leave(self, worker: int, error: Exception | None = None) -> None:
        """The worker's function has ended."""
        self.running.discard(worker)
        self._active.discard(worker)
        self.failure = self.failure or error

    def patience(self) -> float | None:
        """Seconds until the oldest wait is over its limit, or `None` if nobody waits."""
        return min((self._timeout - wait.seconds for wait in self._waits.values()), default=None)

    def elapse(self, seconds: float) -> None:
        for wait in self._waits.values():
            wait.seconds += seconds

    def answers(self) -> dict[int, Answer]:
        """Do all that can be done now. Returns the answers that have become due."""
        while not self.failure and (self._close_rounds() | self._serve() or self._meet()):
            pass
        self.failure = self.failure or self._stalemate()
        for worker, wait in list(self._waits.items()) if self.failure else ():
            if isinstance(wait.request, Recall):  # The worker may be saving a last checkpoint.
                self._answer(worker, self._result(worker, wait.request))
            else:
                self._answer(worker, error=WorkerLostError(_cause(self.failure)))
        answers, self._answers = self._answers, {}
        return dict(sorted(answers.items()))

    def _checked(self, worker: int, request: Request) -> dict[str, Push]:
        """Refusals come before any wait, so a message counts whole or not at all."""
        if not isinstance(request, Exchange):
            return {}
        for name in request.pulls:
            self._server[name]
        checked = self._server.checked
        for name, edit in request.edits.items():
            if edit.then is not None:
                checked(name, worker, *edit.then)
        return {name: checked(name, worker, *offer) for name, offer in request.pushes.items()}

    def _answer(self, worker: int, result: object = None, error: Exception | None = None) -> None:
        del self._waits[worker]
        self._answers[worker] = Answer(result, error or self._refusals.pop(worker, None))

    def _laggards(self, worker: int, name: str) -> set[int]:
        """The workers that must push to a table before `worker` may use it again."""
        if self._staleness is None:
            return set()
        if self._staleness == 0:
            pending = self._pending.get(name, {})
            return self._active - pending.keys() if worker in pending else set()
        clocks = self._clocks[name]
        return {other for other in self._active if clocks[worker] - clocks[other] > self._staleness}

    def _held(self, worker: int, names: Iterable[str]) -> bool:
        return any(
            worker in self._pending.get(name, ()) or self._laggards(worker, name) for name in names
        )

    def _tables_awaited(self, wait: _Wait) -> Iterable[str]:
        if isinstance(wait.request, Exchange):
            return wait.pushes or wait.request.pulls
        return self._server if isinstance(wait.request, Save) else ()

    def _close_rounds(self) -> bool:
        """Apply the pushes that wait for no other. Unless synchronous, each is its own round."""
        complete = [
            name
            for name, pushes in self._pending.items()
            if self._staleness != 0 or self._active <= pushes.keys()
        ]
        for name in complete if self._staleness == 0 else ():
            self._refuse_if_edits_clash(name)
        for name in complete:
            pushes = list(self._pending.pop(name, {}).values())
            for together in [pushes] if self._staleness == 0 else [[push] for push in pushes]:
                edits = self._edits_of(name, (push.worker for push in together))
                try:
                    self._server.apply(name, self._edits.apply(name, edits, together))
                except ForgeError as error:
                    self._refusals |= {push.worker: type(error)(*error.args) for push in together}
        return bool(complete)

    def _edits_of(self, name: str, workers: Iterable[int]) -> dict[int, Edit]:
        """Those that came with these workers' pushes. Whoever edits is waiting for a pull."""
        requests = {w: self._waits[w].request for w in workers if w in self._waits}
        return {
            worker: request.edits[name]
            for worker, request in requests.items()
            if isinstance(request, Exchange)
            and name in request.edits
            and not self._waits[worker].pushes
        }

    def _refuse_if_edits_clash(self, name: str) -> None:
        """The whole step is withdrawn, so that none of its tables changes."""
        edits = self._edits_of(name, self._pending.get(name, ()))
        if not self._edits.clash(name, edits):
            return
        for worker in self._pending[name]:
            self._refusals[worker] = InputError(
                f"Table {name!r}: the workers have loaded or edited different values. Load the "
                "same on each, or on one alone, and pull after unequal numbers of steps."
            )
        step = self._waits[min(edits)].request
        for table in step.pushes if isinstance(step, Exchange) else ():
            self._pending.pop(table, None)

    def _serve(self) -> bool:
        """Move on the requests that a worker makes alone. Returns whether any moved."""
        moved = False
        for worker, wait in sorted(self._waits.items()):
            request = wait.request
            if isinstance(request, Barrier | Load) or self._held(
                worker, self._tables_awaited(wait)
            ):
                continue
            if isinstance(request, Create) and not all(n in self._server for n in request.tables):
                continue
            moved = True
            if worker in self._refusals:
                self._answer(worker)
            elif wait.pushes:
                for name, push in wait.pushes.items():
                    self._pending.setdefault(name, {})[worker] = push
                    self._clocks[name][worker] += 1
                wait.pushes = {}
            else:
                try:
                    self._answer(worker, self._result(worker, request))
                except ForgeError as error:
                    self._answer(worker, error=error)
        return moved

    def _result(self, worker: int, request: Create | Exchange | Recall | Save) -> object:
        server = self._server
        if isinstance(request, Save):
            self._edits.preview(worker, request.edits).save(request.path)
            return None
        if isinstance(request, Recall):
            return {name: server[name].updater.learned() for name in request.tables}
        if isinstance(request, Create):
            self._check_layouts(worker, request)
        known = request.pulls if isinstance(request, Exchange) else dict.fromkeys(request.tables)
        return {
            name: (server[name].version, server.pull(name, worker=worker))
            for name, version in known.items()
            if version != server[name].version
        }

    def _check_layouts(self, worker: int, request: Create) -> None:
        for name, declared in request.tables.items():
            self._server.check_layout(name, declared.layout, f"worker {worker}")
        # A client that lacks some of the tables would leave the others' rounds waiting for it.
        own = frozenset(request.tables)
        earlier = dict.fromkeys(self._sets[name] for name in request.tables if name in self._sets)
        for other, theirs in earlier:
            if odd := own ^ theirs:
                has, lacks = (worker, other) if min(odd) in own else (other, worker)
                raise InputError(
                    f"Worker {has} shares {min(odd)!r}, and worker {lacks} does not. A client "
                    "must have the same parameters and buffers on every worker."
                )
        for name in own:
            self._sets.setdefault(name, (worker, own))

    def _meet(self) -> bool:
        """With every worker waiting: load, or create, or else open the barrier."""
        if not self._waits or len(self._waits) < len(self.running):
            return False
        requests = {worker: wait.request for worker, wait in sorted(self._waits.items())}
        # A worker may stand in for worker 0 only if that is not on its way here.
        leader = min(self._active, default=None)
        for worker, request in requests.items():
            if isinstance(request, Load):
                self._load(request, [w for w, r in requests.items() if _same_load(r, request)])
                return True
            if isinstance(request, Create) and worker == leader:
                self._create(worker, request)
                return True
        if self._active:
            return False
        for worker in requests:
            self._answer(worker)
        self._active = set(self.running)
        self._clocks.clear()
        return True

    def _load(self, request: Load, workers: list[int]) -> None:
        refusal = None
        try:
            self._server.load(request.path)
            self._edits.forget()
        except ForgeError as error:
            refusal = error
        for worker in workers:
            self._answer(worker, error=refusal and type(refusal)(*refusal.args))

    def _create(self, worker: int, request: Create) -> None:
        try:
            self._check_layouts(worker, request)
        except InputError as error:
            self._answer(worker, error=error)
            return
        for name, (layout, value, settings) in request.tables.items():
            if name not in self._server:
                self._server.hold(
                    name, Table(value, layout.updater, settings, reduce=layout.reduce)
                )

    def _stalemate(self) -> Exception | None:
        """The error that ends the launch, if waiting longer is no use."""
        if not self.running and self._refusals:
            return self._refusals[min(self._refusals)]
        if self._waits and len(self._waits) == len(self.running):
            waits = " ".join(f"Worker {w} waits {self._why(w)}." for w in sorted(self._waits))
            return InputError(
                f"The workers wait for each other. {waits} They must create the same tables in the "
                "same order, and meet at a barrier after unequal numbers of steps."
            )
        for worker, wait in sorted(self._waits.items()):
            if wait.seconds >= self._timeout:
                return WorkerLostError(
                    f"Worker {worker} waited {self._timeout:g} seconds {self._why(worker)}."
                )
        return None

    def _why(self, worker: int) -> str:
        wait = self._waits[worker]
        for name in self._tables_awaited(wait):
            if laggards := self._laggards(worker, name):
                return f"for worker {min(laggards)} to push to {name!r}"
        absent = min(self.running - self._waits.keys() or self._active - {worker} or {worker})
        if isinstance(wait.request, Create):
            name = next(name for name in wait.request.tables if name not in self._server)
            return f"for worker {absent} to create {name!r}"
        goal = "load" if isinstance(wait.request, Load) else "reach the barrier"
        return f"for worker {absent} to {goal}"


def _same_load(request: Request, load: Load) -> bool:
    return isinstance(request, Load) and request.path == load.path


def _cause(failure: Exception | None) -> str:
    if isinstance(failure, WorkerLostError):
        return str(failure)
    return f"The launch has failed with {type(failure).__name__}: {failure}"
