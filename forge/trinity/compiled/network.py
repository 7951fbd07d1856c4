"""`ANN`'s layers, forward and backward, for a block of one member's rows."""

import numpy as np

from forge.blade.world.layout import FEATURES, GRASS, PRESENT
from forge.core.jit import kernel
from forge.core.simd import LANES, load, prefetch, splat, store, where_less
from forge.ethyr.kernels import add_product, linear, linear_gradient, relu_gradient
from forge.trinity.ann import FEATURE_LIMIT
from forge.trinity.compiled.layout import CHANNEL, CHANNELS, Constants, Inputs, Layers, Seen, Work

_CACHE_LINE = 64
_LOOK_AHEAD = 3
_LIMIT = np.float32(FEATURE_LIMIT)


@kernel
def read(seen: Seen, rows: np.ndarray, constants: Constants, inputs: Inputs) -> None:
    """Fill `inputs` from the observations in `rows`."""
    scale, shift, count = constants.scale, constants.shift, 0
    for index in range(len(rows)):
        _prefetch(seen, rows[min(index + _LOOK_AHEAD, len(rows) - 1)])
        tiles, agents = seen.tiles[rows[index]], seen.agents[rows[index]]

        table_rows, found = inputs.table_rows[index], np.uint64(0)
        for tile in range(len(tiles)):
            table_rows[found] = tile * CHANNELS + CHANNEL[tiles[tile]]
            found += np.uint64(tiles[tile] != GRASS)
        inputs.table_counts[index] = found

        inputs.starts[index] = count
        for agent in range(len(agents)):
            if agent and not agents[agent, PRESENT]:
                break
            features = inputs.agents[count]
            for feature in range(FEATURES):
                value = np.float32(agents[agent, feature]) * scale[feature] + shift[feature]
                features[feature] = min(max(value, -_LIMIT), _LIMIT)
            count += 1
        for feature in range(FEATURES):
            inputs.own[index, feature] = inputs.agents[inputs.starts[index], feature]
    inputs.starts[len(rows)] = count


@kernel
def _prefetch(seen: Seen, row: int) -> None:
    """A minibatch's rows are scattered, and the processor cannot guess the next."""
    for tile in range(0, seen.tiles.shape[1], _CACHE_LINE):
        prefetch(seen.tiles, (row, tile))
    for agent in range(0, seen.agents.shape[1], 2):
        prefetch(seen.agents, (row, agent, 0))
    prefetch(seen.targets, (row, 0, 0))


@kernel
def forward(layers: Layers, member: int, count: int, work: Work) -> None:
    """From the first `count` rows of `work.inputs` to `work.values`."""
    inputs, values, table = work.inputs, work.values, layers.table[member]
    width, joined = table.shape[1], values.joined[:count]

    linear(inputs.own[:count], layers.own[member], joined[:, width : 2 * width], True)
    linear(inputs.agents[: inputs.starts[count]], layers.agent[member], values.agents, True)
    for row in range(count):
        for lane in range(0, width, LANES):
            _add_up(table, inputs.table_rows[row, : inputs.table_counts[row]], lane, joined[row])
            highest = splat(0)
            for agent in range(inputs.starts[row] + 1, inputs.starts[row + 1]):
                value = load(values.agents, (agent, lane))
                highest = where_less(highest, value, value, highest)
            store(joined, (row, 2 * width + lane), highest)
    linear(joined, layers.trunk[member], values.hidden, True)
    linear(values.hidden[:count], layers.heads[member], values.heads, False)


@kernel
def _add_up(table: np.ndarray, rows: np.ndarray, lane: int, out: np.ndarray) -> None:
    """A one-hot input times a matrix is a sum of the matrix's rows."""
    even = odd = splat(0)  # Two sums, so that an addition need not wait for the last.
    for pair in range(len(rows) // 2):
        even += load(table, (rows[2 * pair], lane))
        odd += load(table, (rows[2 * pair + 1], lane))
    if len(rows) % 2:
        even += load(table, (rows[-1], lane))
    store(out, (lane,), even + odd)


@kernel
def backward(constants: Constants, member: int, count: int, work: Work, grads: Layers) -> None:
    """Add to `grads`, from the slopes of the heads and of the agents as targets."""
    inputs, values, slopes, d_table = work.inputs, work.values, work.slopes, grads.table[member]
    width, present = d_table.shape[1], inputs.starts[count]
    joined, hidden = values.joined[:count], values.hidden[:count]

    linear_gradient(hidden, slopes.heads, grads.heads[member])
    slopes.hidden.fill(0)
    add_product(slopes.heads[:count], constants.heads_transposed[member], slopes.hidden)
    relu_gradient(hidden, slopes.hidden)

    linear_gradient(joined, slopes.hidden, grads.trunk[member])
    slopes.joined.fill(0)
    add_product(slopes.hidden[:count], constants.trunk_transposed[member], slopes.joined)

    for row in range(count):
        for lane in range(0, width, LANES):
            slope = load(slopes.joined, (row, lane))
            for index in range(inputs.table_counts[row]):
                place = (inputs.table_rows[row, index], lane)
                store(d_table, place, load(d_table, place) + slope)

            # The pool's slope goes to the first neighbour that holds the maximum.
            highest = load(joined, (row, 2 * width + lane))
            slope = load(slopes.joined, (row, 2 * width + lane))
            for agent in range(inputs.starts[row] + 1, inputs.starts[row + 1]):
                value = load(values.agents, (agent, lane))
                share = where_less(value, highest, splat(0), slope)
                slope = where_less(value, highest, slope, splat(0))
                store(slopes.agents, (agent, lane), load(slopes.agents, (agent, lane)) + share)

    d_own = slopes.joined[:, width : 2 * width]
    relu_gradient(joined[:, width : 2 * width], d_own)
    linear_gradient(inputs.own[:count], d_own, grads.own[member])
    relu_gradient(values.agents[:present], slopes.agents)
    linear_gradient(inputs.agents[:present], slopes.agents, grads.agent[member])
