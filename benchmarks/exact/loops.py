"""``assign`` and ``emd2`` against a loop over the faster of SciPy and POT.

The loops get float64 arrays, without padding, that were made beforehand.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import otbatch

from .. import workloads
from ..cliffs import Comparison
from ..measure import timed

_NO_LIMIT = 10**9  # on POT's iterations


class Job(NamedTuple):
    label: str
    cost: Tensor
    target: float | None = None
    b: Tensor | None = None
    a: Tensor | None = None


def _distances(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y).square()


def _ragged() -> tuple[Tensor, Tensor]:
    """A detector's costs, and the mask of its targets."""
    is_target = torch.arange(30) < torch.linspace(1, 30, 16).round()[:, None]
    return workloads.sets("ragged", 16, 100, 30).leaf, is_target


def _matchings() -> Iterator[Job]:
    yield Job("1024 costs of 32 x 32", workloads.sets().leaf, 1 / 2)
    colours = workloads.colours()
    yield Job("32 pairs of 256 colours", _distances(colours.leaf, colours.other), 1 / 5)
    for points, target in ((128, 1.0), (512, 1 / 5), (2048, 1 / 5)):
        for dimension, shift in ((2, 0), (2, 2), (32, 0)):
            x, y = torch.randn(2, 1, points, dimension)
            label = f"{points} points in {dimension}-D" + (", shifted" if shift else "")
            yield Job(label, _distances(x, y + shift), target)
    x, y = torch.randn(1, 1500, 2), torch.rand(1, 2048, 2)
    yield Job("1500 x 2048 points", _distances(x, y))
    yield Job("2048 x 2048 integers below 100", torch.randint(100, (1, 2048, 2048)).float())
    cost, is_target = _ragged()
    yield Job("16 costs of 100 x up to 30", cost, 1.0, is_target)


def _transports() -> Iterator[Job]:
    for work, target in ((workloads.digits(), 1 / 4), (workloads.images().head(8), None)):
        label, cost, b = f"{len(work)} pairs of {work.name}", work.pixel_cost, work.other
        yield Job(label, cost, target, b, b.roll(1, 0))
        yield Job(f"{label}, one side dense", cost, target, b, work.leaf.softmax(-1))
    for n, m in ((128, 128), (20000, 16), (2048, 2048)):
        x, y = torch.randn(n, 2), torch.rand(m, 2)
        a, b = torch.rand(1, n).softmax(-1), torch.rand(1, m).softmax(-1)
        yield Job(f"{n} x {m} weighted points", _distances(x, y), None, b, a)
    yield Job("the same at cityblock distances", torch.cdist(x, y, 1), None, b, a)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.double().contiguous().numpy()


def _assignment(job: Job, device: torch.device) -> Comparison:
    import ot
    from scipy.optimize import linear_sum_assignment

    widths = [None] * len(job.cost) if job.b is None else job.b.sum(-1).tolist()
    arrays = [_array(cost[:, :width]) for cost, width in zip(job.cost, widths, strict=True)]
    cost, mask = job.cost.to(device), None if job.b is None else job.b.to(device)
    loops: dict[str, Callable[[], list]] = {
        "SciPy": lambda: [linear_sum_assignment(array) for array in arrays]
    }
    if cost.shape[1] == cost.shape[2]:
        uniform = np.ones(cost.shape[1])
        loops["POT"] = lambda: [ot.emd(uniform, uniform, array, _NO_LIMIT) for array in arrays]
    runs = {name: timed(loop) for name, loop in loops.items()}

    partners = otbatch.assign(cost, None, mask).cpu().numpy()
    for array, own, pairs in zip(arrays, partners, runs["SciPy"][1], strict=True):
        np.testing.assert_allclose(array[own >= 0, own[own >= 0]].sum(), array[pairs].sum(), 1e-12)
    name = min(runs, key=lambda name: runs[name][0])
    label = f"`assign` over {name}, {job.label}"
    return Comparison(label, lambda: otbatch.assign(cost, None, mask), loops[name], job.target)


def _detection(device: torch.device) -> Comparison:
    from scipy.optimize import linear_sum_assignment

    cost, is_target = (t.to(device) for t in _ragged())
    widths = is_target.sum(-1).tolist()

    def loop() -> list[list[Tensor]]:
        samples = zip(cost.cpu(), widths, strict=True)
        pairs = [linear_sum_assignment(own[:, :width]) for own, width in samples]
        return [[torch.as_tensor(indices) for indices in own] for own in pairs]

    label = "The same, over SciPy on tensors"
    return Comparison(label, lambda: otbatch.assign(cost, None, is_target), loop, 1.0)


def _transport(job: Job, device: torch.device) -> Comparison:
    import ot

    tensors = [t.to(device) for t in (job.a, job.b, job.cost)]
    rows, columns, cost = map(_array, (job.a, job.b, job.cost))

    def loop() -> list[float]:
        return [
            ot.emd2(a, b, cost, numItermax=_NO_LIMIT) for a, b in zip(rows, columns, strict=True)
        ]

    np.testing.assert_allclose(otbatch.emd2(*tensors).cpu(), loop(), 1e-6)
    return Comparison(
        f"`emd2` over POT, {job.label}", lambda: otbatch.emd2(*tensors), loop, job.target
    )


def comparisons(device: torch.device) -> Iterator[Comparison]:
    yield from (_assignment(job, device) for job in _matchings())
    yield _detection(device)
    yield from (_transport(job, device) for job in _transports())
