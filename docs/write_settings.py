"""Prints `settings.md` from the settings' declarations: python docs/write_settings.py

The page is committed, so that it can also be read in the repository. A test keeps it current.
"""

import dataclasses
import json
from typing import Any

from forge.trinity import DQN, SAC, TD3, Config, load_config

RECIPES = {name: load_config(name).flat() for name in ("general", "forage")}
LEARNERS = {"sac": SAC, "td3": TD3, "dqn": DQN}
HEADER = """\
<!-- Do not edit. Run: python docs/write_settings.py > docs/settings.md -->

# Settings

This page lists every setting of a run. There are three ways to change one:

- on the command line, with `--set optim.lr=0.01`;
- in Python, with `settings={"optim.lr": 0.01}`;
- in a [TOML file](commands.md#recipes-and-configs), with `lr = 0.01` under `[optim]`.

**The default depends on the recipe**, which is the named set of settings that a run starts from.
The tables give the default of a bare `Config()`, which is the recipe `classic`. They also give
that of `general` (used if you give `--env` and no recipe) and of `forage` (used if you give
neither), where those differ. With no recipe, an algorithm may also choose defaults that suit it,
as its page says. A run's `config.toml` shows the values that it used.

If you give a setting that nothing in your run reads, Forge tells you. It cannot tell with a
`Pantheon`, `God`, `Sword` or algorithm of your own, because those may read any setting.

`D` is the number of weights in one policy. The [glossary](glossary.md) explains member, world,
tick and Forge's other words. Two further sections have no fixed list: `own` holds
[the settings that your code declares](own-algorithms.md), and `species` holds
[those of one species](species.md).

## Top level

These have no section, as in `--set NPOP=16`. They keep Neural MMO's names.
"""
SUBJECTS = {
    "run": "The seed, the workers, and [when to stop](runs.md)",
    "env": "Which [environment](gymnasium.md) is played, and how",
    "world": "The rules of [the survival world](world.md)",
    "network": "The policy's [network](networks.md)",
    "algo": "The [algorithm](algorithms.md), with [PPO's](algorithms/ppo.md) hyperparameters and "
    "how a [search](searches.md) measures fitness",
    "opponents": "The opponents in [self-play](self-play.md)",
    "evaluation": "Evaluation during training, to [choose the best checkpoint](self-play.md)",
    "optim": "The optimiser of the gradient methods, and of `es`",
    "checkpoint": "What is [saved](runs.md), and when",
    "schedule": "[Schedules](steering.md), each written as points `UPDATE:VALUE`",
    "archive": "The archive of a [quality-diversity search](quality-diversity.md)",
    "shaping": "[Extra rewards for attacks](self-play.md). They do not change the score",
}


def section(name: str, settings: Any, prefix: str) -> str:
    algorithm = name.replace("_", "-")
    subject = SUBJECTS.get(name, f"For [`--algo {algorithm}`](algorithms/{algorithm}.md)")
    note = " Its settings are in the section `own`." if name in LEARNERS else ""
    return f"## {name}\n\n{subject}.{note}\n\n{table(settings, prefix)}"


def table(settings: Any, prefix: str) -> str:
    rows = ["| Setting | Meaning | Default |", "|---|---|---|"]
    for field in (field for field in dataclasses.fields(settings) if field.metadata):
        name, default = prefix + field.name, getattr(settings, field.name)
        values = [shown(default)] + [
            f"{recipe}:&nbsp;{shown(flat[name])}"
            for recipe, flat in RECIPES.items()
            if flat.get(name, default) != default
        ]
        meaning = f"{field.metadata['doc']}.{allowed(field.metadata)}"
        rows.append(f"| `{name}` | {meaning} | {'<br>'.join(values)} |")
    return "\n".join(rows) + "\n"


def shown(value: Any) -> str:
    return "not set" if value is None else f"`{json.dumps(value)}`"


def allowed(limits: Any) -> str:
    if limits["choices"]:
        return f" *One of* {', '.join(f'`{choice}`' for choice in limits['choices'])}."
    if limits["low"] is None:
        return ""
    low, high = (number(limits[end]) for end in ("low", "high"))
    return f" *From {low} to {high}.*" if high else f" *At least {low}.*"


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:g}"


def page() -> str:
    config = Config()
    names = dict.fromkeys(name.partition(".")[0] for name in config.flat() if "." in name)
    sections = {name: section(name, getattr(config, name), f"{name}.") for name in names}
    sections |= {name: section(name, kind.Settings(), "own.") for name, kind in LEARNERS.items()}
    order = [*SUBJECTS, *sorted(sections.keys() - SUBJECTS)]
    return "\n".join([HEADER, table(config, ""), *(sections[name] for name in order)])


if __name__ == "__main__":
    print(page(), end="")
