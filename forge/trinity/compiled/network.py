"""`ANN`'s layers, forward and backward, for a block of one member's rows."""

import numpy as np

from forge.blade.world.layout import FEATURES, PRESENT
from forge.core.jit import inlined, kernel
from forge.core.simd import LANES, copy_bytes, load, prefetch, splat, store, where_less
from forge.ethyr.kernels import add_product, linear, linear_gradient, relu_gradient
from forge.trinity.ann import FEATURE_LIMIT
from forge.trinity.compiled.layout import CHANNELS, Constants, Inputs, Layers, Seen, Work

_CACHE_LINE = 64
_LOOK_AHEAD = 3
_SLAB = 25  # Tiles whose part of the table fits the fastest cache, and serves a whole block.
_LIMIT = np.float32(FEATURE_LIMIT)


@kernel
def read(seen: Seen, rows: np.ndarray, constants: Constants, inputs: Inputs) -> None:
    """Fill `inputs` from the observations in `rows`."""
    scale, shift, count = constants.scale, constants.shift, 0
    for index in range(len(rows)):
        _prefetch(seen, rows[min(index + _LOOK_AHEAD, len(rows) - 1)])
        copy_bytes(seen.tiles, (rows[index], 0), inputs.tiles, (index, 0), seen.tiles.shape[1])
        agents = seen.agents[rows[index]]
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


@inlined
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
    _add_up(table, inputs.tiles[:count], joined)
    for row in range(count):
        for lane in range(0, width, LANES):
            highest = splat(0)
            for agent in range(inputs.starts[row] + 1, inputs.starts[row + 1]):
                value = load(values.agents, (agent, lane))
                highest = where_less(highest, value, value, highest)
            store(joined, (row, 2 * width + lane), highest)
    linear(joined, layers.trunk[member], values.hidden, True)
    linear(values.hidden[:count], layers.heads[member], values.heads, False)


@kernel
def _add_up(table: np.ndarray, tiles: np.ndarray, out: np.ndarray) -> None:
    """A one-hot input times a matrix is a sum of the matrix's rows, one for each tile."""
    for lane in range(0, table.shape[1], LANES):
        for row in range(len(tiles)):
            store(out, (row, lane), splat(0))
        for first in range(0, tiles.shape[1], _SLAB):
            last = min(first + _SLAB, tiles.shape[1])
            # Two rows at a time, so that an addition need not wait for the one before.
            for row in range(0, len(tiles), 2):
                other = min(row + 1, len(tiles) - 1)
                sum0, sum1 = load(out, (row, lane)), load(out, (other, lane))
                tiles0, tiles1, slab = (
                    tiles[row, first:],
                    tiles[other, first:],
                    table[first * CHANNELS :],
                )
                for tile in range(last - first):
                    sum0 += load(slab, (tile * CHANNELS + tiles0[tile], lane))
                    sum1 += load(slab, (tile * CHANNELS + tiles1[tile], lane))
                store(out, (row, lane), sum0)
                store(out, (other, lane), sum1)


@kernel
def _add_up_gradient(tiles: np.ndarray, d_out: np.ndarray, d_table: np.ndarray) -> None:
    for lane in range(0, d_table.shape[1], LANES):
        for first in range(0, tiles.shape[1], _SLAB):
            slab = d_table[first * CHANNELS :]
            for row in range(len(tiles)):
                slope, materials = load(d_out, (row, lane)), tiles[row, first : first + _SLAB]
                for tile in range(len(materials)):
                    place = (tile * CHANNELS + materials[tile], lane)
                    store(slab, place, load(slab, place) + slope)


@kernel
def pack_table(view: np.ndarray, rows: np.ndarray, falloff: np.ndarray, table: np.ndarray) -> None:
    """Copy each member's `ANN.view`, the start of its flat weights, into `rows` of its table."""
    width = table.shape[2]
    for member in range(len(table)):
        for row in range(len(rows)):
            for lane in range(0, width, LANES):
                weights = load(view, (member, row * width + lane))
                store(table, (member, rows[row], lane), weights * splat(falloff[row]))


@kernel
def unpack_table(
    table: np.ndarray, rows: np.ndarray, falloff: np.ndarray, view: np.ndarray
) -> None:
    """`pack_table` backwards, for the gradients."""
    width = table.shape[2]
    for member in range(len(table)):
        for row in range(len(rows)):
            for lane in range(0, width, LANES):
                slopes = load(table, (member, rows[row], lane))
                store(view, (member, row * width + lane), slopes * splat(falloff[row]))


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

    _add_up_gradient(inputs.tiles[:count], slopes.joined, d_table)
    for row in range(count):
        for lane in range(0, width, LANES):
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
