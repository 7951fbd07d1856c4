"""What agents see, and what their choice of target means. Compiled."""

import numpy as np

from forge.blade.env import NOBODY
from forge.blade.world.layout import (
    AGE,
    COLUMN,
    DAMAGE,
    DOWN,
    DRINK,
    FOOD,
    FREEZE,
    HEALTH,
    KIN,
    MELEE,
    PRESENT,
    RIGHT,
    ROW,
    STYLES,
    Record,
    Rules,
    State,
)
from forge.core.jit import inlined, kernel
from forge.core.simd import copy_bytes

_LARGEST = np.iinfo(np.int16).max
_INDEX_BITS = 20  # A sort key is a distance above an index into the world's agents.


@kernel
def find_neighbours(state: State, rules: Rules, starts: np.ndarray, scratch: np.ndarray) -> None:
    """Fill `state.seen`. `starts[padded rows + 2]` and `scratch[4, S]` are work space."""
    slots, rows, columns, keys = scratch[0], scratch[1], scratch[2], scratch[3]
    radius = rules.radius
    for world in range(len(state.clocks)):
        agents = state.agents[world]
        living = state.order[world, : state.clocks[world].living]

        # Sorted by row, the agents that can be in a view are one stretch of the list.
        starts[:] = 0
        for slot in living:
            starts[agents[slot].row + radius + 2] += 1
        for row in range(1, len(starts)):
            starts[row] += starts[row - 1]
        for slot in living:
            agent = agents[slot]
            index = starts[agent.row + radius + 1]
            starts[agent.row + radius + 1] += 1
            slots[index], rows[index], columns[index] = slot, agent.row, agent.column

        for index in range(len(living)):
            row, column, found = rows[index], columns[index], 0
            for other in range(starts[row], starts[row + 2 * radius + 1]):
                distance = max(abs(rows[other] - row), abs(columns[other] - column))
                keys[found] = (min(distance, radius) << _INDEX_BITS) | other
                found += (distance <= radius) & (other != index)
            seen = state.seen[world, slots[index]]
            seen[:] = NOBODY
            seen[0] = slots[index]
            _keep_nearest(keys[:found], slots, seen)


@inlined
def _keep_nearest(keys: np.ndarray, slots: np.ndarray, seen: np.ndarray) -> None:
    # Counting smaller keys has no branch to mispredict, and beats sorting on lists this short.
    for key in keys:
        rank = 1
        for other in range(len(keys)):
            rank += keys[other] < key
        if rank < len(seen):
            seen[rank] = slots[key & ((1 << _INDEX_BITS) - 1)]


@kernel
def observe(
    state: State,
    rules: Rules,
    rows: np.ndarray,
    tiles: np.ndarray,
    agents: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Write what slot `s` of world `w` sees into row `rows[w, s]` of the last three arrays."""
    view = tiles.shape[1]
    for world in range(len(rows)):
        for slot in range(rows.shape[1]):
            out = rows[world, slot]
            if out == NOBODY:
                continue
            agent = state.agents[world, slot]
            for row in range(view):
                source = (world, agent.row + row, agent.column)
                copy_bytes(state.tiles, source, tiles, (out, row, 0), view)

            agents[out].fill(0)
            targets[out].fill(False)
            for index, other_slot in enumerate(state.seen[world, slot]):
                if other_slot == NOBODY:
                    break
                other = state.agents[world, other_slot]
                _describe(other, agent, agents[out, index])
                if rules.combat:
                    for style in range(STYLES):
                        targets[out, style, index] = _distance(agent, other) <= rules.ranges[style]
            targets[out, MELEE, 0] = True


@inlined
def _describe(agent: Record, observer: Record, out: np.ndarray) -> None:
    out[PRESENT] = 1
    out[AGE] = min(agent.age, _LARGEST)
    out[HEALTH], out[FOOD], out[DRINK] = agent.health, agent.food, agent.water
    out[ROW], out[COLUMN] = agent.row, agent.column
    out[DOWN], out[RIGHT] = agent.row - observer.row, agent.column - observer.column
    out[DAMAGE] = min(agent.damage, _LARGEST)
    out[FREEZE] = agent.freeze
    out[KIN] = agent.member == observer.member


@kernel
def _distance(first: Record, second: Record) -> int:
    return max(abs(first.row - second.row), abs(first.column - second.column))


@kernel
def aim(state: State, rules: Rules, actions: np.ndarray, orders: np.ndarray) -> None:
    """Turn `actions[W, S, 2]` into `orders[W, S, 3]`. An attack out of reach becomes none."""
    agents_seen = state.seen.shape[2]
    for world in range(len(state.clocks)):
        agents = state.agents[world]
        for slot in state.order[world, : state.clocks[world].living]:
            style, index = divmod(actions[world, slot, 1], agents_seen)
            target = state.seen[world, slot, index]
            if target == NOBODY or _distance(agents[slot], agents[target]) > rules.ranges[style]:
                target = slot
            order = orders[world, slot]
            order[0], order[1], order[2] = actions[world, slot, 0], style, target
