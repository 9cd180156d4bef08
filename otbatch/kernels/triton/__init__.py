"""Float32 GPU kernels. This module is a ``kernels.base.Engine``.

A problem of up to 1024 columns is solved by one program from start to end, so a batch takes one
launch forward and one backward. Under ``unroll`` a program holds whole samples, up to 128 x 128.
Large squared-Euclidean clouds get a fused pass under the torch engine's loop.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from ...algorithm import looseness
from ...algorithm.batch import Batch, Targets
from ...algorithm.derivatives import LOSSES, MATRICES, Gradients, Needs
from ...algorithm.marginals import marginals
from ...algorithm.schedule import loss_tolerance, stage_patience, trial_patience
from ...core.memory import working_set
from ...core.precision import LEAST_FLOAT32_SPREAD, TIGHTEST_TOL, divide
from ...core.problem import Optimum, Result, Settings
from ...costs.base import Passes
from ..base import Attempt, PulledBack, Vjp, lacks_potentials
from . import jit, unrolled
from .backward import pull_back_samples
from .forward import solve_samples
from .inputs import MATRIX_KINDS, Inputs, parts, strided
from .streamed import reduce_pairs
from .tiles import WIDEST, sample_tile, streamed_tile

_KINDS = (*MATRIX_KINDS, "grid", "sqeuclidean", "euclidean", "cityblock", "cosine")

_MOST_PAIRS = 2**21  # of a sample: an estimate of where torch, on the whole GPU, overtakes it
# Where nothing may be read, a declined sample cannot be handed on, and stays NaN. That is part of
# the contract only for dense costs with this many rows and columns at most.
_LARGEST_UNREAD = 128
_LARGEST_RHO = 1e30  # the kernels get 1 / rho in float32
_UNINTERRUPTED = 2**34  # pairs visited by one program, which Ctrl-C cannot stop: meant as a second
_MOST_ITERATIONS = (
    10**5
)  # the same for a small sample, whose iteration takes microseconds whatever it is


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
    jit.launch(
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
    may_decline = batch.may_route()
    kinds = _KINDS if may_decline else MATRIX_KINDS
    if settings.kind not in kinds or settings.dtype != torch.float32:
        return 0
    if settings.unroll:
        return settings.n_iter if unrolled.suits(batch) else 0
    if may_decline:
        fits = m <= WIDEST and batch.pairs <= min(_MOST_PAIRS, working_set(batch.a))
    else:
        fits = settings.balanced() and max(n, m) <= _LARGEST_UNREAD
    soft = [marginal for marginal in marginals(settings) if not marginal.is_hard]
    holds_rhos = all(1 / _LARGEST_RHO < marginal.softness < _LARGEST_RHO for marginal in soft)
    return min(_MOST_ITERATIONS, _UNINTERRUPTED // batch.pairs) if fits and holds_rhos else 0


def _marginal_arguments(settings: Settings) -> dict[str, Any]:
    rows, columns = marginals(settings)
    is_soft = not settings.balanced()
    return {"softness_a": rows.softness, "softness_b": columns.softness, "SOFT": is_soft}


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


def solve(batch: Batch, init: Tensor | None, budget: int) -> Attempt:
    attempts = [
        _solve(part, None if init is None else init[samples], budget)
        for samples, part in parts(batch)
    ]
    results, declined = zip(*attempts, strict=True)
    return Attempt(Result(*map(_joined, zip(*results, strict=True))), _joined(declined))


def _solve(batch: Batch, init: Tensor | None, budget: int) -> Attempt:
    settings, samples = batch.settings, len(batch)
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
    if settings.unroll:
        unrolled.solve(batch, result, declined)
        return Attempt(result, declined)
    inputs = Inputs(batch)
    jit.launch(
        solve_samples,
        (samples,),
        batch.a.device,
        **inputs.arguments(),
        largest_shift=inputs.largest_shift,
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
        least_spread=LEAST_FLOAT32_SPREAD if batch.may_route() else 0.0,
        symmetric=int(settings.symmetric()),
        **_marginal_arguments(settings),
        **sample_tile(batch.a.shape[1], batch.b.shape[1]),
    )
    return Attempt(result, declined)


def evaluate(
    batch: Batch, output: str, f: Tensor, g: Tensor, values: Tensor | None, out: Tensor
) -> None:
    """It has no kernel for this."""


def normalize(batch: Batch, output: str, out: Tensor) -> Tensor:
    for samples, part in parts(batch):
        unrolled.normalize(part, output, out[samples])
    return out.new_zeros(len(batch), dtype=torch.bool)


def unpadded(batch: Batch) -> None:
    """Torch's two reductions serve."""


def extend(batch: Batch, f: Tensor, g: Tensor) -> None:
    """As ``evaluate``."""


def find_loose(batch: Batch, optimum: Optimum, output: str) -> None:
    """As ``evaluate``."""


def _adjoint_budget(batch: Batch) -> int:
    return min(batch.settings.n_iter, capacity(batch))


def pull_back(batch: Batch, vjp: Vjp, needs: Needs, targets: Targets) -> PulledBack | None:
    needs_weights = needs.a or needs.b
    if needs_weights and not batch.may_route():  # the empty bins could not be found
        return None
    is_in_place = batch.settings.kind in MATRIX_KINDS and (not targets[0] or targets[0].is_whole)
    room = 0 if is_in_place else batch.pairs
    if batch.settings.unroll:
        return _pull_back_unrolled(batch, vjp, needs, targets, room)
    if vjp.output not in LOSSES or needs.reg:
        return None
    if batch.settings.balanced():
        return _pull_back_loss(batch, vjp, needs, targets, room)
    if not any(targets) or (needs_weights and vjp.output == "linear"):
        return None
    return _pull_back_unbalanced(batch, vjp, needs, targets, room)


