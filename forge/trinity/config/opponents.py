"""The settings of fixed opponents: in training, and in the games that choose the best."""

from dataclasses import dataclass

from forge.blade.info import script_name
from forge.core.errors import InputError
from forge.core.settings import Section, setting

MOST_FIXED = 100


@dataclass(frozen=True)
class OpponentsConfig(Section):
    section = "opponents"

    share: float = setting(
        0.0,
        "The share of the births, or of a league's games, that goes to opponents that do not learn",
        low=0,
        high=0.95,
    )
    scripted: tuple[str, ...] = setting((), "The names of scripted agents to use as opponents")
    runs: tuple[str, ...] = setting((), "Other runs and checkpoint files to use as opponents")
    snapshots: int = setting(
        8, "How many frozen copies of past members are kept as opponents", low=0, high=4096
    )
    interval: int = setting(25, "The number of updates between two frozen copies", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "scripted", tuple(map(script_name, self.scripted)))
        if self.share and not (self.scripted or self.runs or self.snapshots):
            raise InputError("opponents.share needs opponents.scripted or .runs, or .snapshots.")
        if (count := len({*self.scripted}) + len({*self.runs})) > MOST_FIXED:
            raise InputError(f"There may be {MOST_FIXED} scripts and runs to meet, not {count}.")


@dataclass(frozen=True)
class EvaluationConfig(Section):
    section = "evaluation"

    interval: int = setting(
        0,
        "Evaluate after every so many updates, and choose the best checkpoint by the result. "
        "With 0, the training score chooses it",
        low=0,
    )
    opponents: tuple[str, ...] = setting(
        (), "The scripted agents that the members are evaluated against"
    )
    worlds: int = setting(8, "The number of worlds in an evaluation", low=1, high=65536)
    ticks: int = setting(400, "An evaluation scores the lives that begin in this many ticks", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "opponents", tuple(map(script_name, self.opponents)))
