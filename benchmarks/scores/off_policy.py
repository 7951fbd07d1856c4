"""The off-policy learners and their hybrids: scores, and SAC's speed beside Stable-Baselines3's.

A score is the mean return of the last greedy policy over fresh episodes.
"""

import argparse
import functools
import time
from collections.abc import Iterator
from statistics import median
from typing import Any
from unittest import mock

import forge
from benchmarks.common import Row, in_turns, judge, scratch, speed
from forge.trinity import load_config
from forge.trinity.runs.part import Part

SEEDS, EPISODES = (1, 2, 3), 100
SCORES = {  # The recipe, its changes, the steps and the target
    "pendulum-sac": ("pendulum-sac", {}, 20_000, -165),
    "pendulum-td3": ("pendulum-sac", {"algo": "td3"}, 20_000, -165),
    "cartpole-dqn": ("cartpole-dqn", {}, 100_000, 475),
    "acrobot-dqn": ("cartpole-dqn", {"env": "compiled:Acrobot-v1"}, 150_000, -100),
    "minatar-dqn": ("minatar-dqn", {}, 1_000_000, 10),
    "halfcheetah-sac": ("halfcheetah-sac", {}, 200_000, 4514),
    "halfcheetah-cem-rl": ("halfcheetah-cem-rl", {}, 400_000, 4514),
}
HOPPER_STEPS = 300_000
SPEEDS = [(1, 64, 100, 10), (8, 64, 100, 15), (1, 256, 256, 1.5)]  # Members, units, samples, target
WARM_UP = 100


def score(name: str) -> Iterator[Row]:
    (recipe, options, steps, target), found = SCORES[name], []
    for seed in SEEDS:
        with scratch() as folder:
            run = forge.train(recipe, run=folder, steps=steps, seed=seed, progress=False, **options)
            episodes = 10 if "halfcheetah" in name else EPISODES  # Its returns hardly vary.
            found.append(forge.evaluate(run, greedy=True, episodes=episodes)["score"])
    result = f"{median(found):,.0f} ({'; '.join(f'{own:,.0f}' for own in found)})"
    yield Row(f"{name}, after {steps:,} steps", result, str(target), median(found) >= target)


def hopper_pga() -> Iterator[Row]:
    """PGA-MAP-Elites' QD score beside that of the same archive, filled by mutation alone."""

    def qd_score(seed: int, **settings: Any) -> float:
        with scratch() as folder:
            options: dict[str, Any] = {"seed": seed, "settings": settings, "progress": False}
            run = forge.train("hopper-pga", run=folder, steps=HOPPER_STEPS, **options)
            return float(run.updates.qd_score.iloc[-1])

    for seed in SEEDS:
        ours = qd_score(seed)
        plain = qd_score(seed, map_elites={"learner": "none"}, network={"greedy": True})
        measure = f"hopper-pga, seed {seed}, after {HOPPER_STEPS:,} steps"
        yield Row(measure, f"{ours:,.0f}", f"{plain:,.0f}, with no learner", ours > plain)


def saving() -> Iterator[Row]:
    """The share of the time that checkpoints take, at their usual interval, with a full memory."""
    seconds, original = {}, Part._write_checkpoint

    def write(part: Part, workers: Any) -> None:
        original(part, workers)
        seconds[part.pantheon.tick] = part.save_seconds

    settings = {"run.worlds": 64, "algo.horizon": 200, "own.replay_ratio": 0.001}
    with scratch() as folder, mock.patch.object(Part, "_write_checkpoint", write):
        options: dict[str, Any] = {"settings": settings, "progress": False}
        run = forge.train("pendulum-sac", run=folder, steps=1_000_000, **options)
        filled, interval = len(run.updates), load_config("general").checkpoint.seconds
        settings = {"algo.horizon": 4, "own.replay_ratio": 1.0}
        forge.resume(run, seconds=4.5 * interval, settings=settings, progress=False)
    share = median(own for update, own in seconds.items() if update > filled) / interval
    yield Row(
        "Checkpoints with a million steps stored", f"{share:.1%} of the time", "5%", share < 0.05
    )


def speeds() -> Iterator[Row]:
    for members, units, samples, target in SPEEDS:
        settings = {"NPOP": members, "run.worlds": members, "network.hidden": units}
        settings |= {"own.batch_size": samples, "own.warm_up": WARM_UP}
        updates = 3200 // (units * members) + 2
        ours = functools.partial(speed, "pendulum-sac", settings=settings, updates=updates)
        theirs = functools.partial(_peer, units, samples)
        measure = f"SAC with {units} units and {samples} samples" + f", {members} members" * (
            members > 1
        )
        yield in_turns(measure, ours, theirs, "Stable-Baselines3", target)


def _peer(units: int, samples: int, seed: int) -> float:
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(1)
    options = {"batch_size": samples, "learning_starts": WARM_UP, "seed": seed, "device": "cpu"}
    model = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [units] * 2}, **options)
    model.learn(WARM_UP + 20)
    started, steps = time.process_time(), 400
    model.learn(steps, reset_num_timesteps=False)
    return steps / (time.process_time() - started)


def main() -> None:
    parts: dict[str, Any] = {name: functools.partial(score, name) for name in SCORES}
    parts |= {"hopper-pga": hopper_pga, "saving": saving}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    judge(row for name in parser.parse_args().parts for row in parts[name]())


if __name__ == "__main__":
    main()
