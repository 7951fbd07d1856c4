"""The environment of `hopper-pga`, whose `info` says how the robot has moved so far."""

from typing import Any

import gymnasium


class Gait(gymnasium.Wrapper):
    """Reports the share of the steps in which the foot touched the floor, and the mean height."""

    def reset(self, **options: Any) -> Any:
        self._steps, self._contacts, self._heights = 0, 0, 0.0
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        seen, reward, terminated, truncated, _ = self.env.step(action)
        robot: Any = self.unwrapped
        self._steps += 1
        self._contacts += robot.data.ncon > 0  # Any other contact comes after the episode's end.
        self._heights += seen[0]
        gait = {"contact": self._contacts / self._steps, "height": self._heights / self._steps}
        return seen, reward, terminated, truncated, gait


def hopper(**kwargs: Any) -> gymnasium.Env:
    return Gait(gymnasium.make("Hopper-v5", **kwargs))
