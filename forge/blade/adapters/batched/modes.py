"""The autoreset modes in which no world can rest for a tick between its episodes."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from forge.blade.adapters.batched.infos import (
    FINAL_INFO,
    FINAL_OBSERVATION,
    autoreset_mode,
    by_key,
    entry,
    final_info,
)
from forge.blade.adapters.batched.resuming import Maker
from forge.blade.adapters.batched.vector import Vector
from forge.blade.adapters.codec import EVERY_ROW
from forge.blade.adapters.final_info import Numbers
from forge.blade.adapters.spaces import Spaces
from forge.blade.env import MASK, Observations
from forge.core.errors import InputError

_COINCIDENCES = 8


class Restless(Vector):
    """The next agent arrives in the tick in which a life ends.

    Until `arrivals` is asked, its slot still shows the last observation, for a bootstrap.
    """

    def __init__(self, env: Any, make: Maker, spaces: Spaces, worlds: range, seed: int) -> None:
        super().__init__(env, make, spaces, worlds, seed)
        self._first_seen = spaces.empty(len(worlds))
        self._ended_worlds = np.zeros(0, np.int64)

    def _begin_episodes(self) -> None:
        self._ended_worlds = self._ended_worlds[:0]
        super()._begin_episodes()

    def arrivals(self) -> dict[int, Any]:
        if len(ended := self._ended_worlds):
            for name, rows in self._seen.items():
                rows[ended] = self._first_seen[name][ended]
            self._ended_worlds = ended[:0]
        return super().arrivals()


class _KeepsLastObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Copies an episode's last observation, which the reset that follows may write over."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return (copy.deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result


class SameStep(Restless):
    """The step that ends an episode returns the next one's first observation."""

    _alike: int | None = 0
    """Truncations whose last observation was the next first one. `None` once that is settled."""

    def _begin_episodes(self) -> None:
        super()._begin_episodes()
        copies = self.env.unwrapped.envs if isinstance(self.env.unwrapped, SyncVectorEnv) else []
        self._guarded = [_KeepsLastObservation(own) for own in copies]
        if self._guarded:
            self._alike = None

    def _step_all(self, actions: Any) -> Any:
        """The guards are in place only for the step, so that a checkpoint does not hold them."""
        if not self._guarded:
            return super()._step_all(actions)
        core = self.env.unwrapped
        copies, core.envs = core.envs, self._guarded
        try:
            return super()._step_all(actions)
        finally:
            core.envs = copies

    def _after_step(self, seen: Any, infos: Any, empty: np.ndarray) -> np.ndarray:
        if self._masks:
            infos = self._masks.add_to(infos, np.ones(len(self.member), bool))
        ended = (self._terminated | self._truncated).nonzero()[0]
        before = {name: rows[ended] for name, rows in self._seen.items()} if len(ended) else {}
        masked = self._codec.write(self._seen, EVERY_ROW, seen, infos)
        if type(masked) is not bool or masked not in self.came_with_mask:
            self._note_masks(masked, np.ones(len(self.member), bool))
        for row, world in enumerate(ended.tolist()):
            for name, rows in self._seen.items():
                self._first_seen[name][world] = rows[world]
            self._see_last(world, infos)
            if self._alike is not None and not self._terminated[world]:
                self._watch_for_overwriting(world, {name: before[name][row] for name in before})
        self._ended_worlds = ended
        return ended

    def _final_numbers(self, slots: np.ndarray) -> Numbers:
        """Where the environment ended the episode, most of its info is of the next one."""
        was_reset = np.zeros(len(self.member), bool)
        was_reset[self._ended_worlds] = True
        found: Numbers = {}
        every = super()._final_numbers(slots)
        for keys in sorted(every, key=lambda keys: keys[:1] == (FINAL_INFO,)):
            is_final, values = keys[:1] == (FINAL_INFO,), every[keys]
            own = ~np.isnan(values)
            if is_final or not (keys and self._is_about_the_end(keys[0])):
                own &= was_reset[slots] == is_final
            if own.any() and keys[:1] != (FINAL_OBSERVATION,):
                found.setdefault(keys[is_final:], np.full(len(slots), np.nan))[own] = values[own]
        return found

    def _is_about_the_end(self, key: Any) -> bool:
        """Whether a key of the infos is given to some worlds only, and not by their reset.

        So a vector wrapper such as `RecordEpisodeStatistics` reports on the episodes that ended.
        """
        flagged = not isinstance(self._infos, Mapping) or f"_{key}" in self._infos
        return flagged and key not in self._told_at_reset

    def _see_last(self, world: int, infos: Any) -> None:
        used = not self._terminated[world]
        if (last := entry(infos, FINAL_OBSERVATION, world)) is not None:
            self._codec.write(self._seen, world, last, final_info(infos, world), used)
        elif used:
            raise InputError(
                "A vector environment that resets in the same step must give a truncated "
                f'episode\'s last observation in info["{FINAL_OBSERVATION}"], to bootstrap from.'
            )

    def _watch_for_overwriting(self, world: int, before: Observations) -> None:
        last = {name: rows[world] for name, rows in self._seen.items()}
        if not _same(last, {name: rows[world] for name, rows in self._first_seen.items()}):
            self._alike = None
        elif not _same(last, before):
            self._alike = (self._alike or 0) + 1
        if self._alike == _COINCIDENCES:
            raise InputError(
                f'In each of {_COINCIDENCES} truncations, info["{FINAL_OBSERVATION}"] was the next '
                "episode's first observation, so values would be learned from the wrong state. If "
                "`reset` writes over the array that `step` returned, return a copy. Otherwise use "
                "another autoreset_mode."
            )


