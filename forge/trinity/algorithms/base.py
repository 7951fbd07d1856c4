"""What the runner needs from an algorithm."""

from abc import ABC, abstractmethod

from forge.ethyr.torch.learner import Lesson
from forge.ethyr.workers import Workers
from forge.trinity.pantheon import Pantheon


class Algorithm(ABC):
    def __init__(self, pantheon: Pantheon, workers: Workers) -> None:
        self.pantheon, self.workers = pantheon, workers
        self.net, self.settings = pantheon.net, pantheon.config.algo

    @abstractmethod
    def update(self) -> None:
        """One rollout and all the steps taken on it, ending in `Pantheon.step`."""

    def collect(self, lesson: Lesson | None) -> None:
        """Have every worker play a rollout with the server's weights."""
        self.workers.call("collect", self.net.params, lesson, self.net.moments)


class Watch(Algorithm):
    """Plays without learning, for `Config.TEST`."""

    def update(self) -> None:
        self.collect(None)
        self.pantheon.step(self.workers.call("learn", self.net.params))
