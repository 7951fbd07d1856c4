import numpy as np
import pytest

from forge.ethyr.rewards import COLUMNS, RewardNormaliser

TICKS = 24


def standardised(rewards, terminated, truncated=None, discount=0.9, first_age=0):
    """Of one member's first rollout. All are `[ticks, slots]`."""
    slots = np.arange(rewards.shape[1])
    ended = terminated if truncated is None else terminated | truncated
    normaliser = RewardNormaliser(len(slots))
    normaliser.load(np.zeros((1, 3, COLUMNS)))
    normaliser.ages[:] = first_age
    for tick in range(len(rewards)):
        normaliser.gather(0, slots, 0 * slots, rewards[tick], terminated[tick])
        normaliser.ages[ended[tick]] = 0
    cells = np.arange(rewards.size)
    samples = cells, 0 * cells, rewards.ravel(), terminated.ravel()
    return normaliser.standardise(*samples, ended, np.array([discount])).reshape(rewards.shape)


def ends(*lengths):
    """A slot for each length, whose lives all last that long."""
    return np.stack([np.arange(1, TICKS + 1) % length == 0 for length in lengths], 1)


def returns(rewards, ended, discount):
    sums = np.zeros((len(rewards) + 1, rewards.shape[1]))
    for tick in reversed(range(len(rewards))):
        sums[tick] = rewards[tick] + discount * sums[tick + 1] * ~ended[tick]
    return sums[:-1]


REWARDS = np.random.default_rng(0).normal(size=(TICKS, 3))
NEVER = ends(99, 99, 99)


@pytest.mark.parametrize("discount", [0.9, 1.0])
@pytest.mark.parametrize("flags", [(ends(8, 8, 8), NEVER), (NEVER, ends(8, 5, 99))])
@pytest.mark.parametrize("factor, constant", [(1, -2), (1e-9, 0), (1e6, 1e12)])
def test_where_no_life_ends_early_a_constant_or_a_factor_changes_nothing(
    discount, flags, factor, constant
):
    changed = standardised(factor * REWARDS + constant, *flags, discount)
    np.testing.assert_allclose(changed, standardised(REWARDS, *flags, discount), atol=1e-5)
    assert returns(changed, flags[0] | flags[1], discount).std() == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("discount", [0.9, 1.0])
@pytest.mark.parametrize("wage", [3.0, -3.0])
def test_where_lengths_vary_returns_only_move_by_one_constant_and_one_factor(discount, wage):
    """So every choice between ending and going on is ranked as it was."""
    terminated = ends(3, 8, 24)
    before = returns(REWARDS + wage, terminated, discount).ravel()
    after = returns(standardised(REWARDS + wage, terminated, None, discount), terminated, discount)
    slope, offset = np.polyfit(before, after.ravel(), 1)
    assert slope > 0
    np.testing.assert_allclose(slope * before + offset, after.ravel(), atol=1e-4)


@pytest.mark.parametrize("truncated", [NEVER, ends(99, 8, 99), ends(99, 12, 12)])
def test_falling_always_at_one_age_is_still_a_loss_if_others_go_on(truncated):
    terminated = ends(8, 99, 99)
    learned = standardised(np.ones((TICKS, 3)), terminated, truncated)
    falls, goes_on = returns(learned, terminated, 0.9)[0, :2]
    assert falls < goes_on - 0.3


def test_a_life_of_unknown_age_does_not_make_lengths_seem_to_vary():
    terminated = np.roll(ends(8, 8, 8), -3, 0)  # As after a resume with other workers.
    plain, paid = (standardised(REWARDS + wage, terminated, first_age=np.nan) for wage in (0, 9))
    np.testing.assert_allclose(paid, plain, atol=1e-5)


@pytest.mark.parametrize("reward", [-1.0, 0.0, 0.1])
def test_while_all_rewards_are_equal_each_step_costs_a_little(reward):
    """So the states that a critic has seen look worse than those that it has not."""
    np.testing.assert_allclose(standardised(np.full((TICKS, 3), reward), NEVER), -0.15, rtol=1e-6)


def test_a_rare_reward_keeps_its_size_beside_a_common_one():
    rewards = np.zeros((TICKS, 200))
    rewards[0, :2] = 1000, 1
    jackpot, small, nothing = standardised(rewards, np.ones(rewards.shape, bool))[0, :3]
    assert (jackpot - nothing) / (small - nothing) == pytest.approx(1000, rel=1e-3)
