"""Acting and learning, each in one pass: a block goes from observation to result in the cache."""

from typing import Any

import numpy as np

from forge.blade.world.layout import MOVES, STYLES
from forge.core.jit import inlined, kernel
from forge.core.simd import LANES, load, multiply_add, splat, store, total
from forge.ethyr.kernels import choose, logit_gradient, softmax, surrogate_gradient, value_gradient
from forge.ethyr.torch.loss import Objective
from forge.trinity.compiled.layout import (
    BLOCK,
    STYLE_LANE,
    VALUE_LANE,
    Constants,
    Layers,
    Seen,
    Work,
)
from forge.trinity.compiled.network import backward, forward, read


@kernel
def act(
    layers: Layers,
    constants: Constants,
    work: Work,
    seen: Seen,
    rows: np.ndarray,
    bounds: np.ndarray,
    noise: np.ndarray,
    out: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Fill `out`: actions, log-probabilities and values. Infinite noise takes the likeliest.

    Member `m` has `rows[bounds[m] : bounds[m + 1]]`.
    """
    actions, log_probs, values = out
    choices = work.choices
    for member in range(len(bounds) - 1):
        for start in range(bounds[member], bounds[member + 1], BLOCK):
            block = rows[start : min(start + BLOCK, bounds[member + 1])]
            read(seen, block, constants, work.inputs)
            forward(layers, member, len(block), work)
            for index, row in enumerate(block):
                count = _weigh_choices(work, index, seen.targets[row])
                move = choose(choices.probs[:MOVES], noise[row, 0])
                attack = MOVES + choose(choices.probs[MOVES:count], noise[row, 1])
                actions[row, 0] = move
                actions[row, 1] = _attack_code(work, attack, seen)
                log_probs[row] = choices.log_probs[move] + choices.log_probs[attack]
                values[row] = work.values.heads[index, VALUE_LANE]


@kernel
def learn(
    layers: Layers,
    constants: Constants,
    work: Work,
    seen: Seen,
    rows: np.ndarray,
    bounds: np.ndarray,
    taken: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    objectives: Objective,
    grads: Layers,
    statistics: np.ndarray,
) -> None:
    """Add each member's summed gradient to `grads`.

    `taken` is the actions, log-probabilities, advantages and returns, in the order of `rows`.
    `objectives` has an entropy weight for each member.
    """
    actions, old_log_probs, advantages, returns = taken
    log_probs, probs = work.choices.log_probs, work.choices.probs
    for member in range(len(bounds) - 1):
        bonus = objectives.entropy_weight[member]
        objective = Objective(objectives.clip, objectives.value_weight, bonus)
        for start in range(bounds[member], bounds[member + 1], BLOCK):
            block = rows[start : min(start + BLOCK, bounds[member + 1])]
            read(seen, block, constants, work.inputs)
            forward(layers, member, len(block), work)
            work.slopes.heads.fill(0)
            work.slopes.agents[: work.inputs.starts[len(block)]].fill(0)
            for index, row in enumerate(block):
                sample = start + index
                count = _weigh_choices(work, index, seen.targets[row])
                move: Any = np.int64(actions[sample, 0])
                attack = MOVES
                for choice in range(MOVES, count):
                    if _attack_code(work, choice, seen) == actions[sample, 1]:
                        attack = choice

                log_ratio = log_probs[move] + log_probs[attack] - old_log_probs[sample]
                slope = surrogate_gradient(objective, log_ratio, advantages[sample], statistics)
                for first, last, chosen in ((0, MOVES, move), (MOVES, count, attack)):
                    part = log_probs[first:last], probs[first:last]
                    logit_gradient(objective, part[0], part[1], chosen - first, slope, statistics)
                _spread_slopes(work, index, count)
                error = work.values.heads[index, VALUE_LANE] - returns[sample]
                work.slopes.heads[index, VALUE_LANE] = value_gradient(objective, error, statistics)
            backward(constants, member, len(block), work, grads)


@inlined
def _weigh_choices(work: Work, index: int, legal: np.ndarray) -> int:
    """Fill `work.choices` for one row of the block, and return how many there are."""
    choices, heads, first = work.choices, work.values.heads[index], work.inputs.starts[index]
    logits, count = choices.log_probs, MOVES
    for move in range(MOVES):
        logits[move] = heads[move]
    for style in range(STYLES):
        for target in range(work.inputs.starts[index + 1] - first):
            choices.styles[count], choices.targets[count] = style, target
            count += legal[style, target]
    if count == MOVES:  # Observations from the world always allow "no attack".
        choices.styles[count], choices.targets[count], count = 0, 0, count + 1
    for choice in range(MOVES, count):
        match = splat(0)
        for lane in range(0, work.values.agents.shape[1], LANES):
            agent = load(work.values.agents, (first + choices.targets[choice], lane))
            match = multiply_add(agent, load(heads, (LANES + lane,)), match)
        logits[choice] = heads[STYLE_LANE + choices.styles[choice]] + total(match)
    softmax(logits[:MOVES], choices.probs[:MOVES])
    softmax(logits[MOVES:count], choices.probs[MOVES:count])
    return count


@inlined
def _spread_slopes(work: Work, index: int, count: int) -> None:
    """`_weigh_choices` backwards, from the slopes of the logits in `work.choices.probs`."""
    choices, values, slopes = work.choices, work.values, work.slopes
    for move in range(MOVES):
        slopes.heads[index, move] = choices.probs[move]
    for choice in range(MOVES, count):
        slope = choices.probs[choice]
        slopes.heads[index, STYLE_LANE + choices.styles[choice]] += slope
        for lane in range(0, values.agents.shape[1], LANES):
            agent = (work.inputs.starts[index] + choices.targets[choice], lane)
            query = (index, LANES + lane)
            d_query, d_agent = load(slopes.heads, query), load(slopes.agents, agent)
            store(
                slopes.heads, query, multiply_add(splat(slope), load(values.agents, agent), d_query)
            )
            store(
                slopes.agents, agent, multiply_add(splat(slope), load(values.heads, query), d_agent)
            )


@inlined
def _attack_code(work: Work, choice: int, seen: Seen) -> int:
    return work.choices.styles[choice] * seen.targets.shape[2] + work.choices.targets[choice]
