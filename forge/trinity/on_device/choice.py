"""Whether a run's worlds play on its device, and why not, if they were meant to."""

import logging

import torch

from forge.blade.compiled.source import CompiledSource
from forge.core.cuda.compiler import check_toolkit
from forge.core.extras import require
from forge.core.overrides import overridden
from forge.trinity.config import Config
from forge.trinity.config.training import SURVIVAL
from forge.trinity.task import Spec, Task

logger = logging.getLogger(__name__)

# No tick calls these.
_HARMLESS = {"recvUpdate", "sendUpdate", "state_dict", "load_state_dict", "assign"}
_SEATING = "assign", "member_for", "welcome"


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def is_wanted(spec: Spec, config: Config, device: torch.device) -> bool:
    """Whether to try the GPU. Held-out worlds are few, so they are quicker on the CPU."""
    return (config.world.on_device or spec.info.on_device) and is_gpu(device) and not config.TEST


def plays_on_device(spec: Task, config: Config, device: torch.device, *classes: type) -> bool:
    """Whether the worlds play on the GPU. `classes` are the run's God and Sword."""
    return is_wanted(spec, config, device) and not _obstacles(spec, config, classes)


def check(spec: Task, config: Config, device: torch.device, *classes: type) -> None:
    """Raise if a package is missing, or warn of what keeps the worlds on the CPU."""
    if not is_wanted(spec, config, device):
        return
    if obstacles := _obstacles(spec, config, classes):
        logger.warning(
            "The worlds play on the CPU, as %s. So every tick crosses to the GPU and back, and "
            "waits for it: a worker is no faster than the one core that plays its worlds.",
            " and ".join(obstacles),
        )
    else:
        require("gpu", "A world on the GPU", "numba_cuda")
        check_toolkit()


def _obstacles(spec: Task, config: Config, classes: tuple[type, ...]) -> list[str]:
    found = []
    if isinstance(source := spec.source, CompiledSource):
        if not config.env.species and (reason := source.why_not_on_gpu(spec.spaces)):
            found.append(reason)
        if config.code.assign or (spec.info.episodic and overridden(classes[0], *_SEATING)):
            found.append("your own code gives each episode's agents their members")
    elif not (spec.info.on_device or config.env.id.lower() == SURVIVAL):
        found.append(f"{config.env.id} is written for the CPU")
    if config.opponents.share:
        found.append("opponents (opponents.share) act on the host")
    if config.env.species:
        found.append("species are seated on the host")
    if config.shaping.is_set:
        found.append("the section shaping is worked out on the host")
    if spec.shares_critics:
        found.append("a search stores its episodes for the critics from the host")
    if spec.global_state:
        found.append("the central critic's state is read on the host")
    if methods := [name for kind in classes for name in _host_methods(kind)]:
        found.append(f"{', '.join(methods)} may need the host (its class sets no on_device = True)")
    return found


def _host_methods(kind: type) -> list[str]:
    """Return the methods that are overridden by classes that do not set `on_device`."""
    ready = [own for own in kind.__mro__ if vars(own).get("on_device")]
    return [
        f"{own.__name__}.{name}"
        for own in kind.__mro__
        if own not in ready
        for name in vars(own)
        if name not in _HARMLESS and name[:2] != "__" and callable(getattr(ready[-1], name, None))
    ]
