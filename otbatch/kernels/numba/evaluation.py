"""The engine's calls for the outputs that are computed only when they are read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch
from ..base import Vjp
from . import empty_bins, plans
from .blocks import OUTPUTS, POTENTIALS
from .launch import NO_ENTRIES, Launch, as_array


def evaluate(
    batch: Batch, output: str, f: Tensor, g: Tensor, values: Tensor | None, out: Tensor
) -> Tensor | None:
    if batch.settings.kind == "grid" or not out.numel():
        return None
    launch = Launch.of(batch)
    task = plans.PlanTask(
        output=OUTPUTS.index(output),
        f=as_array(f, np.float64),
        g=as_array(g, np.float64),
        softness_a=launch.softness[0],
        values=NO_ENTRIES[launch.dtype] if values is None else as_array(values, launch.dtype),
        results=out.numpy(),
        declined=np.zeros(len(batch), np.bool_),
    )
    channels = 0 if values is None else values.shape[2]
    arguments = [(task,)] * launch.threads
    launch.run(plans.evaluate_samples, arguments, 1 + channels, stores=False, channels=channels)
    return torch.from_numpy(task.declined)


def opposite_product(batch: Batch, vjp: Vjp) -> tuple[Tensor, np.ndarray]:
    """The gradient in the values of a product, and the samples that it declines."""
    assert vjp.values is not None
    output = "apply_transposed" if vjp.output == "apply" else "apply"
    product = vjp.f.new_empty(vjp.values.shape, dtype=batch.settings.dtype)
    declined = evaluate(batch, output, vjp.f, vjp.g, vjp.cotangents[0], product)
    return product, np.asarray(declined)


def extend(batch: Batch, f: Tensor, g: Tensor) -> Tensor | None:
    if batch.settings.partial:
        return None
    launch, declined = Launch.of(batch), np.zeros(len(batch), np.bool_)
    unused = np.empty((0, 0))
    for side, (own, other) in enumerate(((f, g), (g, f))):
        if not (launch.inputs.a, launch.inputs.b)[side].all():
            known = as_array(other, np.float64)
            extend_side(launch, side, POTENTIALS, known, unused, unused, own.numpy(), declined)
    return torch.from_numpy(declined)


def extend_side(
    launch: Launch,
    side: int,
    output: int,
    other_potential: np.ndarray,
    responses: Any,
    transform: Any,
    results: Any,
    declined: Any,
) -> None:
    """Run the kernel of ``empty_bins`` on the rows (side 0) or on the columns."""
    inputs = launch.transposed() if side else launch.inputs
    other_weights = launch.inputs.a if launch.settings.balanced() else inputs.b
    task = empty_bins.EmptyBinsTask(
        output=output,
        g=other_potential,
        mass_b=other_weights.sum(-1, np.float64),
        softness_a=launch.softness[side],
        responses=responses,
        transform=transform,
        results=results,
        declined=declined,
    )
    empty_rows = inputs._replace(a=(inputs.a == 0).astype(launch.dtype))
    launch.run(empty_bins.extend_samples, [(task,)] * launch.threads, inputs=empty_rows)
