"""Playing sides through the kernel where that is possible, and else through the host's loop."""

import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from forge.blade.adapters.lifecycle import no_exit
from forge.blade.adapters.shared import SpeciesView, whole_of
from forge.blade.compiled import kernels
from forge.blade.compiled.worlds import CompiledWorlds
from forge.blade.env import NOBODY, Columns
from forge.blade.lib import tables
from forge.core.pointers import address_of
from forge.ethyr.torch.compiler.machine.layout import BLOCK
from forge.trinity.acting import loop
from forge.trinity.acting.experience import Experience
from forge.trinity.acting.fused.adapted import AdaptedLoop
from forge.trinity.acting.fused.choice import needs_python_only_to_step, obstacle
from forge.trinity.acting.fused.layout import Play, Player, Stop
from forge.trinity.acting.fused.seats import spawn
from forge.trinity.acting.fused.tables import PlayerTables, address
from forge.trinity.acting.fused.ticks import play_ticks
from forge.trinity.acting.loop import Follower, Side
from forge.trinity.acting.players import NetworkPlayer

_SECONDS_IN_A_CALL = 0.2  # Python handles Ctrl-C only between calls.
_FIRST_ALLOWANCE, _MOST_GROWTH = 256, 16


def play(sides: Sequence[Side], ticks: int) -> None:
    """Play as `loop.play` does. If a `Follower` watches, play may stop after fewer ticks."""
    followers = [own for side in sides for own in side.observers if isinstance(own, Follower)]
    first, worlds = cast(NetworkPlayer, sides[0].players[0]), whole_of(sides[0].batches[0].env)
    if not obstacle(sides):
        if first.fused_loop is None or first.fused_loop.worlds is not worlds:
            first.fused_loop = FusedLoop(worlds)
        first.fused_loop.play(sides, ticks, followers[0] if followers else None)
    elif ticks > 1 and needs_python_only_to_step(sides):
        if first.fused_loop is None or first.fused_loop.worlds is not worlds:
            first.fused_loop = AdaptedLoop(worlds, sides[0])
        first.fused_loop.play(sides[0], ticks)
    else:
        loop.play(sides, 1 if followers else ticks)


