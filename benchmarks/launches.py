"""What a step of the torch engine would cost a GPU: its operator calls and its reads on the host.

Both are the same on every device, so they are counted here on any, beside those of the peers.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import otbatch

from . import contenders, unrolled, workloads
from .contenders import Contender
from .measure import progress
from .race import Outcome, attempts
from .tables import Figure, Row, print_header, print_row
from .workloads import Workload, errors

_READS = {"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::equal", "aten::_unique2"}

_EASY_CALLS, _CALLS, _READS_ALLOWED = 500, 800, 25
_DEARER = 1.5  # the allowance for an unbalanced problem, a divergence or a captured step
_BESIDES_THE_LOOP = 60  # calls of `normalize`, over those of a loop of divisions
_PEER_PAIRS = 2**18  # a peer's setting is found on the first samples, which can only favour it
_PEER_PATIENCE = 5.0  # seconds: a peer that needs a longer step is not pursued


class Counts(NamedTuple):
    calls: int
    reads: int

    def __str__(self) -> str:
        return f"{self.calls} / {self.reads}"


def _is_call(event: Any) -> bool:
    """Whether an operator computes, rather than making a view or an allocation."""
    if event.name == "aten::to":  # which is a view if there is nothing to convert
        return bool(event.cpu_children)
    packet = getattr(torch.ops.aten, event.name.removeprefix("aten::"))
    is_view = any(getattr(packet, name).is_view for name in packet.overloads())
    return not (is_view or "empty" in event.name)


def _is_read(event: Any) -> bool:
    """Indexing by a mask must read how many entries it selects."""
    inner = event.cpu_children if event.name.startswith("aten::index") else []
    return event.name in _READS or any(map(_is_read, inner))


def count(step: Callable[[], Any]) -> Counts:
    """The outermost operators of a step. The profiler does not see ``tolist``."""
    lists = mock.Mock(wraps=Tensor.tolist)
    with (
        mock.patch.object(Tensor, "tolist", lambda tensor: lists(tensor)),
        profile(activities=[ProfilerActivity.CPU]) as trace,
    ):
        step()
    outermost = [
        event
        for event in trace.events()
        if event.name.startswith("aten::")
        and not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
    ]
    return Counts(sum(map(_is_call, outermost)), sum(map(_is_read, outermost)) + lists.call_count)


def _against(counts: Counts, calls: float | None, reads: float = _READS_ALLOWED) -> str | Figure:
    if calls is None:
        return str(counts)
    return Figure(str(counts), calls, counts.calls <= calls and counts.reads <= reads)


def _fewest(field: Iterable[Contender], work: Workload, objective: str) -> str:
    """The counts of the peer's leanest variant, at its loosest setting that is accurate.

    If none is, they are those of the setting with the best gradient, beside its errors.
    """
    part, outcomes = work.head(_PEER_PAIRS // math.prod(work.sizes)), []
    truth = part.truth(objective)
    for contender in field:
        for outcome in attempts(contender, part, truth, probe=False):
            if math.isnan(outcome.loss_error + outcome.gradient_error):
                break
            outcomes.append(outcome)
            if outcome.accurate or outcome.seconds > _PEER_PATIENCE:
                break

    def counts(outcome: Outcome) -> Counts:
        return count(outcome.contender.prepare(part, outcome.setting))

    if accurate := [outcome for outcome in outcomes if outcome.accurate]:
        return str(min(map(counts, accurate)))
    if not outcomes:
        return "-"
    best = min(outcomes, key=lambda outcome: outcome.gradient_error)
    return f"{counts(best)} (errors {best.loss_error:.0e}, {best.gradient_error:.0e})"


def _captured(step: Callable[..., Any], n_iter: int) -> Counts:
    return count(functools.partial(step, n_iter=n_iter, tol=0, check="ignore"))


def _loss_row(work: Workload, objective: str, target: int | None) -> Row:
    step = functools.partial(work.solve, objective, engine="torch")
    n_iter = int(otbatch.solve(*work.inputs(work.leaf), reg=work.reg, engine="torch").n_iter.max())
    truth = work.truth(objective)
    results = step(), step(n_iter=n_iter, tol=0, check="ignore")
    loss_error, gradient_error = map(
        max, zip(*(errors(own, truth) for own in results), strict=True)
    )
    pot = contenders.pot_batch(objective, work) if contenders.installed("ot") else ()
    return [
        work.name,
        objective,
        _against(count(step), target),
        _against(_captured(step, n_iter), target and _DEARER * target, reads=0),
        f"{loss_error:.0e}, {gradient_error:.0e}",
        _fewest(pot, work, objective),
        _fewest(contenders.geomloss(objective, work), work, objective),
    ]


def _losses(device: torch.device) -> None:
    header = [
        "Workload",
        "Loss",
        "otbatch",
        "Captured",
        "Its errors",
        "`ot.solve_batch`",
        "GeomLoss",
    ]
    print_header("Operator calls / host reads, beside the peers", header)
    targets = {"digits": _EASY_CALLS, "sets": _EASY_CALLS, "colours": _CALLS, "64d": _CALLS}
    for name, target in (*targets.items(), ("sharp", None), ("oblong", None)):
        work = workloads.WORKLOADS[name]().to(device)
        for objective in ("linear", "regularized"):
            progress(f"-- launches: {work.name}, {objective}")
            print_row(_loss_row(work, objective, target))


def _at_ratio(work: Workload, name: str, ratio: float) -> Workload:
    """With a ``reg`` that is the widest range of a sample's costs over this ratio."""
    cost, _, _ = work.dense_inputs(work.leaf)
    widest = float((cost.amax((1, 2)) - cost.amin((1, 2))).max())
    return Workload(name, work.kind, widest / ratio, work.leaf, work.other)


