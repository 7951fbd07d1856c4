"""What the runner needs from an algorithm."""

from abc import ABC, abstractmethod

from forge.ethyr.workers import Workers
from forge.trinity.pantheon import Pantheon


class Algorithm(ABC):
    def __init__(self, pantheon: Pantheon, workers: Workers) -> None:
        self.pantheon, self.workers = pantheon, workers
        self.net, self.settings = pantheon.net, pantheon.config.algo

    @abstractmethod
    def update(self) -> None:
        """One rollout and all the steps taken on it, ending in `Pantheon.step`."""


class Watch(Algorithm):
    """Plays without learning, for `Config.TEST`."""

    def update(self) -> None:
        self.workers.call("collect", self.net.params, None)
        self.pantheon.step(self.workers.call("learn", self.net.params))
