"""Reward shaping: what a fight is worth to the learner, beyond the environment's own reward."""

from dataclasses import dataclass

from forge.core.settings import Section, setting

_MOST = 1e6


@dataclass(frozen=True)
class ShapingConfig(Section):
    section = "shaping"

    damage: float = setting(
        0.0, "Reward for each point of damage to another member's agent", low=-_MOST, high=_MOST
    )
    kin_damage: float = setting(
        0.0,
        "Reward for each point of damage to an agent of the same member",
        low=-_MOST,
        high=_MOST,
    )
    kill: float = setting(
        0.0,
        "Reward for hitting another member's agent in the tick that it dies",
        low=-_MOST,
        high=_MOST,
    )

    @property
    def is_set(self) -> bool:
        return any((self.damage, self.kin_damage, self.kill))
