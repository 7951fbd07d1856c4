"""Recording one world, for a replay."""

import numpy as np

from forge.blade.env import NOBODY, Columns
from forge.blade.lib import tables
from forge.blade.observed import Recording
from forge.core.errors import InputError
from forge.ethyr.torch.device import one_thread
from forge.trinity.probes import TerrainValues
from forge.trinity.watching import Moment, Watcher

_MOST_STATES = 20_000_000  # About what a browser can hold.
_STOCKS = ("health", "food", "water")
_STATE = ("row", "column", *_STOCKS, "freeze")


def record(watcher: Watcher, ticks: int, warmup: int) -> Recording:
    """The first world for `ticks` ticks, after `warmup` that are played unseen."""
    if ticks * watcher.rules.agents > _MOST_STATES:
        raise InputError(
            f"{ticks:,} ticks of {watcher.rules.agents:,} agents are too many to record. "
            f"Give at most {_MOST_STATES // watcher.rules.agents:,} ticks."
        )
    on_terrain, tiles = TerrainValues(watcher), watcher.env.tiles[0]
    states, attacks, changes = [], [], []
    with one_thread():
        for _ in range(warmup):
            watcher.tick(on_terrain)
        terrain = shown = tiles.copy()
        for frame in range(ticks):
            row, column = np.nonzero(tiles != shown)
            changed = {"row": row, "column": column, "material": tiles[row, column]}
            changes.append({"frame": np.full(len(row), frame), **changed})
            shown = tiles.copy()
            moment = watcher.tick(on_terrain)
            states.append(_states(moment, frame))
            attacks.append(_attacks(moment, frame))

    rows, blows = tables.concatenate(states), tables.concatenate(attacks)
    order = np.argsort(rows["life"], kind="stable")
    rows = {name: values[order] for name, values in rows.items()}
    known, starts, frames = np.unique(rows["life"], return_index=True, return_counts=True)
    ends = starts + frames - 1
    return Recording(
        members=watcher.members,
        ticks=ticks,
        first_tick=warmup,
        full={name: getattr(watcher.rules, name) for name in _STOCKS},
        terrain=terrain,
        changes=tables.concatenate(changes),
        lives={
            "member": rows["member"][starts],
            "first": rows["frame"][starts],
            "age": rows["age"][starts] - 1,  # As in the log: the actions that it has taken.
            "frames": frames,
            "cause": rows["cause"][ends],
            "row": rows["next_row"][ends],
            "column": rows["next_column"][ends],
        },
        states={name: rows[name] for name in (*_STATE, "value")},
        attacks=blows | {role: known.searchsorted(blows[role]) for role in ("attacker", "target")},
        values=on_terrain.values,
    )


def _states(moment: Moment, frame: int) -> Columns:
    rows = {name: moment.before[name] for name in (*_STATE, "member", "age")}
    rows |= {f"next_{name}": moment.after[name] for name in ("row", "column")}
    rows |= {"life": moment.life, "cause": moment.cause, "value": moment.value}
    rows["frame"] = np.full(len(moment.life), frame)
    return {name: values[moment.world == 0] for name, values in rows.items()}


def _attacks(moment: Moment, frame: int) -> Columns:
    made = np.flatnonzero((moment.style != NOBODY) & (moment.world == 0))
    return {
        "frame": np.full(len(made), frame),
        "attacker": moment.life[made],
        "target": moment.life[moment.target[made]],
        "style": moment.style[made],
    }
