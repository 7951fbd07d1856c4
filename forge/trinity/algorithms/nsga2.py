"""NSGA-II, for several objectives at once (Deb et al., 2002)."""

import logging
from collections.abc import Iterator

import numpy as np
import torch

from forge.blade.lib.archive_file import FRONT_COLUMNS
from forge.core import noise
from forge.core.errors import InputError, brief
from forge.core.settings import setting
from forge.ethyr.search.pareto import hypervolume
from forge.ethyr.torch.members import Members
from forge.trinity.algorithms.search import Search
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.config.uses import Needs, Use
from forge.trinity.population.measures import Measures, whole_lives
from forge.trinity.task import Spec

logger = logging.getLogger(__name__)

_MOST_OBJECTIVES = 16
_REMEASURE = 4
_MARGIN = 0.1  # How far the default reference lies below the worst, as a share of the range


class NSGA2(Search):
    """Children compete with their parents, by Pareto rank and then by crowding distance.

    The members are the latest children. The survivors are in `pantheon.front`.
    """

    class Settings(AlgorithmSettings):
        section = "nsga2"

        objectives: tuple[str, ...] = setting((), "The 2 to 16 columns of `lives` to maximise")
        reference: tuple[float, ...] = setting(
            (),
            "The hypervolume's reference point. By default it is kept below every point of the "
            "front",
        )
        crossover: float | None = setting(
            None,
            "The share of children that have two parents. By default, 0.9 for a function and 0 for "
            "a network",
            low=0,
            high=1,
        )
        crossover_eta: float = setting(
            15.0,
            "The distribution index of crossover. A larger one keeps children nearer to their "
            "parents",
            low=0,
        )
        mutation: float | None = setting(
            None,
            "The share of a child's numbers that mutate. By default, 1 / D for a function and 1 "
            "for a network",
            low=0,
            high=1,
        )
        mutation_eta: float = setting(
            20.0,
            "With bounds: the distribution index of mutation. A larger one gives smaller steps",
            low=0,
        )
        sigma: float = setting(
            0.1, "Without bounds: the standard deviation of a mutation", low=0, high=1e6
        )
        remeasure: int | None = setting(
            None,
            "Evaluate the survivors again after every so many generations, or never if it is 0. "
            "The default is 4, or 0 for a function or with `algo.fixed_seed`",
            low=0,
        )

        def check(self) -> None:
            names = self.objectives
            for name in names:
                if name in FRONT_COLUMNS or names.count(name) > 1 or not name.isidentifier():
                    raise InputError(
                        f"nsga2.objectives cannot hold {brief(name)}. Each is a column's plain "
                        f"name, given once, and none of {', '.join(FRONT_COLUMNS)}."
                    )
            if len(names) == 1 or len(names) > _MOST_OBJECTIVES:
                raise InputError(
                    f"nsga2.objectives needs 2 to {_MOST_OBJECTIVES} names, not {len(names)}."
                )
            if names and (given := len(self.reference)) not in (0, 1, len(names)):
                raise InputError(
                    f"nsga2.reference has {given} values, for {len(names)} objectives."
                )

    settings: Settings
    crowd = 4
    logs = ("front_size", "hypervolume")
    generations = 0
    """The number of generations since the survivors last played."""

    @classmethod
    def check(cls, spec: Spec) -> None:
        super().check(spec)
        if not spec.config.nsga2.objectives:
            source = "the mapping that the function returns"
            raise InputError(
                "nsga2 needs two or more objectives to maximise. In nsga2.objectives, name "
                f"columns of {source if spec.config.env.dimensions else 'lives'}."
            )

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        yield from super().settings_read(spec)
        closed = spec.config.env.bounds.closed
        yield Needs("nsga2.mutation_eta", closed.any(), "no number has two bounds")
        yield Needs("nsga2.sigma", not closed.all(), "nsga2.mutation_eta applies within bounds")
        reason = "nsga2 ranks by the columns in nsga2.objectives, and not by fitness"
        yield Needs("algo.alive_bonus", spec.config.archive.measures, reason)

    def update(self) -> None:
        front = self.pantheon.front
        if front.outdated or front.names != self.settings.objectives:
            self._renew()
        super().update()
        self.pantheon.quill.row |= {"front_size": front.size, "hypervolume": self._hypervolume()}

    def _renew(self) -> None:
        """Measure the survivors on a new task.

        This is not an update of the run, or a curriculum that changes often would leave none.
        """
        front, results = self.pantheon.front, np.zeros((0, len(self.settings.objectives) + 1))
        if count := len(front.members):
            self._hand_out(rows := self._survivors())  # A resume may have narrowed the bounds.
            front.members = front.members.with_weights(torch.from_numpy(rows[:count]))
            results = self._results(self.compete()[0])[:count]
        front.names, front.outdated, front.reference = self.settings.objectives, False, np.zeros(0)
        self._select(front.members, results, np.ones(count, np.int64), np.zeros(0, np.int64))
        self.generations = 0

    def ask(self) -> np.ndarray:
        front, count = self.pantheon.front, self.config.NPOP
        if not len(front.members):
            rows = self.net.model  # After a generation in which no row had a result, try others.
            return self._mutated(rows) if self.generations else rows
        if self._remeasuring_is_due():
            return self._survivors()
        rivals = self.rng.integers(len(front.members), size=(2, 2, count))
        winners = np.where(front.places[rivals[0]] < front.places[rivals[1]], *rivals)
        return self._mutated(self._crossed(front.members.weights.numpy(), *winners))

    def _crossed(self, rows: np.ndarray, parents: np.ndarray, mates: np.ndarray) -> np.ndarray:
        """Simulated binary crossover (Deb and Agrawal, 1995), of half of a child's numbers."""
        settings, rng, children = self.settings, self.rng, rows[parents]
        share = self._unless_given(settings.crossover, 0.9, 0.0)
        mated = np.flatnonzero(rng.random(len(parents)) < share)
        own, others = children[mated], rows[mates[mated]]
        draws, kinds = rng.random(own.shape), rng.integers(4, size=own.shape)
        spread = np.where(draws < 0.5, 2 * draws, 0.5 / (1 - draws))
        spread **= 1 / (settings.crossover_eta + 1)
        blended = (own + others) / 2 + np.where(kinds == 0, spread, -spread) * (own - others) / 2
        children[mated] = np.where(kinds < 2, blended, own)
        return children

    def _mutated(self, rows: np.ndarray) -> np.ndarray:
        """Polynomial mutation of numbers with two bounds, and Gaussian mutation of the others."""
        settings, rng, size = self.settings, self.rng, rows.shape[1]
        share, bounds = self._unless_given(settings.mutation, 1 / size, 1.0), self.net.bounds
        if share == 1 and not bounds:
            noise.add_noise(rows, settings.sigma, noise.draw_seed(rng))
            return rows
        children, numbers = np.nonzero(rng.random(rows.shape) < share)
        draws = rng.uniform(-1, 1, len(numbers))
        shares = np.copysign(1 - abs(draws) ** (1 / (settings.mutation_eta + 1)), draws)
        widths = np.broadcast_to(bounds.widths, size)[numbers]
        steps = settings.sigma * rng.standard_normal(len(numbers))
        rows[children, numbers] += np.multiply(shares, widths, out=steps, where=widths < np.inf)
        return rows

    def _unless_given(self, given: float | None, of_function: float, of_network: float) -> float:
        usual = of_function if self.config.env.dimensions else of_network
        return usual if given is None else given

    def _remeasuring_is_due(self) -> bool:
        of_network = _REMEASURE if self.config.algo.fixed_seed is None else 0
        interval = self._unless_given(self.settings.remeasure, 0, of_network)
        return 0 < interval <= self.generations and len(self.pantheon.front.members) > 0

    def _survivors(self) -> np.ndarray:
        """Their rows, repeated if there are fewer than members."""
        rows = self.pantheon.front.members.weights.numpy()
        return self.net.bounds.clip(rows[np.arange(self.config.NPOP) % len(rows)])

    def _hand_out(self, rows: np.ndarray) -> None:
        self.net.replace_rows(rows, self.pantheon.front.members)
        self._archivist.fix_normaliser(self.pantheon.front)

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        front, count = self.pantheon.front, len(self.pantheon.front.members)
        front.hold_normaliser(self.net.moments)
        results = self._results(fitness)
        if self._remeasuring_is_due():
            known = np.isfinite(results[:count]).all(1)
            times, steps = front.times + known, results[:count] - front.results
            means = front.results + np.where(known[:, None], steps / times[:, None], 0)
            self._select(front.members, means, times, front.updates[:0])
            self.generations = 0
            return
        members = Members(torch.from_numpy(rows), state=dict(self.net.state))
        if count:
            members = Members.joined([front.members, members], self.net.first_state)
        times = np.append(front.times, np.ones(len(rows), np.int64))
        self._select(members, np.concatenate([front.results, results]), times, front.updates)
        if not (front.size or self.generations):
            source = " They are taken from the lives that begin and end within a generation."
            logger.warning(
                "No member had a value of every objective, so there is no front yet.%s",
                "" if self.config.env.dimensions else source,
            )
        self.generations += 1

    def _select(
        self, members: Members, results: np.ndarray, times: np.ndarray, earlier: np.ndarray
    ) -> None:
        """`earlier` are the updates of the first `members`. The rest have just been measured."""
        updates = np.append(earlier, np.full(len(members) - len(earlier), self.pantheon.tick))
        self.pantheon.front.select(members, results, times, updates, self.config.NPOP, self.rng)

    def _results(self, fitness: np.ndarray) -> np.ndarray:
        """Each member's objectives in the generation that has just played, and its fitness."""
        lives = whole_lives(self.lives, self.net.task)
        if self.config.env.dimensions:
            lives = lives | {"fitness": lives["reward"]}
        front, names = self.pantheon.front, self.settings.objectives
        objectives = Measures(self.config, names, "nsga2.objectives")
        proven = front.size > 0 and front.names == names
        return np.column_stack([objectives(lives, proven), fitness])

    def _hypervolume(self) -> float:
        front = self.pantheon.front
        if self.settings.reference:
            front.reference = np.resize(self.settings.reference, len(front.names))
        elif front.size:  # It moves down if the front reaches it, so that every point counts.
            worst, spans = front.results[:, :-1].min(0), np.ptp(front.results[:, :-1], axis=0)
            lower = worst - _MARGIN * np.where(spans > 0, spans, 1 + abs(worst))
            before = front.reference if len(front.reference) else lower
            front.reference = np.where(front.points.min(0) > before, before, lower)
        return hypervolume(front.points, front.reference) if front.size else 0.0
