"""Float32 GPU kernels. This module is a ``kernels.base.Engine``.

A balanced problem of up to 1024 columns is solved by one program from start to end, so a batch
takes one launch forward and one backward. Large squared-Euclidean clouds get a fused pass under the
torch engine's loop.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ...algorithm.batch import Batch, Targets
from ...algorithm.derivatives import LOSSES, Gradients, Needs
from ...algorithm.schedule import loss_tolerance, stage_patience, trial_patience
from ...core.precision import TIGHTEST_TOL
from ...core.problem import Result, Settings
from ...costs.base import Passes, working_set
from ..base import SYSTEM_ACCURACY, Attempt, Output, PulledBack, lacks_potentials
from .backward import pull_back_samples, solve_systems
from .forward import solve_samples
from .inputs import Inputs, parts, strided
from .jit import launch
from .streamed import reduce_pairs
from .tiles import WIDEST, sample_tile, streamed_tile

_KINDS = ("dense", "grid", "sqeuclidean", "euclidean", "cityblock", "cosine")

_MOST_PAIRS = 2**21  # of a sample: an estimate of where torch, on the whole GPU, overtakes it
# Where nothing may be read, a declined sample cannot be handed on, and stays NaN. That is part of
# the contract only for dense costs with this many rows and columns at most.
_LARGEST_UNREAD = 128
_UNINTERRUPTED = 2**34  # pairs visited by one program, which Ctrl-C cannot stop: meant as a second
_MOST_SWEEPS = 10**5  # the same for a small sample, whose sweep takes microseconds whatever it is


def passes(settings: Settings) -> Passes:
    return Passes({torch.float32: _reduce} if settings.kind in ("sqeuclidean", "cosine") else {})


def _reduce(
    x: Tensor,
    y: Tensor,
    metric: str,
    scale: Tensor,
    h: Tensor,
    values: Tensor,
    rows: Tensor,
    columns: Tensor,
    power: int,
) -> tuple[Tensor, Tensor]:
    samples, n, d = x.shape
    _, channels, m = values.shape
    peak, sums = x.new_empty(samples, n), x.new_empty(samples, channels, n)
    tile = streamed_tile(channels)
    launch(
        reduce_pairs,
        (samples * triton.cdiv(n, tile["ROWS"]), triton.cdiv(channels, tile["CHANNELS"])),
        x.device,
        x=x.mT.contiguous(),
        y=y.mT.contiguous(),
        scales=scale.contiguous(),
        h=h.contiguous(),
        values=values.contiguous(),
        row_parts=rows.contiguous(),
        column_parts=columns.contiguous(),
        out_peak=peak,
        out_sums=sums,
        n=n,
        m=m,
        d=d,
        k=channels,
        POWER=power,
        **tile,
    )
    return peak, sums


def capacity(batch: Batch) -> int:
    settings, n, m = batch.settings, batch.a.shape[1], batch.b.shape[1]
    if batch.may_route():
        fits = m <= WIDEST and batch.pairs <= min(_MOST_PAIRS, working_set(batch.a))
    else:
        fits = settings.kind == "dense" and max(n, m) <= _LARGEST_UNREAD
    suits = settings.kind in _KINDS and settings.dtype == torch.float32 and settings.balanced()
    return (
        min(_MOST_SWEEPS, _UNINTERRUPTED // batch.pairs)
        if fits and suits and not settings.unroll
        else 0
    )


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


def solve(batch: Batch, init: Tensor | None, budget: int) -> Attempt:
    attempts = [
        _solve(part, None if init is None else init[samples], budget)
        for samples, part in parts(batch, matrices=0)
    ]
    results, declined = zip(*attempts, strict=True)
    return Attempt(Result(*map(_joined, zip(*results, strict=True))), _joined(declined))


def _solve(batch: Batch, init: Tensor | None, budget: int) -> Attempt:
    settings, samples, inputs = batch.settings, len(batch), Inputs(batch)
    result = Result(
        f=batch.a.new_empty(batch.a.shape, dtype=torch.float64),
        g=batch.a.new_empty(batch.b.shape, dtype=torch.float64),
        linear=batch.a.new_empty(samples, dtype=torch.float64),
        regularized=batch.a.new_empty(samples, dtype=torch.float64),
        error=batch.a.new_empty(samples, dtype=torch.float64),
        n_iter=batch.a.new_empty(samples, dtype=torch.int32),
        status=batch.a.new_empty(samples, dtype=torch.int32),
        is_tuned=batch.a.new_empty(samples, dtype=torch.bool),
    )
    declined = torch.empty_like(result.is_tuned)
    launch(
        solve_samples,
        (samples,),
        batch.a.device,
        **inputs.arguments(),
        cost_rounding=inputs.cost_rounding,
        inits=result.g if init is None else init.contiguous(),  # unread without has_init
        has_init=int(init is not None),
        results=result,
        declined=declined,
        budget=budget,
        patience=min(budget, stage_patience(settings.n_iter)),
        trial_patience=min(budget, trial_patience(settings.n_iter)),
        tol=float(settings.tol),
        trial_tol=settings.trial_tol(),
        loss_tol=loss_tolerance(settings.tol),
        mass_rtol=settings.mass_rtol,
        symmetric=int(settings.symmetric()),
        **sample_tile(batch.a.shape[1], batch.b.shape[1]),
    )
    return Attempt(result, declined)


def evaluate(
    batch: Batch, field: str, f: Tensor, g: Tensor, values: Tensor | None, out: Tensor
) -> None:
    """It has no kernel for this."""


def normalize(batch: Batch, field: str, out: Tensor) -> None:
    """As ``evaluate``."""


def extend(batch: Batch, f: Tensor, g: Tensor) -> None:
    """As ``evaluate``."""


def solve_system(batch: Batch, g: Tensor, right: Tensor, accuracy: float) -> Tensor:
    solutions = g.new_empty(g.shape)
    for samples, part in parts(batch, matrices=0):
        launch(
            solve_systems,
            (len(part),),
            g.device,
            **Inputs(part).arguments(),
            potentials_g=g[samples].contiguous(),
            rights=right[samples].contiguous(),
            solutions=solutions[samples],
            budget=_adjoint_budget(batch),
            tol=max(accuracy, SYSTEM_ACCURACY[torch.float32]),
            **sample_tile(batch.a.shape[1], batch.b.shape[1]),
        )
    return solutions


def _adjoint_budget(batch: Batch) -> int:
    return min(batch.settings.n_iter, capacity(batch))


def pull_back(batch: Batch, output: Output, needs: Needs, targets: Targets) -> PulledBack | None:
    can_find_empty_bins = batch.may_route() or not (needs.a or needs.b)
    if output.field not in LOSSES or needs.reg or not can_find_empty_bins:
        return None
    in_place = batch.settings.kind == "dense" and (targets[0] is None or targets[0].is_whole)
    f, g, (seed,), of_linear = output.f, output.g, output.seeds, output.field == "linear"
    pieces = []
    for samples, part in parts(batch, matrices=0 if in_place else 1):
        own = [target and target.select(samples) for target in targets]
        pieces.append(_pull_back(part, f[samples], g[samples], seed[samples], of_linear, own))
    in_a, in_b, residual, declined = map(_joined, zip(*pieces, strict=True))
    gradients = Gradients(a=in_a if needs.a else None, b=in_b if needs.b else None)
    return PulledBack(gradients, residual, declined, lacks_potentials(output, needs))


def _pull_back(
    batch: Batch, f: Tensor, g: Tensor, seed: Tensor, of_linear: bool, targets: Targets
) -> tuple[Tensor, ...]:
    """The gradients in ``a`` and ``b``, the residuals, and the declined samples."""
    settings, inputs, seeds = batch.settings, Inputs(batch), strided(seed)
    in_a = f.new_empty(f.shape, dtype=torch.float32)
    in_b = g.new_empty(g.shape, dtype=torch.float32)
    residual = f.new_empty(len(batch))
    declined = f.new_empty(len(batch), dtype=torch.bool)
    wants_cost = any(targets)
    in_costs = inputs.new_cost_gradient(targets) if wants_cost else in_a  # which is then unused
    launch(
        pull_back_samples,
        (len(batch),),
        f.device,
        **inputs.arguments(),
        potentials_f=f.contiguous(),
        potentials_g=g.contiguous(),
        seeds=seeds.tensor,
        seed_stride=seeds.stride,
        in_costs=in_costs,
        wants_cost=int(wants_cost),
        in_a=in_a,
        in_b=in_b,
        residuals=residual,
        declined=declined,
        budget=_adjoint_budget(batch),
        tol=max(settings.tol, TIGHTEST_TOL[torch.float32]),
        must_converge=int(settings.tol > 0),
        of_linear=int(of_linear),
        **sample_tile(f.shape[1], g.shape[1]),
    )
    if wants_cost:
        inputs.pull_back(in_costs, targets)
    return in_a, in_b, residual, declined
