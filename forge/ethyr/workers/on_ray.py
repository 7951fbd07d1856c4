"""Workers on Ray: an actor for each node if they are called in step, and else for each worker.

Ray is told never to restart an actor or repeat a call: a new actor would have lost its worlds, and
a repeated call would be applied twice. A loss is reported, and the caller starts new workers.
"""

import contextlib
import math
import os
import pickle
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from forge.core import tree
from forge.ethyr.workers import cluster, sources
from forge.ethyr.workers.base import (
    EXIT_SECONDS,
    START_SECONDS,
    Arguments,
    CapacityError,
    Placement,
    R,
    Reply,
    WorkerLostError,
    Workers,
)
from forge.ethyr.workers.host import ONE_THREAD
from forge.ethyr.workers.node import REPLIES_INLINE, Node, Outcome, as_pieces

_PLACEMENT_SECONDS = 20  # Long enough for Ray to notice a dead node, or to free a last run's CPUs.
_GRACE_SECONDS = 10
_GPUS = "CUDA_VISIBLE_DEVICES"


class RayWorkers(Workers):
    def _open(self, placement: Placement) -> None:
        self._stack = contextlib.ExitStack()
        self._calls: dict[Any, list[int]] = {}
        self._replies: deque[Reply] = deque()
        self._actors: list[Any] = []
        self._add: bytes | None = None
        self._branches: list[range] = []
        self.node_seconds = 0.0
        """The part of `cpu_seconds` that the actors spent on passing calls on, and on adding."""
        private = placement.address is None and not cluster.is_connected()
        ray = self._ray = self._stack.enter_context(
            cluster.connected(placement.address, self.count)
        )
        needs = {
            "CPU": float(placement.cpus),
            **({"GPU": self._gpu_share()} if placement.gpu else {}),
        }
        group = self._reserve(needs)
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy

        def options(place: int) -> dict[str, Any]:
            resources = {"num_cpus": needs["CPU"], "num_gpus": needs.get("GPU", 0)}
            return {**resources, "scheduling_strategy": strategy(group, place)}

        # An actor takes the first of its places, and its processes use the others.
        places = self._by_node(group) if placement.in_step else [[i] for i in range(self.count)]
        self.groups = tree.assign_workers([len(own) for own in places])
        """The workers of each actor."""
        self._actor_of = {worker: i for i, own in enumerate(self.groups) for worker in own}
        self._grace = _GRACE_SECONDS if len(places) < self.count else 0
        gpus = self._gpus([p for own in places for p in own[1:] if placement.gpu], options)
        # A private Ray has a home of its own, but workers need the user's, with its caches.
        home = {"HOME": str(Path.home())} if private or placement.private else {}
        own_code = ray.put(pickle.dumps(sources.own_sources()))
        inline = {"runtime_env": {"env_vars": REPLIES_INLINE}} if placement.in_step else {}
        kind = ray.remote(max_restarts=0, max_task_retries=0, **inline)(Node)
        for workers, own in zip(self.groups, places, strict=True):
            variables = [ONE_THREAD | home | gpus.get(place, {}) for place in own]
            by_worker = dict(zip(workers, variables, strict=True))
            actor = kind.options(**options(own[0])).remote(by_worker, self.count, own_code)
            self._actors.append(actor)

    def _by_node(self, group: Any) -> list[list[int]]:
        nodes = self._ray.util.placement_group_table(group)["bundles_to_node_id"]
        places: dict[str, list[int]] = {}
        for place, node in sorted(nodes.items()):
            places.setdefault(node, []).append(place)
        return list(places.values())

    def _gpus(
        self, places: Sequence[int], options: Callable[[int], dict[str, Any]]
    ) -> dict[int, dict[str, str]]:
        """Ray says which GPU a place has only to what runs in it."""
        ray, ask = self._ray, self._ray.remote(max_retries=0)(_visible_gpus)
        asked = [ask.options(**options(place)).remote() for place in places]
        try:
            return dict(zip(places, ray.get(asked, timeout=START_SECONDS), strict=True))
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"A node was lost: {_cause(error)}.") from None

    def _nodes(self) -> list[Mapping[str, float]]:
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def _gpu_share(self) -> float:
        """A whole GPU if there are enough, and else as large a share as leaves room for all."""
        if not sum(node.get("GPU", 0) for node in self._nodes()):
            raise CapacityError("The workers need GPUs, and the Ray cluster has none.", 0)
        shares = (math.floor(1e4 / sharing) / 1e4 for sharing in range(1, self.count + 1))
        return next(
            (share for share in shares if self._room({"CPU": 1, "GPU": share}) >= self.count),
            math.floor(1e4 / self.count) / 1e4,
        )

    def _room(self, needs: Mapping[str, float]) -> int:
        """How many workers the cluster would hold, if nothing else ran on it."""
        return sum(
            min(_fitting(int(node.get(name, 0)), amount) for name, amount in needs.items())
            for node in self._nodes()
        )

    def _reserve(self, needs: Mapping[str, float]) -> Any:
        """Ray would let an actor wait forever, so all places are booked first, or none."""
        ray = self._ray
        if self._room(needs) >= self.count:
            group = ray.util.placement_group([dict(needs)] * self.count)
            self._stack.callback(self._release, group)
            if group.wait(_PLACEMENT_SECONDS):
                return group
        if busy := (room := self._room(needs)) >= self.count:
            free = ray.available_resources()
            room = min(self.count - 1, *(int(free.get(k, 0) / v) for k, v in needs.items()))
        raise CapacityError(
            f"{self.count} workers need a CPU{' and a share of a GPU' * ('GPU' in needs)} each, "
            f"but the Ray cluster has room for {room}{', beside its other jobs' * busy}.",
            room,
        )

    def _release(self, group: Any) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.util.remove_placement_group(group)

    def total(self, add: Callable[[R, R], R], method: Callable[..., R], /, *args: Any) -> R:
        self._add, self._branches = pickle.dumps(add), []
        try:
            results = self.call(method, *args)
        finally:
            self._add = None
        branches = sorted(self._branches, key=lambda workers: workers.start)
        parts = (tree.Subtotal(workers, results[workers.start]) for workers in branches)
        return tree.fold(parts, self.count, add)[0].value

    def _send(self, workers: Sequence[int], method: str | None, each: Sequence[Arguments]) -> None:
        calls = [self._packed(method, args) for args in each]
        shared = as_pieces(calls, self._ray.put) if len(calls) == 1 else None
        places: dict[int, list[int]] = {}
        for place, worker in enumerate(workers):
            places.setdefault(self._actor_of[worker], []).append(place)
        for actor, own in places.items():
            pieces = shared or as_pieces([calls[place] for place in own], self._ray.put)
            called = [workers[place] for place in own]
            call = self._actors[actor].answer.remote(called, self._patience, self._add, *pieces)
            self._calls[call] = called

    def _receive(self, seconds: float) -> Reply | None:
        if not self._replies:
            # The first ready call in the list is taken, so the oldest cannot be starved.
            ready, _ = self._ray.wait(list(self._calls), timeout=seconds)
            if not ready:
                return None
            self._take(ready[0], self._calls.pop(ready[0]))
        return self._replies.popleft()

    def _take(self, call: Any, workers: list[int]) -> None:
        """File a reply for each of `workers`. A branch's total is that of its first."""
        try:
            outcome: Outcome = self._ray.get(call, timeout=self.timeout)
        except self._ray.exceptions.RayError as error:
            others = f", with {len(workers) - 1} more on its node" if workers[1:] else ""
            loss = WorkerLostError(f"Worker {workers[0]} was lost{others}: {_cause(error)}.")
            self._replies.extend(Reply(worker, None, loss) for worker in workers)
            return
        self.cpu_seconds += outcome.cpu_seconds + outcome.own_seconds
        self.node_seconds += outcome.own_seconds
        for branch, parcel in outcome.replies:
            parts = [memoryview(part) for part in parcel]
            reply = self._opened(branch.start, parts, 0.0, outcome.paused_seconds)
            rest = [w for w in workers if w != reply.worker] if outcome.lost else branch[1:]
            self._replies.extend([reply, *(Reply(worker, None, reply.error) for worker in rest)])
            if self._add:
                self._branches.append(branch)

    def _close(self) -> None:
        with self._stack:
            if self._actors:
                self._retire()
            for actor in self._actors:
                self._ray.kill(actor)
            self._calls, self._actors = {}, []

    def _retire(self) -> None:
        retiring = {a.is_free.remote(): a.retire.remote(self.timeout) for a in self._actors}
        free, _ = self._ray.wait(list(retiring), num_returns=len(retiring), timeout=EXIT_SECONDS)
        if free:
            calls = [retiring[answer] for answer in free]
            self._ray.wait(calls, num_returns=len(calls), timeout=self.timeout + self._grace)


def _fitting(units: int, amount: float) -> int:
    """A share of a unit cannot be made up from two."""
    return units * int(1 / amount + 1e-9) if amount <= 1 else int(units // amount)


def _visible_gpus() -> dict[str, str]:
    return {_GPUS: os.environ[_GPUS]} if _GPUS in os.environ else {}


def _cause(error: Exception) -> str:
    """Ray's last line has it, and then a paragraph of guesses."""
    return str(error).strip().rpartition("\n")[2].partition(". ")[0].rstrip(".")
