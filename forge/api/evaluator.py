"""The fitness of any rows of weights, for an optimiser that is not Forge's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from forge.api.arguments import Assign, BySpecies, OwnCode, with_given
from forge.api.changes import Changes, in_folder
from forge.core.errors import InputError
from forge.core.files import PathLike

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from forge.trinity import Config, Trinity


class Scores(NamedTuple):
    """What an `Evaluator` returns. It is a named tuple."""

    fitness: np.ndarray
    """The fitness of each row. Higher is better, and NaN means that the row did not play."""
    lives: pd.DataFrame
    """The lives that ended. `member` is the index of the row that lived each."""


class Evaluator(contextlib.AbstractContextManager["Evaluator"]):
    """Gives the fitness of rows of weights, so that another library's optimiser can train them.

    Use it in a `with` block, and call it with the rows. They are played on Forge's workers and
    logged as a run, whose latest checkpoint holds the last rows and their normaliser. The other
    arguments are as for `train`.

    Args:
        members: How many rows are played at a time, as one update.
        algo: Your subclass of `Learner`, if its `act` should choose the actions. It does not learn.
        weights: A run or checkpoint that gives `first_rows`, the normaliser and any other species.
        species: In an environment with species, the one that the rows play. The others are frozen,
            at `weights` or else at random weights. If `weights` is the run of one species, that
            species is the default, and the others are those that it trained with.
    """

    def __init__(
        self,
        recipe: PathLike | Config | None = None,
        *,
        run: PathLike | None = None,
        seed: int | None = None,
        members: int | None = None,
        workers: int | None = None,
        backend: str | None = None,
        ray_address: str | None = None,
        device: str | None = None,
        settings: Mapping[str, Any] | None = None,
        env: OwnCode = None,
        network: BySpecies = None,
        algo: BySpecies = None,
        assign: Assign = None,
        weights: Any = None,
        species: str | None = None,
        trinity: Trinity | None = None,
    ) -> None:
        changes = Changes.among(locals() | {"members": None})  # Frozen species keep their size.
        from forge.api.driven import DrivenRun, among_frozen_species
        from forge.trinity.species.settings import settled
        from forge.trinity.task.given import starting_from

        # The recipe's algorithm is not used, and so neither are its settings.
        config = changes.recipe_config(recipe)
        config = config.as_preset(name for name in config.given if not name.startswith("own."))
        config = in_folder(changes.applied_to(config), run, recipe)
        if config.LOAD or config.BEST or config.TEST:
            raise InputError(
                "An Evaluator starts a new run, so LOAD, BEST and TEST must be false. To start "
                "from another run, give it as weights=."
            )
        others: dict[str, Any] = {}
        if species is not None or settled(config).env.assign == "species":
            config, others = among_frozen_species(config, species, weights, trinity)
        else:
            config = starting_from(config, weights)
        self._run = DrivenRun(with_given(config, {"NPOP": members}), trinity, others)
        self.path = Path(self._run.config.MODELDIR)
        """The run's folder."""
        self.first_rows: np.ndarray = self._run.pantheon.model
        """`[members, size]`: the rows that `train` would start from."""
        self.size: int = self.first_rows.shape[1]
        """The number of weights in a row."""

    def __call__(self, rows: Any) -> Scores:
        """Play some rows, in as few updates as will hold them.

        Args:
            rows: `[N, size]` weights, as an array, a tensor or lists.
        """
        import numpy as np
        import pandas as pd

        from forge.blade.lib import tables
        from forge.trinity.population.rows import checked_rows

        rows = checked_rows(rows, self.size, "The rows")
        fitness, lives = np.empty(len(rows)), []
        updates = math.ceil(len(rows) / self._run.config.NPOP)
        for batch in np.array_split(np.arange(len(rows)), updates):
            fitness[batch], ended = self._run.play(rows[batch])
            lives.append(ended and ended | {"member": batch[ended["member"]]})
        none = {"member": np.zeros(0, int), "lifetime": np.zeros(0, int)}
        return Scores(fitness, pd.DataFrame(tables.concatenate(lives) or none))

    def close(self) -> None:
        """Save the run and end the workers. It may be called again."""
        self._run.close()

    def __exit__(self, *error: object) -> None:
        self.close()
