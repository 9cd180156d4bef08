"""The textbook iteration, differentiated by autograd. It defines what the other engines compute."""

import math

import torch
from torch import Tensor

from ..core.precision import LIMITS, divide, saturate, zero_nonfinite
from ..core.problem import Problem, Result, Settings, extent, report_result, usable_inputs
from ..core.status import FAILED, NOT_CONVERGED
from ..costs import make_cost
from ..costs.stored import exact_slack, log_kernel, thresholded_exp
from .accuracy import Plan, is_resolved, measure_gap
from .schedule import is_plausible_start, loss_tolerance
from .screening import require_symmetry, screen

_NEAR = 0.1  # an error below which potentials move by less than reg in a sweep
_LEVER = 30  # beyond this range of g / reg, the losses magnify the lag of the derivative
_LIGHT = 1e-8  # a share of the mass whose inverse, which bounds its slope, costs half the digits


def solve(problem: Problem, init: Tensor | None) -> Result:
    """Alternate ``g = softmin(C - f)`` and ``f = softmin(C - g)``, from ``f = init``."""
    x, y, a, b, reg, settings = require_symmetry(problem)
    cost = make_cost(x, y, b, settings)
    status, active_a, active_b, spread = screen(cost, a, b, reg, settings, may_read=False)
    failed = (status & FAILED) != 0
    # An empty bin whose costs are undefined or all infinite has no slope.
    a, b = (
        a.where(active_a | (a > 0) | ~b.any(-1, True), 0),
        b.where(active_b | (b > 0) | ~a.any(-1, True), 0),
    )
    given_a, given_b, reg = usable_inputs(a, b, reg, failed, settings)
    a, b, eps = given_a * active_a, given_b * active_b, reg[..., None]
    allowed = cost.matrix().isfinite() & active_a[..., :, None] & active_b[..., None, :]
    matrix = cost.matrix().where(allowed, 0)
    # Unbalanced transport damps each update; a hard constraint has the factor 1.
    damp_a, damp_b = 1 / (1 + eps / settings.rho_a), 1 / (1 + eps / settings.rho_b)

    f, weights = _start(init, a, eps, spread, settings)
    following = g = damp_b * _softmin(matrix.mT, allowed.mT, f, weights, eps)[0]
    share = divide(b, b.sum(-1, keepdim=True)).detach()
    error, n_iter = torch.full_like(reg, math.inf).detach(), torch.zeros_like(status)
    running, loss_error = torch.ones_like(failed), torch.zeros_like(error)
    heavy_a, heavy_b = (t > _LIGHT * t.sum(-1, keepdim=True) for t in (a, b))
    # The derivative of an iterate can lag far behind its value: a symmetric problem is solved by
    # its first sweep. So a sample also runs until this perturbation of g has died away.
    probe = torch.arange(b.shape[-1], dtype=b.dtype, device=b.device).square().cos()
    for _ in range(settings.n_iter):
        # Far from the solution, a light bin's slope is so large that its rounding never fades.
        near = ((error < _NEAR) | (settings.tol == 0))[..., None]
        new_g = following
        new_f, rows = _softmin(matrix, allowed, new_g, b.where(near | heavy_b, b.detach()), eps)
        new_f = damp_a * new_f
        following, columns = _softmin(
            matrix.mT, allowed.mT, new_f, a.where(near | heavy_a, a.detach()), eps
        )
        following = damp_b * following
        excess = ((new_g - following) / eps).detach().where(share > 0, 0)
        misfit = excess.expm1().abs()
        # A frozen sample, or one whose step is not finite, keeps its last iterate.
        step = running & (new_f.sum(-1) + new_g.sum(-1)).isfinite()
        f, g = new_f.where(step[..., None], f), new_g.where(step[..., None], g)
        error, n_iter = (share * misfit).sum(-1).where(step, error), n_iter + running
        if settings.tol > 0:
            reached = _plan(a, b, f, g, eps, settings)
            gap = measure_gap(reached, excess / damp_b.detach())
            loss_error = gap.relative[..., 0].where(step, loss_error)
            lever = (extent(g.detach(), reached.columns) / (_LEVER * reg.detach())).clamp_min(1)
            unsettled = error + lever * (probe * active_b).abs().amax(-1) > settings.tol
            running = running & (unsettled | (loss_error > loss_tolerance(settings.tol)))
            swept = (damp_a * damp_b).detach() * (columns @ (rows @ probe[..., None]))[..., 0]
            swept = swept - settings.balanced() * (share * swept).sum(-1, keepdim=True)
            probe = swept.where(near, probe)
            if _read(running.any()) is False:
                break

    resolved = is_resolved(_plan(a, b, f, g, eps, settings))[..., 0]
    converged = resolved & (error <= settings.tol) & (loss_error <= loss_tolerance(settings.tol))
    absent = torch.where(failed, math.nan, math.inf)[..., None]
    f, g = f.where(active_a, absent), g.where(active_b, absent)
    slack = exact_slack(cost.matrix(), f, g, b, reg, settings.rho_a)
    log = log_kernel(slack, reg, LIMITS[slack.dtype].depth)
    kernel = thresholded_exp(log)
    plan = a[..., :, None] * (kernel * b[..., None, :])
    linear = (plan * matrix).sum((-2, -1))
    entropy = (plan * (log - 1)).sum((-2, -1)) + given_a.sum(-1) * given_b.sum(-1)
    regularized = linear + reg * entropy
    for rho, own, other, oriented in (
        (settings.rho_a, given_a, given_b, kernel),
        (settings.rho_b, given_b, given_a, kernel.mT),
    ):
        if rho < math.inf:  # rho KL(marginal, weights), through their ratio
            ratio = (oriented * other[..., None, :]).sum(-1)
            divergence = ratio * ratio.where(ratio > 0, 1).log() - ratio + 1
            regularized = regularized + rho * (own * divergence).sum(-1)
    if settings.balanced():
        regularized = regularized * active_a.any(-1)

    linear = saturate(linear, settings.dtype)
    regularized = regularized.where(converged, saturate(regularized, settings.dtype))
    linear, regularized, error = (
        t.masked_fill(failed, math.nan) for t in (linear, regularized, error)
    )
    status = status | (~converged & ~failed).int() * NOT_CONVERGED
    result = Result(f, g, linear, regularized, error, n_iter, status)
    if settings.check != "ignore" and _read(status.any()):
        report_result(problem, result)
    return result


