"""Exporting a trained member, to run without Forge."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.api.arguments import OwnCode, output_ending_in, spare_inputs
from forge.core.extras import require
from forge.core.files import PathLike, publish
from forge.core.settings import to_number

if TYPE_CHECKING:
    from forge.trinity.exporting.standalone import StandalonePolicy

logger = logging.getLogger(__name__)


def export(
    run: PathLike,
    member: int | None = None,
    *,
    out: PathLike | None = None,
    best: bool = False,
    agent: Any = None,
    network: OwnCode = None,
    algo: OwnCode = None,
    network_only: bool = False,
) -> StandalonePolicy:
    """Return one trained policy as an `nn.Module` that takes the likeliest actions.

    The module includes the observation normaliser, the action mask, the scaling of actions and any
    recurrent state. The other arguments are as for `load_policy`.

    Args:
        out: An `.onnx` or a `.pt2` file to write the module to. It runs without Forge.
        agent: The name of the agent to export for, if agents have different spaces or teams.
    """
    from forge.blade.adapters import normalising
    from forge.trinity.checkpoints import saved_policy
    from forge.trinity.exporting import files, standalone

    member = None if member is None else to_number("member", member, int)
    file = None if out is None else output_ending_in(out, ".onnx", ".pt2")
    if onnx := file is not None and file.path.suffix.lower() == ".onnx":
        require("onnx", "Writing ONNX", "onnx", "onnxscript", "onnxruntime")
    if file:
        spare_inputs(file, [run])
    saved = saved_policy.read(Path(run).expanduser(), best)
    if not network_only:
        remedy = "To export the network without it, give --network-only (network_only=True)."
        saved.check_acts_without_sword(run, remedy)
    code = {"network": network, "algo": algo}
    policy = standalone.StandalonePolicy(saved.one(member, agent), code, agent)
    if file:
        publish(file.path, files.as_onnx(policy) if onnx else files.as_pt2(policy))
        if normalising.of_observations(policy.wrapper_statistics):
            logger.warning(
                "The file takes observations as the NormalizeObservation wrapper gave them in "
                "training. Its mean and variance are in forge.export(...).wrapper_statistics."
            )
    return policy
