"""The survival world as a PettingZoo environment."""

from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from forge.blade.env import NOBODY
from forge.blade.export.stage import METADATA, Stage
from forge.core.errors import InputError


class SurvivalParallelEnv(ParallelEnv):
    """Each life has a new name, such as `member3_17`, so there is no `possible_agents`.

    An episode begins with an agent of each member. It is cut short after `max_cycles` ticks.
    """

    metadata = METADATA

    def __init__(
        self, members: int, max_cycles: int, render_mode: str | None, **settings: Any
    ) -> None:
        self._stage = Stage(members, render_mode, settings)
        self.max_cycles, self.render_mode = max_cycles, render_mode
        self.agents: list[str] = []
        self._rng = np.random.default_rng()

    @property
    def max_num_agents(self) -> int:
        return self._stage.config.agents

    def observation_space(self, agent: str) -> Any:
        return self._stage.observation_space

    def action_space(self, agent: str) -> Any:
        return self._stage.action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        stage = self._stage
        stage.reset(self._rng)
        self._slots: dict[str, int] = {}
        self._ticks = self._lives = 0
        stage.step(births=list(range(min(stage.members, stage.cap))))
        self._name_newborn()
        self.agents = list(self._slots)
        return self._observe()

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        """An agent with no entry in `actions` stands still."""
        if not self.agents:
            raise InputError("No episode is under way. Call reset() first.")
        for name in self.agents:
            if name in actions:
                self._stage.act(self._slots[name], actions[name])
        step = self._stage.step()
        self._ticks += 1
        if not (over := self._ticks >= self.max_cycles):
            self._name_newborn()
        observations, infos = self._observe()
        rewards = {name: float(step.reward[slot]) for name, slot in self._slots.items()}
        died = {name: bool(step.terminated[slot]) for name, slot in self._slots.items()}
        cut_short = {name: over and not dead for name, dead in died.items()}
        self._slots = {name: slot for name, slot in self._slots.items() if not (over or died[name])}
        self.agents = list(self._slots)
        return observations, rewards, died, cut_short, infos

    def _name_newborn(self) -> None:
        member = self._stage.world.member
        for slot in sorted(
            set(np.flatnonzero(member != NOBODY).tolist()) - {*self._slots.values()}
        ):
            self._slots[f"member{member[slot]}_{self._lives}"] = slot
            self._lives += 1

    def _observe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        seen = dict(zip(self._slots, self._stage.observe(list(self._slots.values())), strict=True))
        return {name: own[0] for name, own in seen.items()}, {n: own[1] for n, own in seen.items()}

    def render(self) -> np.ndarray | None:
        return self._stage.render() if self.render_mode else None
