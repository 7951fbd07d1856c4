"""The kernels behind the `Policy` interface."""

from collections.abc import Mapping

import numpy as np
import torch

from forge.blade.world.layout import FEATURES, MATERIALS, MOVES, STYLES
from forge.core.errors import InputError
from forge.core.simd import LANES
from forge.ethyr.torch.loss import STATISTICS, Objective
from forge.ethyr.torch.param import unflatten
from forge.ethyr.torch.rollout import Decision, Samples
from forge.ethyr.torch.server import Gradients
from forge.trinity.ann import ANN, VISIBLE
from forge.trinity.compiled import network, passes
from forge.trinity.compiled.layout import (
    BLOCK,
    CHANNELS,
    STYLE_LANE,
    VALUE_LANE,
    Activations,
    Choices,
    Constants,
    Inputs,
    Layers,
    Seen,
    Work,
)
from forge.trinity.config import Config

# Each of ANN's linear layers: the kernel's layer that holds it, and its first column there.
_PLACES = {
    "own": ("own", 0),
    "agent": ("agent", 0),
    "trunk": ("trunk", 0),
    "move": ("heads", 0),
    "style": ("heads", STYLE_LANE),
    "value": ("heads", VALUE_LANE),
    "target": ("heads", LANES),
}


class CompiledPolicy:
    """A `Policy` for `ANN` on the CPU."""

    def __init__(self, config: Config) -> None:
        self._ann = ANN(config)
        tiles = np.arange(config.world.view**2)
        rows = (tiles[:, None] * CHANNELS + VISIBLE).ravel()
        self._table = rows, self._ann.falloff.numpy().ravel()
        self._members = config.NPOP
        width, hidden = config.network.embedding, config.network.hidden
        shapes = [
            (len(tiles) * CHANNELS, width),
            (FEATURES + 1, width),
            (FEATURES + 1, width),
            (3 * width + 1, hidden),
            (hidden + 1, LANES + width),
        ]
        self._layers = Layers(*(_zeros(config.NPOP, *shape) for shape in shapes))
        self._grads = Layers(*(_zeros(config.NPOP, *shape) for shape in shapes))
        self._constants = Constants(
            self._ann.scale.numpy(),
            self._ann.shift.numpy(),
            _zeros(config.NPOP, hidden, 3 * width),
            _zeros(config.NPOP, LANES + width, hidden),
        )
        self._work = _work_space(config)
        self._shapes = [
            (config.world.view**2,),
            (config.world.agents_seen, FEATURES),
            (STYLES, config.world.agents_seen),
        ]
        self._shape = config.NPOP, sum(weights.numel() for weights in self._ann.parameters())

    @staticmethod
    def supports(config: Config) -> bool:
        return config.network.embedding % LANES == config.network.hidden % LANES == 0

    def load(self, weights: torch.Tensor) -> None:
        if weights.shape != self._shape:
            raise InputError(f"Weights must be {self._shape}, not {tuple(weights.shape)}.")
        weights = weights.detach().to("cpu", torch.float32).contiguous()
        network.pack_table(weights.numpy(), *self._table, self._layers.table)
        for parameter, place in self._pairs(weights, self._layers):
            place[...] = parameter
        self._constants.trunk_transposed[...] = self._layers.trunk[:, :-1].swapaxes(1, 2)
        self._constants.heads_transposed[...] = self._layers.heads[:, :-1].swapaxes(1, 2)

    def act(
        self, observations: Mapping[str, np.ndarray], members: np.ndarray, noise: np.ndarray | None
    ) -> Decision:
        count, seen = len(members), self._seen(observations, len(members))
        if seen.tiles.max(initial=0) >= len(MATERIALS):
            raise InputError(f"An observation holds the unknown material {seen.tiles.max()}.")
        if noise is None:
            noise = np.full((count, 2), np.inf, np.float32)
        out = np.empty((count, 2), np.int32), _zeros(count), _zeros(count)
        rows, bounds = np.arange(count), self._bounds(members)
        passes.act(self._layers, self._constants, self._work, seen, rows, bounds, noise, out)
        actions, log_prob, value = map(torch.from_numpy, out)
        tensors = {name: torch.from_numpy(values) for name, values in observations.items()}
        return Decision(actions, log_prob, value, tensors)

    def gradients(
        self, samples: Samples, rows: np.ndarray, objective: Objective
    ) -> tuple[Gradients, torch.Tensor]:
        arrays = {name: values.numpy() for name, values in samples.observations.items()}
        seen, bounds = self._seen(arrays, len(samples.members)), self._bounds(samples.members[rows])
        columns = samples.actions, samples.log_prob, samples.advantage, samples.returns
        taken = tuple(column.numpy().take(rows, axis=0) for column in columns)
        statistics = np.zeros(len(STATISTICS))
        for layer in self._grads:
            layer.fill(0)
        objective = objective._replace(
            entropy_weight=np.full(self._members, objective.entropy_weight, float)
        )
        fixed = self._layers, self._constants, self._work
        passes.learn(*fixed, seen, rows, bounds, taken, objective, self._grads, statistics)  # type: ignore[arg-type]

        flat, counts = torch.empty(self._shape), np.diff(bounds)
        network.unpack_table(self._grads.table, *self._table, flat.numpy())
        for parameter, place in self._pairs(flat, self._grads):
            parameter[...] = place
        flat *= torch.from_numpy(1 / np.maximum(counts, 1)).float().unsqueeze(1)
        return Gradients(flat, counts), torch.from_numpy(statistics).float()

    def _pairs(self, flat: torch.Tensor, layers: Layers) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each linear weight and bias, beside the view of `layers` that holds the same numbers."""
        named, pairs = unflatten(self._ann, flat), []
        for name, (layer, start) in _PLACES.items():
            weight, bias = named[f"{name}.weight"].numpy(), named[f"{name}.bias"].numpy()
            place = getattr(layers, layer)[:, :, start : start + bias.shape[1]]
            pairs += [(weight, place[:, :-1].swapaxes(1, 2)), (bias, place[:, -1])]
        return pairs

    def _bounds(self, members: np.ndarray) -> np.ndarray:
        bounds = np.searchsorted(members, np.arange(self._members + 1))
        if bounds[0] or bounds[-1] != len(members) or (members[1:] < members[:-1]).any():
            raise InputError(f"members must be sorted, and lie from 0 to {self._members - 1}.")
        return bounds

    def _seen(self, observations: Mapping[str, np.ndarray], count: int) -> Seen:
        """Kernels check no bounds, so a subclass's edited observations are checked here."""
        kinds = zip(Seen._fields, self._shapes, (np.uint8, np.int16, bool), strict=True)
        return Seen(
            *(
                np.ascontiguousarray(observations[name], dtype).reshape(count, *shape)
                for name, shape, dtype in kinds
            )
        )


def _zeros(*shape: int) -> np.ndarray:
    """torch aligns its memory to cache lines, so no vector straddles two."""
    return torch.zeros(shape).numpy()


def _work_space(config: Config) -> Work:
    width, hidden = config.network.embedding, config.network.hidden
    agents = BLOCK * config.world.agents_seen
    choices = MOVES + STYLES * config.world.agents_seen + 1
    shapes = [(agents, width), (BLOCK, 3 * width), (BLOCK, hidden), (BLOCK, LANES + width)]
    inputs = Inputs(
        tiles=np.zeros((BLOCK, config.world.view**2), np.uint8),
        own=_zeros(BLOCK, FEATURES),
        agents=_zeros(agents, FEATURES),
        starts=np.zeros(BLOCK + 1, np.int64),
    )
    return Work(
        inputs,
        Activations(*(_zeros(*shape) for shape in shapes)),
        Activations(*(_zeros(*shape) for shape in shapes)),
        Choices(_zeros(choices), _zeros(choices), np.zeros(choices, int), np.zeros(choices, int)),
    )