class ResetByMask(Restless):
    """The environment resets nothing by itself."""

    _before_reset: Numbers

    def _after_step(self, seen: Any, infos: Any, empty: np.ndarray) -> np.ndarray:
        self._see(seen, infos)
        ended = self._terminated | self._truncated
        self._ended_worlds = ended.nonzero()[0]
        if len(self._ended_worlds):
            # The reset may write over the step's infos.
            self._before_reset = super()._final_numbers(self._every_slot)
            seen, infos = self.env.reset(options={"reset_mask": ended.copy()})
            infos = self._masks.add_to(by_key(infos), ended) if self._masks else by_key(infos)
            masked = self._codec.write(self._first_seen, EVERY_ROW, seen, infos, ended)
            self._note_masks(masked, ended)
            if not ended.all():
                self._check_the_others_go_on(~ended)
        return self._ended_worlds

    def _final_numbers(self, slots: np.ndarray) -> Numbers:
        if not len(self._ended_worlds):
            return super()._final_numbers(slots)
        found = {keys: values[slots] for keys, values in self._before_reset.items()}
        return {keys: values for keys, values in found.items() if not np.isnan(values).all()}

    def _check_the_others_go_on(self, others: np.ndarray) -> None:
        both = self._seen, self._first_seen
        if not _same(*({name: rows[others] for name, rows in seen.items()} for seen in both)):
            raise InputError(
                'reset(options={"reset_mask": ...}) changed the observations of worlds that the '
                "mask leaves out. If it resets them too, lives would run on across episodes. It "
                "must return their latest observations, or use another autoreset_mode."
            )


def _same(first: Observations, second: Observations) -> bool:
    return all(first[name].tobytes() == second[name].tobytes() for name in first if name != MASK)


def vector_adapter(env: Any, make: Maker, spaces: Spaces, worlds: range, seed: int) -> Vector:
    kinds = {AutoresetMode.SAME_STEP: SameStep, AutoresetMode.DISABLED: ResetByMask}
    return kinds.get(autoreset_mode(env), Vector)(env, make, spaces, worlds, seed)
