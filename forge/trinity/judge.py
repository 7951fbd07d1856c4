"""Choosing the best by a periodic game against fixed opponents.

In a shared world the training score depends on the company, which changes as the members learn.
"""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from forge.blade.adapters.base import close
from forge.blade.world import World
from forge.core.seeds import generator
from forge.trinity.arena import Game, scores
from forge.trinity.model import Model
from forge.trinity.players import Frozen, Scripted
from forge.trinity.task import Task


class Judge:
    """Every game has the same worlds and luck. They are not those of `eval` or a tournament."""

    def __init__(self, net: Model) -> None:
        self._net, self._rules = net, net.config.evaluation
        self.clocks = np.zeros(2)
        """The wall-clock and CPU seconds that its games have taken."""
        self._seed = int(generator(net.config.run.seed, "judge").integers(2**62))
        self._task = Task.of(net.config.updated({"TEST": True, "run.seed": self._seed}))
        self._maps = list(net.config.code.maps[: self._rules.worlds])
        self._population = Frozen(self._task, self._rules.worlds * self._task.seats)
        self._opponents = [Scripted(self._task, name) for name in self._rules.opponents]

    def is_due(self, update: int) -> bool:
        """Also at 1, 2, 4 and so on at first, so that a short run has a best."""
        early = update < self._rules.interval and update.bit_count() == 1
        return early or update % self._rules.interval == 0

    def score(self) -> float:
        """Of the members together, with their present weights."""
        started = time.perf_counter(), time.process_time()
        self._population.load(self._net.params, self._net.moments)
        env = self._task.make_env(range(self._rules.worlds))
        try:
            env.reset(self._maps) if isinstance(env, World) else env.reset()
            game = Game(self._task, env, [self._population, *self._opponents], self._seed)
            tally = game.play(self._rules.ticks)
        finally:
            close(env)
        self.clocks += np.subtract((time.perf_counter(), time.process_time()), started)
        return float(scores(self._task, tally[:, 0].sum(0)))

    def state_dict(self) -> dict[str, Any]:
        return {"maps": self._maps}  # A run goes on even if its map files have gone.

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._net.config.world.maps:
            self._maps = self._maps or state.get("maps", [])
