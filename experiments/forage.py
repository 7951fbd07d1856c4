"""Train, go on from the best checkpoint, and evaluate: python experiments/forage.py logs/mine"""

import argparse

import forge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="A new folder for the run.")
parser.add_argument("--seconds", type=float, default=30, help="For each of the two stages.")
args = parser.parse_args()

run = forge.train("forage", run=args.run, seconds=args.seconds)
run = forge.resume(run, best=True, seconds=args.seconds)

trained = forge.evaluate(run, best=True)
still = forge.evaluate("scripted:still")
print(f"Lifetime on unseen maps: {trained['score']:.1f} (standing still: {still['score']:.1f})")
print(run.lives.groupby("member").lifetime.describe().round(1))
