"""Small training steps, in which the time is mostly Python's and not the kernels'."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import otbatch

from . import contenders, race, workloads
from .measure import best_in_rounds, progress
from .tables import Row, against, print_table

BATCHES = (1, 8, 32, 256)

_ROUNDS, _TURN = 6, 0.08  # of the timing, and the seconds that each step gets in one
_MATRICES_PER_SAMPLE = 8  # of `normalize`
_POINTS = 32

# At a batch of 8, the most times `cross_entropy` or `softmax`.
_OVER_TORCH = {"SinkhornLoss": 4.6, "vmap(sinkhorn2)": 7.5, "divergence": 8.0, "normalize": 5.0}
# At a batch of 1, the least that a peer takes over otbatch.
_OVER_PEERS = {"OTT": 1, "ot.sinkhorn2": 20, "GeomLoss": 4}


def _step(function: Callable[[Tensor], Tensor], leaf: Tensor) -> Callable[[], Any]:
    leaf = leaf.detach().requires_grad_()
    cotangent = torch.randn_like(function(leaf))
    return lambda: torch.autograd.grad(function(leaf), leaf, cotangent)


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.0f}"


def torch_steps(work: workloads.Workload) -> dict[str, Callable[[], Any]]:
    """otbatch's calls at their defaults, and the two of torch that they are measured against."""
    cost, target, reg = work.pixel_cost, work.other, work.reg
    loss = otbatch.SinkhornLoss(cost, reg, from_logits=True)
    divergence = otbatch.SinkhornLoss(cost, reg, from_logits=True, objective="divergence")
    mapped = torch.func.vmap(otbatch.sinkhorn2, (0, 0, None, None))
    scores = torch.randn(_MATRICES_PER_SAMPLE * len(work), 4, 4, device=cost.device)
    return {
        "cross_entropy": _step(lambda logits: cross_entropy(logits, target), work.leaf),
        "SinkhornLoss": _step(lambda logits: loss(logits, target), work.leaf),
        "vmap(sinkhorn2)": _step(
            lambda logits: mapped(logits.softmax(-1), target, cost, reg).mean(), work.leaf
        ),
        "divergence": _step(lambda logits: divergence(logits, target), work.leaf),
        "softmax": _step(lambda scores: scores.softmax(-1), scores),
        "normalize": _step(otbatch.normalize, scores),
    }


def _against_torch(work: workloads.Workload) -> Row:
    steps = torch_steps(work)
    times = dict(zip(steps, best_in_rounds([*steps.values()], _ROUNDS, _TURN), strict=True))
    row: list[Any] = [
        str(len(work)),
        *map(_microseconds, (times["cross_entropy"], times["softmax"])),
    ]
    for name, target in _OVER_TORCH.items():
        baseline = times["softmax" if name == "normalize" else "cross_entropy"]
        row.append(against(times[name] / baseline, target if len(work) == 8 else None, True))
    return row


def _over(name: str, batch: int, theirs: Callable[[], Any], ours: Callable[[], Any]) -> Any:
    """The peer's time over otbatch's."""
    their_time, our_time = best_in_rounds([theirs, ours], _ROUNDS, _TURN)
    return against(their_time / our_time, _OVER_PEERS.get(name) if batch == 1 else None)


def _over_batched_peers(work: workloads.Workload) -> list[Any]:
    """At equal accuracy, as in the race."""
    truth = work.truth("linear")

    def best_step(variants: Any) -> Callable[[], Any] | None:
        best = race.fastest(variants, work, truth, race.LONGEST)
        return best and best.contender.prepare(work, best.setting)

    ours = best_step([contenders.ours("linear", "auto")])
    peers = {"OTT": contenders.ott, "ot.solve_batch": contenders.pot_batch}
    steps = {name: best_step(variants("linear", work)) for name, variants in peers.items()}
    return [_over(name, len(work), step, ours) if step else "-" for name, step in steps.items()]


def _over_pot(work: workloads.Workload) -> Any:
    """Both have the same ``stopThr``. POT's loop is timed on the first samples, and scaled up."""
    import ot

    def losses(function: Any, logits: Tensor, target: Tensor) -> Tensor:
        return function(logits.softmax(-1), target, work.pixel_cost, work.reg, stopThr=1e-4)

    def loop(logits: Tensor) -> Tensor:
        pairs = zip(logits, work.other, strict=False)
        return torch.stack([losses(ot.sinkhorn2, *pair) for pair in pairs])

    first = work.leaf[:8]
    ours = functools.partial(losses, otbatch.sinkhorn2, target=work.other.squeeze(0))
    steps = [_step(loop, first), _step(ours, work.leaf.squeeze(0))]
    their_time, our_time = best_in_rounds(steps, _ROUNDS, _TURN)
    ratio = their_time * len(work) / len(first) / our_time
    return against(ratio, _OVER_PEERS["ot.sinkhorn2"] if len(work) == 1 else None)


def _over_geomloss(batch: int, device: torch.device) -> Any:
    """Both at their defaults."""
    if not contenders.installed("geomloss"):
        return "-"
    import geomloss

    x, y = (torch.rand(batch, _POINTS, 3, device=device).squeeze(0) for _ in range(2))
    losses = geomloss.SamplesLoss(), otbatch.SamplesLoss()
    return _over("GeomLoss", batch, *(_step(lambda x, f=f: f(x, y), x) for f in losses))


def run(device: torch.device) -> None:
    progress("-- steps")
    torch.manual_seed(0)
    works = [workloads.digits(batch).to(device) for batch in BATCHES]
    header = ["Batch", "`cross_entropy`, µs", "`softmax`, µs", *map("`{}`".format, _OVER_TORCH)]
    print_table("Small steps over torch's own", header, [_against_torch(work) for work in works])
    if not contenders.installed("ot"):
        return
    rows = [
        [str(len(w)), _over_pot(w), *_over_batched_peers(w), _over_geomloss(len(w), device)]
        for w in works
    ]
    header = ["Batch", "`ot.sinkhorn2`", "OTT", "`ot.solve_batch`", "GeomLoss"]
    print_table("The peers' small steps over otbatch's", header, rows)
