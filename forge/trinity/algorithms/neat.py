"""NEAT (Stanley and Miikkulainen, 2002): evolving the networks' structure with their weights."""

import logging
from collections.abc import Iterator
from typing import cast

import numpy as np

from forge.blade.env import NOBODY
from forge.core.errors import InputError
from forge.core.settings import setting
from forge.ethyr.search import genomes
from forge.ethyr.search.genomes import COLUMNS, Ends, as_genomes
from forge.ethyr.search.niches import Niches, apportion
from forge.ethyr.torch.evolve import Spread, ranking
from forge.trinity.algorithms.search import Search
from forge.trinity.algorithms.settings import AlgorithmSettings
from forge.trinity.config import Config
from forge.trinity.config.uses import Needs, Use
from forge.trinity.networks import own_module
from forge.trinity.networks.genome.network import GenomeNetwork, room_for
from forge.trinity.sword import Report
from forge.trinity.task import Spec, build_network

logger = logging.getLogger(__name__)

_LEAST_FOR_AN_ELITE = 5  # The members of a niche whose champion is kept as it is
_ACROSS_NICHES = 0.001  # The share of mates that come from any niche
_THRESHOLD_STEP = 1.1
_SIGMA_RANGE = 10.0


class NEAT(Search):
    """Genomes gain nodes and connections. Each competes within its niche of similar genomes."""

    class Settings(AlgorithmSettings):
        section = "neat"

        niches: int = setting(
            10,
            "The number of niches (NEAT's species) that `threshold` adapts to give. With 0, the "
            "threshold is fixed",
            low=0,
        )
        threshold: float = setting(
            3.0, "The compatibility distance within which genomes share a niche", low=1e-6
        )
        weight_distance: float = setting(
            0.4,
            "How much the mean difference in weights counts in that distance. A gene that only one "
            "genome has counts 1",
            low=0,
        )
        stagnation: int = setting(
            15, "A niche dies out after this many generations without improving", low=1
        )
        parents: float = setting(0.2, "The fittest share of a niche that breeds", low=0, high=1)
        crossover: float = setting(0.75, "Share of children that have two parents", low=0, high=1)
        mixing: float = setting(
            0.0,
            "The probability that a child follows its less fit parent on a gene that only one "
            "parent has",
            low=0,
            high=0.5,
        )
        sigma: float = setting(
            2.0, "The largest standard deviation of the mutation of weights", low=0, high=100
        )
        weights: float = setting(0.8, "Share of a child's weights that mutate", low=0, high=1)
        redraw: float = setting(
            0.05,
            "The share of those mutations that draw a new weight, in place of adding noise",
            low=0,
            high=1,
        )
        add_connection: float = setting(
            0.3, "Mean number of connections that a child gains", low=0, high=100
        )
        add_node: float = setting(0.1, "Share of children that gain a node", low=0, high=1)
        remove_connection: float = setting(
            0.05, "Mean number of connections that a child loses", low=0, high=100
        )
        first_connections: int | None = setting(
            None,
            "The number of connections in a first genome. By default it is fully connected, or has "
            "32 if that would be over 128",
            low=1,
        )
        max_connections: int = setting(1024, "The most connections in a genome", low=1, high=2**16)
        max_nodes: int = setting(64, "The most hidden nodes in a genome", low=0, high=2**12)
        sample: bool = setting(False, "Sample discrete actions, in place of taking the likeliest")
        until_fitness: float | None = setting(None, "Stop when a member's fitness is this or more")

    settings: Settings
    logs: tuple[str, ...] = ("best_fitness", "niches", "niche_threshold", "nodes", "most_nodes")
    logs += ("fittest_nodes", "connections", "most_connections", "fittest_connections")
    crowd = 1
    defaults = {"NPOP": 150}

    @classmethod
    def check(cls, spec: Spec) -> None:
        super().check(spec)
        if spec.config.run.device.strip().lower() != "cpu" and not spec.config.TEST:
            raise InputError("neat runs its genomes on the CPU. Set run.device=cpu.")

    @classmethod
    def adapted(cls, config: Config, resumed: Config | None) -> Config:
        if resumed and config.network.recurrent and config.neat.max_nodes != resumed.neat.max_nodes:
            raise InputError(
                "neat.max_nodes cannot change in a recurrent run that has begun, as it sets the "
                "size of the memory. Start a new run from this one, with `forge train --from`."
            )
        return config

    @classmethod
    def settings_read(cls, spec: Spec) -> Iterator[Use]:
        yield from super().settings_read(spec)
        neat = spec.config.neat
        yield Needs("algo.greedy", neat.sample, "neat.sample is false")
        yield Needs("neat.mixing", neat.crossover, "neat.crossover is 0")

    def start(self, rows: np.ndarray) -> None:
        self.niches, self.next_niche = tuple(Niches.none()), 0
        self.adaptation, self.best_fitness, self.warned = 1.0, -np.inf, False
        network = cast(GenomeNetwork, own_module(build_network(self.net.task)))
        self.ends = tuple(network.ends)

    def forget_scores(self) -> None:
        if self._has_started:
            niches = Niches(*self.niches)
            fresh = niches._replace(records=np.full_like(niches.records, -np.inf))
            self.niches, self.best_fitness = tuple(fresh), -np.inf

    @property
    def is_finished(self) -> bool:
        goal = self.settings.until_fitness
        return goal is not None and self._has_started and self.best_fitness >= goal

    def ask(self) -> np.ndarray:
        return self.net.model

    def compete(self, perturbation: Spread | None = None) -> tuple[np.ndarray, list[Report]]:
        fitness, reports = super().compete(perturbation)
        # The usual measure would take the nodes' numbers for weights.
        own = as_genomes(self.net.params.numpy())
        apart = genomes.distances(
            own, np.roll(own, len(own) // 2, 0), self.settings.weight_distance
        )
        reports[0].info["statistics"] = {"diversity": apart.mean()}
        return fitness, reports

    def tell(self, rows: np.ndarray, fitness: np.ndarray) -> None:
        if (unplayed := np.isnan(fitness)).all():
            return
        own, ranked = genomes.trimmed(as_genomes(rows)), ranking(fitness, self.rng)
        lowest = fitness[~unplayed].min()
        fitness = np.where(unplayed, lowest, fitness)
        niches, places = self._speciate(own)
        sizes = np.bincount(places)
        # The members niche by niche, with the fittest of each first.
        order, firsts = ranked[places[ranked].argsort(kind="stable")], sizes.cumsum() - sizes
        champions = order[firsts]
        niches = niches.with_champions(own[champions], fitness[champions])
        self._log(own, niches.ids[places], ranked[0], fitness[ranked[0]])

        is_leader = champions == ranked[0]
        survives = (niches.stagnation < self.settings.stagnation) | is_leader
        # Shared fitness adds up to a niche's mean. It counts from the worst, as it may be negative.
        shares = np.bincount(places, fitness - lowest) / sizes * survives
        elites = champions[(survives & (sizes >= _LEAST_FOR_AN_ELITE)) | is_leader]
        children = np.delete(np.arange(len(own)), elites)
        homes = np.repeat(
            np.arange(len(sizes)),
            apportion(shares if shares.any() else 1.0 * survives, len(children)),
        )
        breeders = np.maximum(np.ceil(self.settings.parents * sizes), 1).astype(np.int64)
        parents, mates = order[
            firsts[homes] + self.rng.integers(breeders[homes], size=(2, len(homes)))
        ]
        if len(outsiders := np.flatnonzero(self.rng.random(len(homes)) < _ACROSS_NICHES)):
            mates[outsiders] = self.rng.choice(champions, len(outsiders))
        mates = np.where(self.rng.random(len(homes)) < self.settings.crossover, mates, parents)
        swapped = fitness[mates] > fitness[parents]
        parents, mates = np.where(swapped, [mates, parents], [parents, mates])

        self.niches = tuple(niches.take(survives))
        bred = self._vary(
            own.take(parents, 0), own.take(mates, 0), fitness[parents] == fitness[mates]
        )
        mates = np.where(mates == parents, NOBODY, mates)
        sigma, bred = self.settings.sigma, self._as_rows(bred)
        self.net.breed(parents, children, sigma=sigma, mates=mates, rows=bred)

    def _speciate(self, own: np.ndarray) -> tuple[Niches, np.ndarray]:
        neat = self.settings
        most = max(2 * neat.niches, 1) if neat.niches else max(len(own) // 2, 1)
        niches, places = Niches(*self.niches).assign(
            own, neat.threshold * self.adaptation, neat.weight_distance, most, self.next_niche
        )
        self.next_niche = max(self.next_niche, int(niches.ids.max()) + 1)
        self.pantheon.quill.row["niche_threshold"] = neat.threshold * self.adaptation
        if wanted := min(neat.niches, max(len(own) // _LEAST_FOR_AN_ELITE, 1)):
            step = _THRESHOLD_STEP ** min(max(len(niches.ids) - wanted, -1), 1)
            self.adaptation = min(max(self.adaptation * step, 1e-3), 1e3)
        return niches, places

    def _vary(self, fitter: np.ndarray, other: np.ndarray, tied: np.ndarray) -> np.ndarray:
        """Return a child of each pair of genomes."""
        neat, rng, count = self.settings, self.rng, len(fitter)
        bred = genomes.crossed(fitter, other, np.where(tied, 0.5, neat.mixing), rng)
        gains = rng.poisson(neat.add_connection, count)
        losses = rng.poisson(neat.remove_connection, count)
        bred = genomes.trimmed(bred, spare=gains.max() + 2)
        for lost in range(losses.max()):
            genomes.remove_connections(bred, np.flatnonzero(losses > lost), rng)
        genomes.add_nodes(bred, np.flatnonzero(rng.random(count) < neat.add_node), rng)
        gaining, recurrent = np.repeat(np.arange(count), gains), self.config.network.recurrent
        genomes.add_connections(bred, gaining, Ends(*self.ends), recurrent, rng)

        sizes = genomes.sizes(bred)
        too_long = sizes.genes > neat.max_connections
        too_large = too_long | (sizes.nodes > neat.max_nodes)
        if too_large.any():
            bred = genomes.with_room(bred, max(bred.shape[1], fitter.shape[1]))
            bred[too_large] = genomes.with_room(fitter[too_large], bred.shape[1])
            self._warn_of_limit("max_connections" if too_long.any() else "max_nodes")
        # No one scale of noise suits every task, or every stage of one.
        sigma = neat.sigma / _SIGMA_RANGE ** rng.random(count)
        genomes.mutate_weights(bred, sigma, neat.weights, neat.redraw, rng)
        return bred

    def _as_rows(self, bred: np.ndarray) -> np.ndarray:
        """Return genomes as rows of the population, which is given more room if they need it."""
        longest, room = int(genomes.sizes(bred).genes.max()), self.net.first_row.shape[1] // COLUMNS
        if longest > room:
            room = room_for(longest, self.settings.max_connections)
            self.pantheon.widen(room * COLUMNS)
        return genomes.with_room(bred, room).reshape(len(bred), -1)

    def _warn_of_limit(self, name: str) -> None:
        if not self.warned and (limit := getattr(self.settings, name)):
            self.warned = True
            logger.warning(
                "Genomes have reached neat.%s, which is %d, and stop there.", name, limit
            )

    def _log(self, own: np.ndarray, niches: np.ndarray, fittest: int, fitness: float) -> None:
        self.best_fitness = float(fitness)
        row = self.pantheon.quill.row
        row |= {"best_fitness": self.best_fitness, "niches": len(set(niches.tolist()))}
        row["niche_by_member"] = niches.astype(np.int32)
        sizes = genomes.sizes(own)
        for name, each in {"nodes": sizes.nodes, "connections": sizes.connections}.items():
            row[name], row[f"most_{name}"] = each.sum() / len(each), each.max()
            row[f"fittest_{name}"] = each[fittest]