def _harder_problems(device: torch.device) -> Iterator[Workload]:
    """At ``range(C) / reg = 200``, where small plans are near a permutation."""
    yield _at_ratio(workloads.digits().to(device), "digits", 200)
    yield _at_ratio(workloads.sets().to(device), "sets", 200)
    yield _at_ratio(workloads.sets(batch=16, n=256, m=256).to(device), "sets of 256", 200)
    yield _at_ratio(workloads.colours().to(device), "colours", 200)
    yield _at_ratio(workloads.colours(batch=256, n=16, m=16).to(device), "clouds of 16", 200)
    yield _at_ratio(workloads.embeddings().to(device), "64-D clouds", 200)


def _variants(device: torch.device) -> None:
    header = ["Workload", "`linear`", "Unbalanced `regularized`", "Divergence"]
    print_header("Operator calls / host reads at a ratio of 200", header)
    dearer = _DEARER * _CALLS, _DEARER * _READS_ALLOWED
    for work in _harder_problems(device):
        solve = functools.partial(work.solve, engine="torch")

        def divergence(leaf: Tensor, work: Workload = work) -> Tensor:
            return otbatch.divergence(*work.inputs(leaf), reg=work.reg, engine="torch")

        row = [
            work.name,
            _against(count(functools.partial(solve, "linear")), _CALLS),
            _against(count(functools.partial(solve, "regularized", unbalanced=1.0)), *dearer),
        ]
        has_points = work.kind != "costs"
        debiased = functools.partial(work.step, divergence)
        print_row([*row, _against(count(debiased), *dearer) if has_points else "-"])


def _normalize(device: torch.device) -> None:
    header = ["Iterations", "`normalize`", "A loop of divisions"]
    print_header("Operator calls / host reads of `normalize`", header)
    for iterations in (3, 5, 10, 20):
        use = unrolled.USES[0]._replace(iterations=iterations)
        scores = unrolled.scores_for(use, device)
        ours, by_hand = (
            count(functools.partial(unrolled.step, loop, use, scores, torch.ones_like(scores)))
            for loop in (unrolled.with_engine("torch"), unrolled.by_division)
        )
        target = by_hand.calls + _BESIDES_THE_LOOP
        print_row([str(iterations), _against(ours, target, reads=0), str(by_hand)])


def run(device: torch.device) -> None:
    _losses(device)
    _variants(device)
    _normalize(device)
