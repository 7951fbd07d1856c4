import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from forge import InputError
from forge.blade.adapters import MASK, Spaces
from forge.blade.adapters.description import describe, rebuild
from forge.blade.adapters.spaces import Codec, image_shape

POINT = Box(-1, 1, (2,))


def encode(own, observation, info=None, others=()):
    common = Spaces(*zip(own, *others, strict=True))
    seen, codec = common.empty(1), Codec(common, *own)
    codec.write(seen, 0, observation, info)
    return {name: values[0].tolist() for name, values in seen.items()}, codec, common


def test_nested_observations_become_named_arrays_and_choices_count_from_zero():
    space = Dict(goal=Tuple([Discrete(3, start=5), POINT]), flags=MultiBinary(2))
    seen, codec, _ = encode((space, Discrete(2, start=-1)), {"goal": (7, [1, 0]), "flags": [0, 1]})
    assert seen == {"goal.0": 2, "goal.1": [1, 0], "flags": [0, 1], MASK: [True, True]}
    assert codec.actions(np.array([[0], [1]])).tolist() == [-1, 0]
    assert rebuild(describe(space)) == space


def test_smaller_spaces_are_padded_and_masked():
    small, large = (POINT, MultiDiscrete([2])), (Box(0, 1, (3,)), MultiDiscrete([3, 2]))
    seen, codec, common = encode(small, [0.5, 1], {MASK: [0, 1]}, others=[large])
    assert seen == {"observation": [0.5, 1, 0], MASK: [False, True, False, True, False]}
    assert common.sizes == (3, 2) and codec.actions(np.array([[1, 0]])).tolist() == [[1]]
    with pytest.raises(InputError, match="larger than those"):
        Codec(Spaces(*zip(small)), *large)


def test_a_mask_comes_from_the_observation_or_the_info():
    masked = Dict(observation=POINT, action_mask=MultiBinary(2)), Discrete(2)
    assert encode(masked, {"observation": [0, 0], MASK: [1, 0]})[0][MASK] == [True, False]
    in_parts = {MASK: (np.array([0, 1]), np.array([1, 1, 0]))}
    assert encode((POINT, MultiDiscrete([2, 3])), [0, 0], in_parts)[0][MASK] == [0, 1, 1, 1, 0]
    with pytest.raises(InputError, match="mask has 3 flags"):
        encode((POINT, Discrete(2)), [0, 0], {MASK: [1, 1, 1]})


def test_minus_one_to_one_spans_a_box_and_nothing_leaves_it():
    box = Box(np.float32([0, 0, -np.inf]), np.float32([10, np.inf, np.inf]))
    actions = Spaces([POINT], [box]).bounded(np.float32([[0, 7, -7], [3, -3, 0], [-1, 0, 0]]))
    assert actions.tolist() == [[5, 7, -7], [10, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((20, 30, 3), np.uint8, (3, 20, 30)),
        ((3, 20, 30), np.float32, (3, 20, 30)),
        ((20, 30), np.uint8, (1, 20, 30)),
        ((4, 20, 30, 3), np.uint8, (12, 20, 30)),
        ((20, 30), np.float32, None),
        ((3, 3, 2), np.int8, None),
    ],
)
def test_what_counts_as_an_image(shape, dtype, expected):
    assert image_shape(Box(0, 1, shape, dtype)) == expected


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        ([Dict(name=Text(4))], [POINT], "Unsupported observation space Text"),
        ([POINT], [Tuple([POINT])], "Unsupported action space Tuple"),
        ([POINT, POINT], [POINT, Discrete(2)], "of one kind, not Box and Discrete"),
        ([POINT, Box(0, 1, (2, 2))], [POINT], "different numbers of axes"),
        ([Dict()], [POINT], "nothing to see"),
    ],
)
def test_spaces_that_cannot_work_are_named(observations, actions, message):
    with pytest.raises(InputError, match=message):
        Spaces(observations, actions)
