"""The cross-entropy method: fit a Gaussian to the fittest rows, and draw the next ones from it."""

import argparse

import numpy as np

import forge
from forge.trinity import AlgorithmSettings, Search, setting


class CrossEntropy(Search):
    class Settings(AlgorithmSettings):
        elites: float = setting(0.2, "The fittest share, which the Gaussian fits", low=0, high=1)
        noise: float = setting(0.1, "Deviation that is added, so that it keeps searching", low=0)

    def start(self, rows):
        self.mean, self.deviation = rows.mean(0), rows.std(0)

    def ask(self):
        shape = self.config.NPOP, len(self.mean)
        rows = self.rng.normal(self.mean, np.hypot(self.deviation, self.settings.noise), shape)
        rows[0] = self.mean  # So that member 0 of the run is the mean.
        return rows

    def tell(self, rows, fitness):
        count = max(round(self.settings.elites * len(rows)), 1)
        elites = rows[np.argsort(-fitness)[:count]]
        self.mean, self.deviation = elites.mean(0), elites.std(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=40)
    parser.add_argument("--run", default="logs/cross-entropy")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    forge.train(
        "cartpole-ga", algo=CrossEntropy, run=args.run, updates=args.updates, seed=args.seed
    )
    print("The mean's return on unseen episodes:", forge.evaluate(args.run)["members"][0])