class FusedLoop:
    """Plays a batch of compiled `worlds`. It keeps the kernel's tables between rollouts."""

    def __init__(self, worlds: CompiledWorlds) -> None:
        self.worlds, self._allowance = worlds, _FIRST_ALLOWANCE
        self._tables: dict[tuple[int, int], PlayerTables] = {}
        self._table = np.zeros(len(Play._fields), np.int64)
        self._address = address(self._table)
        arrays = "member", "actions", "reward", "terminated", "truncated", "arrived", "newborn"
        self._fixed = {name: address(getattr(worlds, name)) for name in arrays} | {
            "handle": worlds.handle,
            "worlds": len(worlds.worlds),
            "seats": worlds.seats,
            "species": len(worlds.groups),
            "parts": worlds.actions.shape[1],
            "actions_are_floats": worlds.actions.dtype == np.float32,
            "births": worlds.newborn.shape[2],
            "advance": address_of(kernels.advance),
            "renew": address_of(kernels.renew),
            "observe_states": address_of(kernels.observe_states)
            if hasattr(worlds, "states")
            else 0,
            "spawn": address_of(spawn) if worlds.newborn.size else 0,
        }
        self._all_together = _Blocks(np.zeros(len(worlds.worlds), np.int64))
        self._by_members: tuple[bytes, _Blocks] | None = None

    @no_exit()
    def play(self, sides: Sequence[Side], ticks: int, follower: Follower | None) -> None:
        in_round = bool(self.worlds.get("round_ticks"))
        blocks = self._blocks(sides) if in_round and not follower else self._all_together
        ticks, awaited = follower.plan(ticks) if follower else (ticks, 0)
        now = Play(**self._fixed, **blocks.fields, in_round=in_round, ticks=ticks, awaited=awaited)
        is_split, lives = now.blocks > 1, []
        while True:
            before, (now, stop) = now, self._call(sides, now)
            lives.append(self.worlds.take_lives())
            if not (is_split and stop == Stop.PAUSED):
                ended = lives[0] if len(lives) == 1 else tables.concatenate(lives)
                ended = _in_order_of_ticks(ended) if is_split else ended
                _tell_observers(sides, now.ticks_played - before.ticks_played, ended, stop)
                lives = []
            if stop == Stop.DIFFICULT_TICK and not (follower and now.tick):
                loop.play(sides, now.tick + 1, first_tick=now.tick)
                played = max(now.ticks_played, now.tick + 1)
                now = now._replace(tick=now.tick + 1, ticks_played=played)
            if stop == Stop.DONE or follower or (now.tick == ticks and not is_split):
                return

    def _call(self, sides: Sequence[Side], now: Play) -> tuple[Play, int]:
        """Call the kernel once, and return where play stands and why it stopped."""
        parts = [
            (self._tables_of((number, place), player, side), player, side)
            for number, side in enumerate(sides)
            for place, player in enumerate(cast(list[NetworkPlayer], side.players))
        ]
        players = np.array([own.row(player, side) for own, player, side in parts], np.int64)
        self._table[:] = now._replace(
            players=address(players),
            player_count=len(parts),
            reads_states=any(own.reads_states for own, _, _ in parts),
            allowance=self._allowance,
        )
        env = sides[0].batches[0].env
        if isinstance(env, SpeciesView):
            env.shared.send_members()
        started = time.perf_counter()
        with self.worlds.explaining():
            stop = play_ticks(self._address)
        seconds, now = time.perf_counter() - started, Play._make(self._table.tolist())
        if now.allowance <= 0 or seconds > _SECONDS_IN_A_CALL:
            growth = min(_SECONDS_IN_A_CALL / max(seconds, 1e-6), _MOST_GROWTH)
            self._allowance = 1 + int((self._allowance - now.allowance) * growth)
        if isinstance(env, SpeciesView):
            env.shared.after_steps()
        for (own, player, side), row in zip(parts, players.tolist(), strict=True):
            own.hand_over(player, side, Player._make(row))
            player.masked |= cast(Any, side.batches[0].env).came_with_mask
        return now, stop

    def _tables_of(self, key: tuple[int, int], player: NetworkPlayer, side: Side) -> PlayerTables:
        program, found = player.acting(side.detail).program, self._tables.get(key)
        if found is None or not found.fits(player, side, program):
            found = self._tables[key] = PlayerTables(player, side, program)
        return found

    def _blocks(self, sides: Sequence[Side]) -> "_Blocks":
        """Split the worlds so that a few members at a time play, with their weights in the cache.

        The order of play must not matter. So there may be only one player, which shares no
        random numbers among its members, and no member may play in two blocks. A rollout is
        written a whole tick at a time, so it cannot be split.
        """
        player = cast(NetworkPlayer, sides[0].players[0])
        is_alone = len(sides) == len(sides[0].players) == 1
        is_alone &= not any(isinstance(own, Experience) for own in sides[0].observers)
        if not is_alone or (player.acting(sides[0].detail).noise_width and player.streams is None):
            return self._all_together
        members = self.worlds.member
        if not self._by_members or self._by_members[0] != members.tobytes():
            seated = members.reshape(-1, self.worlds.seats)
            labels = seated // (BLOCK * self.worlds.seats)
            apart = ((labels == labels.max(1, keepdims=True)) | (seated == NOBODY)).all()
            blocks = _Blocks(labels.max(1)) if apart else self._all_together
            self._by_members = members.tobytes(), blocks
        return self._by_members[1]


class _Blocks:
    """The worlds that have the same label form a block, given as ranges of worlds."""

    def __init__(self, labels: np.ndarray) -> None:
        edges = np.concatenate([[0], np.flatnonzero(np.diff(labels)) + 1, [len(labels)]])
        order = labels[edges[:-1]].argsort(kind="stable")
        self.ranges = np.stack([edges[:-1], edges[1:]], 1)[order]
        firsts = np.unique(labels[self.ranges[:, 0]], return_index=True)[1]
        self.starts = np.append(firsts, len(order))
        self.fields = {"ranges": address(self.ranges), "range_count": len(self.ranges)}
        self.fields |= {"block_starts": address(self.starts), "blocks": len(firsts)}


def _in_order_of_ticks(lives: Columns) -> Columns:
    """Sort the lives of a round as if all the worlds had been played together."""
    if not lives:
        return lives
    order = np.lexsort((lives["seat"], lives["world"], lives["lifetime"]))
    return {name: column[order] for name, column in lives.items()}


def _tell_observers(sides: Sequence[Side], ticks: int, lives: Columns, stop: int) -> None:
    for side in sides:
        batch = side.batches[0]
        if stop == Stop.ARRIVALS:
            batch.roster.welcome()
        own = batch.env.own_rows(lives) if isinstance(batch.env, SpeciesView) else lives
        for observer in side.observers:
            observer.after_ticks(batch, ticks, own)