def _start(
    init: Tensor | None, a: Tensor, eps: Tensor, spread: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The first ``f``, and the weights that go with it.

    The cold start is ``f = -reg log a``, which is to say no potential, and weights of 1. It also
    replaces an ``init`` that is too wide or too large to be near a solution.
    """
    cold_weights = (a > 0).to(a.dtype)
    if init is None:
        return torch.zeros_like(a), cold_weights
    known = init.isfinite() & (a > 0)
    lowest = zero_nonfinite(init.where(known, math.inf).amin(-1, keepdim=True))
    above = (init - lowest).where(known, 0)
    warm = is_plausible_start(above.amax(-1, keepdim=True), spread[..., None], eps, loss=0)
    if settings.balanced():  # a constant moves no plan
        return above.where(warm, 0), a.where(warm, cold_weights)
    warm = warm & (lowest.abs() <= LIMITS[a.dtype].resolvable * eps)
    return (above + lowest).where(warm, 0), a.where(warm, cold_weights)


def _plan(a: Tensor, b: Tensor, f: Tensor, g: Tensor, eps: Tensor, settings: Settings) -> Plan:
    a, b, f, g, eps = (t.detach() for t in (a, b, f, g, eps))
    return Plan.of(a, b, -f / eps, g / eps, eps, settings)


def _softmin(
    matrix: Tensor, allowed: Tensor, potential: Tensor, weights: Tensor, eps: Tensor
) -> tuple[Tensor, Tensor]:
    """``-eps log sum_j weights_j exp((potential_j - C_ij) / eps)``, and each term's share.

    The weights multiply rather than enter as logarithms, so a zero weight has a finite slope.
    """
    depth, weights = LIMITS[matrix.dtype].depth, weights[..., None, :]
    gains = potential[..., None, :] - matrix
    peak = gains.detach().where(allowed & (weights > 0), -math.inf).amax(-1, keepdim=True)
    peak = zero_nonfinite(peak)
    terms = weights * log_kernel(gains - peak, eps[..., 0], depth).exp().where(allowed, 0)
    total = terms.sum(-1, keepdim=True)
    total = total.where(total > 0, 1)
    return -peak[..., 0] - eps * total.log()[..., 0], (terms / total).detach()


def _read(flag: Tensor) -> bool | None:
    """The value, or None where it cannot be read: under vmap, when tracing, or on meta."""
    if torch.compiler.is_compiling():
        return None
    try:
        return bool(flag)
    except RuntimeError:
        return None