def _in_parts(
    pull: Callable[[Batch, Vjp, Targets], tuple[Tensor, ...]],
    batch: Batch,
    vjp: Vjp,
    targets: Targets,
    room: int,
) -> list[Tensor]:
    """Call ``pull`` on parts that hold ``room`` more numbers a sample, and join its results."""
    pieces = [
        pull(part, vjp.select(samples), [target and target.select(samples) for target in targets])
        for samples, part in parts(batch, room)
    ]
    return [_joined(results) for results in zip(*pieces, strict=True)]


def _pull_back_unrolled(
    batch: Batch, vjp: Vjp, needs: Needs, targets: Targets, room: int
) -> PulledBack | None:
    fields = MATRICES + LOSSES if batch.may_route() else MATRICES  # a loss may be declined
    if vjp.output not in fields or vjp.start is not None:
        return None
    room += unrolled.tape_size(batch)
    in_a, in_b, in_reg, declined = _in_parts(unrolled.pull_back, batch, vjp, targets, room)
    incomplete = None
    if needs.a or needs.b:
        incomplete = ((batch.a == 0).any(-1) & needs.a) | ((batch.b == 0).any(-1) & needs.b)
    gradients = Gradients(a=in_a, b=in_b, reg=in_reg)
    return PulledBack(gradients, torch.zeros_like(in_reg), declined, incomplete)


def _pull_back_loss(
    batch: Batch, vjp: Vjp, needs: Needs, targets: Targets, room: int
) -> PulledBack:
    is_sensitive = looseness.is_sensitive(batch.settings, vjp.output, needs)
    pull = functools.partial(_pull_back, tol=_system_tolerance(batch.settings, is_sensitive))
    in_a, in_b, residual, declined = _in_parts(pull, batch, vjp, targets, room)
    gradients = Gradients(a=in_a if needs.a else None, b=in_b if needs.b else None)
    incomplete = lacks_potentials(vjp, needs)
    if is_sensitive:
        is_loose, system_tol = looseness.check(batch, vjp.f, vjp.g, vjp.output)
        if vjp.output == "linear":
            is_loose |= system_tol < _system_tolerance(batch.settings, is_sensitive)
        incomplete = is_loose if incomplete is None else incomplete | is_loose
    return PulledBack(gradients, residual, declined, incomplete)


def _pull_back_unbalanced(
    batch: Batch, vjp: Vjp, needs: Needs, targets: Targets, room: int
) -> PulledBack:
    """The kernel gives the gradient in the cost. The slopes of ``regularized`` need no kernel."""
    rows, _ = marginals(batch.settings)
    row_sums = rows.sums(batch.settings.widen(batch.a), vjp.f)
    moved = row_sums.sum(-1)
    g = vjp.g.where(vjp.is_tuned[:, None], math.inf)  # the kernel then skips the others
    at_unit_mass = replace(batch, a=divide(row_sums, moved[:, None]))
    own = vjp._replace(g=g, cotangents=[vjp.cotangents[0] * moved])
    pull = functools.partial(_pull_back, tol=_system_tolerance(batch.settings, is_sensitive=False))
    in_a, in_b, residual, declined = _in_parts(pull, at_unit_mass, own, targets, room)
    incomplete = torch.ones_like(declined) if needs.a or needs.b else None
    return PulledBack(Gradients(a=in_a, b=in_b), residual, declined | ~vjp.is_tuned, incomplete)


def _system_tolerance(settings: Settings, is_sensitive: bool) -> float:
    tol = min(settings.tol, 1e-5) if is_sensitive else settings.tol
    return max(tol, TIGHTEST_TOL[torch.float32])


def _pull_back(batch: Batch, vjp: Vjp, targets: Targets, tol: float) -> tuple[Tensor, ...]:
    """The gradients in ``a`` and ``b``, the residuals, and the declined samples."""
    settings, inputs, cotangents = batch.settings, Inputs(batch), strided(vjp.cotangents[0])
    f, g = vjp.f, vjp.g
    in_a = f.new_empty(f.shape, dtype=torch.float32)
    in_b = g.new_empty(g.shape, dtype=torch.float32)
    residual = f.new_empty(len(batch))
    declined = f.new_empty(len(batch), dtype=torch.bool)
    wants_cost = any(targets)
    in_costs = inputs.new_cost_gradient(targets) if wants_cost else in_a  # which is then unused
    jit.launch(
        pull_back_samples,
        (len(batch),),
        f.device,
        **inputs.arguments(),
        largest_shift=inputs.largest_shift,
        potentials_f=f.contiguous(),
        potentials_g=g.contiguous(),
        cotangents=cotangents.tensor,
        cotangent_stride=cotangents.stride,
        in_costs=in_costs,
        wants_cost=int(wants_cost),
        in_a=in_a,
        in_b=in_b,
        residuals=residual,
        declined=declined,
        budget=_adjoint_budget(batch),
        tol=tol,
        must_converge=int(settings.tol > 0),
        of_linear=int(vjp.output == "linear"),
        **_marginal_arguments(settings),
        **sample_tile(f.shape[1], g.shape[1]),
    )
    if wants_cost:
        inputs.pull_back(in_costs, targets)
    return in_a, in_b, residual, declined
