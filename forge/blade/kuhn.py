"""Kuhn poker (Kuhn, 1950) as a turn-based PettingZoo game, with its exact exploitability.

Two players put in 1 each, and get one of three cards. Each may pass or bet 1. A pass after a bet
gives up, and otherwise the higher card wins.

A *strategy* is `[cards, situations]`: the probability of a bet, on either side of the table.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from pettingzoo import AECEnv

__all__ = ["NASH", "KuhnPoker", "exploitability", "strategy_of"]

PASS, BET = 0, 1
CARDS = 3
SITUATIONS: tuple[tuple[int, ...], ...] = ((), (PASS,), (BET,), (PASS, BET))
"""The moves after which there is a choice. The first player has those of even length."""

NASH = np.array([[1 / 3, 1 / 3, 0, 0], [0, 0, 1 / 3, 2 / 3], [1, 1, 1, 1]])
"""One of the equilibria. In each, the first player loses 1/18 a game."""


class KuhnPoker(AECEnv):
    """Kuhn poker for two. A player observes its card and the betting. `state()` has both cards."""

    possible_agents = ("player_0", "player_1")
    metadata = {"name": "kuhn_poker", "render_modes": []}  # noqa: RUF012

    def __init__(self) -> None:
        self._seen, self._moves = MultiDiscrete([CARDS, len(SITUATIONS)]), Discrete(2)
        self.state_space = MultiDiscrete([CARDS, CARDS, len(SITUATIONS)])
        self.scripted_agents = {"nash": _play_nash}
        self._rng = np.random.default_rng()

    def observation_space(self, agent: str) -> MultiDiscrete:
        return self._seen

    def action_space(self, agent: str) -> Discrete:
        return self._moves

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._cards = self._rng.permutation(CARDS)[:2].tolist()
        self._history: tuple[int, ...] = ()
        self._situation, self.agents = 0, list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> np.ndarray:
        return np.array([self._cards[self.possible_agents.index(agent)], self._situation])

    def state(self) -> np.ndarray:
        return np.array([*self._cards, self._situation])

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self._history += (int(action),)
        self.agent_selection = self.possible_agents[len(self._history) % 2]
        if self._history in SITUATIONS:
            self._situation = SITUATIONS.index(self._history)
            return
        won = _winnings(self._cards, self._history)
        self.rewards = dict(zip(self.agents, (won, -won), strict=True))
        self.terminations = dict.fromkeys(self.agents, True)
        self._accumulate_rewards()


def _play_nash(seen: dict[str, np.ndarray], rng: np.random.Generator) -> np.ndarray:
    cards, situations = seen["observation"].T
    return rng.random((len(cards), 1)) < NASH[cards, situations, None]


def _winnings(cards: Sequence[int], history: tuple[int, ...]) -> int:
    """The first player's, at the end of a game."""
    if history[-2:] == (BET, PASS):
        return 1 if len(history) == 2 else -1
    return (1 + history[-1]) * (1 if cards[0] > cards[1] else -1)


def strategy_of(policy: Any) -> np.ndarray:
    """The strategy of a `policy` from `forge.load_policy`, which must not be recurrent."""
    seen = itertools.product(range(CARDS), range(len(SITUATIONS)))
    return np.reshape([policy.probabilities(np.array(own))[BET] for own in seen], NASH.shape)


def value(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """What the first player wins in a game, on average. Leading axes are broadcast."""

    def after(cards: tuple[int, ...], history: tuple[int, ...]) -> Any:
        if history not in SITUATIONS:
            return _winnings(cards, history)
        side = len(history) % 2
        bets = (first, second)[side][..., cards[side], SITUATIONS.index(history)]
        return (1 - bets) * after(cards, (*history, PASS)) + bets * after(cards, (*history, BET))

    return np.mean([after(cards, ()) for cards in itertools.permutations(range(CARDS), 2)], 0)


def exploitability(strategies: Any, weights: Any = None) -> float:
    """Half of NashConv: what a best response wins in a game, as a mean over the two sides.

    Args:
        strategies: One strategy, or several of which one is drawn for each game.
        weights: The probability of drawing each. By default they are equal.
    """
    strategies = np.reshape(strategies, (-1, 1, *NASH.shape))
    # Each side has two situations, so these are all the pure strategies of either.
    pure = np.reshape(list(itertools.product((0, 1), repeat=2 * CARDS)), (-1, CARDS, 2))
    pure = pure.repeat(2, -1)
    as_first = np.average(value(pure, strategies), 0, weights).max()
    as_second = -np.average(value(strategies, pure), 0, weights).min()
    return float(as_first + as_second) / 2
