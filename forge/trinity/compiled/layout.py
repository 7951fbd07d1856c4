"""The arrays that the network's kernels share. E is the embedding's width, H the hidden layer's."""

from typing import NamedTuple

import numpy as np

from forge.blade.world.layout import MATERIALS, MOVES, STYLES

BLOCK = 64  # Rows worked on together: few enough that their activations stay in the cache.

# The move, style and value heads share one vector of outputs; the target head follows it.
STYLE_LANE = MOVES
VALUE_LANE = MOVES + STYLES

CHANNELS = len(MATERIALS)


class Layers(NamedTuple):
    """Every member's weights, or their gradients. A layer's last row is its bias."""

    table: np.ndarray  # [P, tiles * CHANNELS, E]: the view, with its falloff, and zeros for grass
    own: np.ndarray  # [P, FEATURES + 1, E]
    agent: np.ndarray  # [P, FEATURES + 1, E]
    trunk: np.ndarray  # [P, 3E + 1, H]
    heads: np.ndarray  # [P, H + 1, LANES + E]


class Constants(NamedTuple):
    scale: np.ndarray  # [FEATURES]
    shift: np.ndarray  # [FEATURES]
    trunk_transposed: np.ndarray  # [P, H, 3E]
    heads_transposed: np.ndarray  # [P, LANES + E, H]


class Seen(NamedTuple):
    tiles: np.ndarray  # [n, tiles]
    agents: np.ndarray  # [n, agents_seen, FEATURES]
    targets: np.ndarray  # [n, STYLES, agents_seen]


class Activations(NamedTuple):
    """One block's values, or the loss's gradient in them."""

    agents: np.ndarray  # [BLOCK * agents_seen, E], only those present
    joined: np.ndarray  # [BLOCK, 3E]: view, own state, neighbours
    hidden: np.ndarray  # [BLOCK, H]
    heads: np.ndarray  # [BLOCK, LANES + E]


class Inputs(NamedTuple):
    """One block's observations, as the first layers read them."""

    tiles: np.ndarray  # [BLOCK, tiles]
    own: np.ndarray  # [BLOCK, FEATURES]
    agents: np.ndarray  # [BLOCK * agents_seen, FEATURES], only those present
    starts: np.ndarray  # [BLOCK + 1] where each row's agents start


class Choices(NamedTuple):
    """One row's moves, then its legal attacks."""

    log_probs: np.ndarray
    probs: np.ndarray
    styles: np.ndarray
    targets: np.ndarray


class Work(NamedTuple):
    inputs: Inputs
    values: Activations
    slopes: Activations
    choices: Choices
