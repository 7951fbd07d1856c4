"""Checks that need more than one section of the config, made before any file is touched."""

import contextlib
from pathlib import Path

import psutil
import torch

from forge.blade.world.layout import AGENT, FEATURES, STYLES
from forge.blade.world.maps import read_maps
from forge.core.errors import InputError
from forge.ethyr.torch import device
from forge.trinity import seats
from forge.trinity.ann import VISIBLE
from forge.trinity.config import Config

_GIB = 2**30
_PROCESS_BYTES = 0.4 * _GIB  # Python, torch and Numba, before any work.
_SERVER_COPIES, _WORKER_COPIES = 20, 7  # Of the [P, D] tensor, at the peak of a save.
_SAMPLE_BYTES = 120  # Beside its observation: actions, values, advantages and indices.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check(config: Config, *, needs_maps: bool = True) -> None:
    run, world = config.run, config.world
    if run.workers > run.worlds:
        raise InputError(f"{run.workers} workers cannot share {run.worlds} worlds (run.worlds).")
    place = device.resolve(run.device)
    maps = read_maps(world) if needs_maps else []
    _check_memory(config, max(maps[0].shape) if maps else world.size, place)
    if (slots := seats.caps(config).sum()) < config.NPOP:
        raise InputError(
            f"{config.NPOP} members cannot all play in {slots} slots. "
            "Raise run.worlds or world.agents."
        )


def memory_needed(config: Config, side: int) -> dict[str, float]:
    """Bytes that full worlds of `side` tiles a side need, by what would shrink them."""
    run, world, network = config.run, config.world, config.network
    slots, area = run.worlds * world.agents, (side + world.view) ** 2
    observation = world.view**2 + world.agents_seen * (2 * FEATURES + STYLES)
    slot = area / 8 + observation + AGENT.itemsize + 4 * world.agents_seen
    weights = network.embedding * (world.view**2 * len(VISIBLE) + 4 * network.hidden)
    copies = _SERVER_COPIES + _WORKER_COPIES * run.workers
    horizon = 0 if config.TEST else config.algo.horizon
    return {
        "worlds (run.worlds, world.agents, world.size)": slots * slot + run.worlds * area * 8,
        "rollouts (algo.horizon, algo.epochs, run.worlds, world.agents)": (
            horizon * slots * (observation + _SAMPLE_BYTES + 8 * config.algo.epochs)
        ),
        "weights (NPOP, network)": 4 * config.NPOP * weights * copies,
        "processes (run.workers)": _PROCESS_BYTES
        * (1 + run.workers * (config.backend != "inline")),
    }


def _check_memory(config: Config, side: int, place: torch.device) -> None:
    parts = memory_needed(config, side)
    pools = {"memory": (parts, _host_memory())}
    if place.type == "cuda":
        on_gpu = {name: parts.pop(name) for name in list(parts) if name.startswith("rollouts")}
        gpus = 1 if ":" in config.run.device else min(torch.cuda.device_count(), config.run.workers)
        pools["GPU memory"] = on_gpu, gpus * torch.cuda.get_device_properties(place).total_memory
    for name, (needs, size) in pools.items():
        if sum(needs.values()) > size:
            raise InputError(
                f"This run needs about {sum(needs.values()) / _GIB:,.1f} GiB of {name}, and there "
                f"is {size / _GIB:,.1f} GiB. Most of it is for {max(needs, key=needs.__getitem__)}."
            )


def _host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for name in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)
