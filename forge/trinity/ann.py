"""The default agent network. `forge.trinity.compiled` computes the same function, faster."""

from collections.abc import Mapping

import torch
from torch import nn

from forge.blade.world import WorldConfig, layout
from forge.trinity.config import Config

FEATURE_LIMIT = 2.0

# Grass is the reference that other materials differ from. It needs no weights of its own.
VISIBLE = tuple(code for code in range(len(layout.MATERIALS)) if code != layout.GRASS)


class ANN(nn.Module):
    """From the survival world's observations to `(logits[..., moves + attacks], value[...])`.

    The view, the agent's own state and a max-pool over its neighbours feed one hidden layer. An
    attack's logit is its style's plus its target's, and is minus infinity when out of reach.
    """

    falloff: torch.Tensor
    materials: torch.Tensor
    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        world, width, hidden = config.world, config.network.embedding, config.network.hidden
        self.view = nn.Parameter(torch.empty(world.view**2 * len(VISIBLE), width))
        self.own = nn.Linear(layout.FEATURES, width)
        self.agent = nn.Linear(layout.FEATURES, width)
        self.trunk = nn.Linear(3 * width, hidden)
        self.move = nn.Linear(hidden, layout.MOVES)
        self.style = nn.Linear(hidden, layout.STYLES)
        self.value = nn.Linear(hidden, 1)
        self.target = nn.Linear(hidden, width)

        scale, shift = _feature_scaling(world)
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("shift", shift, persistent=False)
        self.register_buffer("falloff", _falloff(world.view), persistent=False)
        self.register_buffer(
            "materials", torch.tensor(VISIBLE, dtype=torch.uint8), persistent=False
        )

        nn.init.normal_(self.view, std=0.2)
        with torch.no_grad():  # A policy that starts near uniform explores.
            for head in (self.move, self.style, self.value, self.target):
                head.weight *= 0.1
                head.bias.zero_()

    def forward(self, seen: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        one_hot = seen["tiles"].flatten(-2).unsqueeze(-1) == self.materials
        view = one_hot.flatten(-2).to(self.view.dtype) @ (self.view * self.falloff)

        features = (seen["agents"] * self.scale + self.shift).clamp(-FEATURE_LIMIT, FEATURE_LIMIT)
        own = self.own(features[..., 0, :]).relu()
        agents = self.agent(features).relu() * features[..., layout.PRESENT, None]
        neighbours = agents[..., 1:, :].amax(-2)

        hidden = self.trunk(torch.cat([view, own, neighbours], -1)).relu()

        target = (agents * self.target(hidden).unsqueeze(-2)).sum(-1)
        attack = self.style(hidden).unsqueeze(-1) + target.unsqueeze(-2)
        attack = attack.masked_fill(~seen["targets"], -torch.inf).flatten(-2)
        return torch.cat([self.move(hidden), attack], -1), self.value(hidden).squeeze(-1)


def _falloff(view: int) -> torch.Tensor:
    """A factor for each row of the view's table, smaller for distant tiles.

    Adam moves all weights at one pace, so without it the many distant tiles drown the few near
    ones in noise.
    """
    offsets = (torch.arange(view) - view // 2).abs()
    steps = (offsets[:, None] + offsets).clamp(min=1)
    return (1 / steps).flatten().repeat_interleave(len(VISIBLE)).unsqueeze(1)


def _feature_scaling(world: WorldConfig) -> tuple[torch.Tensor, torch.Tensor]:
    """Brings each feature to about -1 to 1."""
    scale, shift = torch.ones(layout.FEATURES), torch.zeros(layout.FEATURES)
    spans = {
        layout.AGE: 2 * max(world.immune_age, 1),
        layout.HEALTH: world.health,
        layout.FOOD: world.food,
        layout.DRINK: world.water,
        layout.ROW: world.size,
        layout.COLUMN: world.size,
    }
    for feature, span in spans.items():
        scale[feature], shift[feature] = 2 / span, -1
    scale[layout.DOWN] = scale[layout.RIGHT] = FEATURE_LIMIT / (world.view // 2)
    scale[layout.DAMAGE] = FEATURE_LIMIT / world.health
    scale[layout.FREEZE] = 1 / max(world.freeze, 1)
    return scale, shift
