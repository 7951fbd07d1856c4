"""Small environments and networks, as a user might bring them."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import forge
from forge.blade.env import NOBODY

QUICK = {"NPOP": 2, "run.worlds": 4, "run.workers": 1, "algo.horizon": 7, "algo.epochs": 1}
QUICK |= {"network.hidden": 16}


def train_toy(folder, env, updates=3, settings=None, **options):
    settings = QUICK | (settings or {})
    return forge.train(
        run=folder, env=env, updates=updates, settings=settings, progress=False, **options
    )


class Noise(gymnasium.Env):
    """Any spaces. It sees noise, checks each action, and ends after 2 to 6 steps."""

    def __init__(self, observation=None, action=None):
        self.observation_space = spaces.Box(-1, 1, (3,)) if observation is None else observation
        self.action_space = spaces.Discrete(3) if action is None else action

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, 7)
        return self.look(), {}

    def look(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        assert self.action_space.contains(action) and self.left > 0
        self.left -= 1
        return self.look(), float(np.sum(action)), self.left == 0, False, {}


class Cue(gymnasium.Env):
    """Shows a cue, then `delay` blanks, and pays 1 for naming it on the last step."""

    action_space = spaces.Discrete(2)

    def __init__(self, delay=0, image=False):
        self.delay = delay
        self.observation_space = spaces.Box(0, 255, (10, 10, 3) if image else (2,), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), self.delay
        seen = np.zeros(self.observation_space.shape, np.uint8)
        seen[-self.cue] = 255
        return seen, {}

    def step(self, action):
        self.left -= 1
        blank, over = np.zeros(self.observation_space.shape, np.uint8), self.left < 0
        return blank, float(over and action == self.cue), over, False, {}


class Teams:
    """PettingZoo's parallel API. Red dies early, blue is late, and all have their own spaces."""

    possible_agents = ("red_0", "red_1", "blue_0")

    def __init__(self, continuous=False):
        self.actions = {
            name: spaces.Box(i, i + 1, (i + 1,))
            if continuous
            else spaces.MultiDiscrete([i + 2] * (i + 1))
            for i, name in enumerate(self.possible_agents)
        }

    def observation_space(self, name):
        return spaces.Box(0, 9, (2 + name.startswith("blue"),))

    def action_space(self, name):
        return self.actions[name]

    def look(self, names):
        return {n: np.full(self.observation_space(n).shape, self.tick, np.float32) for n in names}

    def reset(self, seed=None, options=None):
        self.agents, self.tick = ["red_0", "red_1"], 0
        return self.look(self.agents), {}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.actions[name].contains(action) for name, action in actions.items())
        self.tick += 1
        names = self.agents + ["blue_0"] * (self.tick == 2)
        died = {name: name == "red_0" and self.tick == 3 for name in names}
        self.agents = [name for name in names if not died[name] and self.tick < 6]
        cut_short = dict.fromkeys(names, self.tick == 6)
        return self.look(names), dict.fromkeys(names, 1.0), died, cut_short, {}


class Mortal:
    """Part of a Forge `Env`. Its `step` keeps `member`, `world` and `age`, and sets `ended`."""

    def ended_lives(self):
        return self.ended

    def living(self):
        alive = self.member != NOBODY
        return {"member": self.member[alive], "world": self.world[alive], "age": self.age[alive]}


class Own(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.register_buffer("mix", torch.randn(spaces.flatdim(observation_space), 16))
        self.heads = nn.Linear(16, spaces.flatdim(action_space) + 1)

    def forward(self, observation):
        outputs = self.heads(torch.tanh(observation @ self.mix))
        return outputs[:, 1:], outputs[:, 0]


class Duel:
    """Rock, paper and scissors, as a PettingZoo game of one move."""

    possible_agents = ("left", "right")

    def __init__(self, stake=1, bonus=0):
        self.stake, self.bonus = stake, bonus

    def observation_space(self, name):
        return spaces.Box(0, 1, (1,))

    def action_space(self, name):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        won, self.agents = self.stake * ((actions["left"] - actions["right"] + 1) % 3 - 1), []
        rewards = {"left": self.bonus + won, "right": self.bonus - won}
        return {}, rewards, dict.fromkeys(rewards, True), {}, {}


class Habit(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(3))

    def forward(self, observation):
        return self.logits + observation, observation[:, 0]


def duellist(folder, move, trinity=None, **kwargs):
    """It barely prefers its move, so it keeps to it only if it is played greedily."""
    settings = {"algo.greedy": True, "env.kwargs": kwargs}
    return train_toy(
        folder,
        Duel,
        0,
        settings,
        algo="es",
        network=Habit,
        weights=np.eye(3)[move] / 99,
        trinity=trinity,
    )
