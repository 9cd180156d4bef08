"""The reference engine, which defines what the others compute. Autograd differentiates it.

``loop.sinkhorn`` is its core. This file screens the input before it, and finds the losses after.
"""

import math

import torch
from torch import Tensor

from ...core.limits import MATRICES_PER_PLAN, check_memory, count_samples
from ...core.precision import LIMITS, saturate, zero_nonfinite
from ...core.problem import Problem, Result, Settings
from ...core.status import FAILED, NOT_CONVERGED
from ...costs import general_form
from ...costs.stored import log_kernel, thresholded_exp
from ..causes import causes_of_solve
from ..derivatives import LOSSES
from ..marginals import marginals
from ..over_rows import OverRows
from ..plan import (
    Usable,
    deepest_log,
    exact_slack,
    log_plan_entries,
    plan_entries,
    usable_inputs,
    usable_with,
)
from ..reduction import cast_logs, reduce_scores, with_value
from ..reports import report_statuses
from ..schedule import is_plausible_start
from ..screening import asymmetric_samples, screen
from .loop import HalfProblem, sinkhorn
from .stopping import Stopping, read_flag

_RECORDED_MATRICES = 4  # that autograd keeps of an iteration, at the least


def solve(problem: Problem, init: Tensor | None, unit: Tensor | None) -> Result:
    """Solve from ``f = init``, and report the statuses if they can be read."""
    result = _solve(problem, init)
    if problem.settings.check != "ignore" and read_flag(result.status.any()):
        causes = causes_of_solve(problem, result, unit)
        report_statuses(problem, result.status, result.error, causes, unit=unit)
    return result


def outputs(
    problem: Problem, init: Tensor | None, output: str, values: Tensor | None
) -> tuple[Tensor, ...]:
    """An output, by the name that the derivative rule has for it."""
    if problem.settings.kind == "scores":
        return (normalized(problem, output),)
    result = _solve(problem, init)
    if output in LOSSES:
        return (getattr(result, output),)
    if output == "potentials":
        return result.f, result.g
    if values is None:
        return (matrix_of(problem, result, output),)
    return (product_of(problem, result, values, output == "apply_transposed"),)


def normalized(problem: Problem, output: str) -> Tensor:
    """The plan of scores, or its logarithm. No potential could hold the digits of large scores.

    So the loop runs on the reduced scores. Its first iteration removes a constant in a column, and
    its start puts back those in the rows. The part of a cost beyond ``bound`` changes no potential,
    and is added to the logarithm afterwards.
    """
    scores, _, a, b, reg, settings = problem
    assert scores is not None
    cost, row_constants, _ = reduce_scores(problem, settings.working_dtype)
    reg = settings.widen(reg)
    usable_reg = reg.where((reg > 0) & reg.isfinite(), 1)[..., None, None]
    fixed_reg = usable_reg.detach()
    bound = deepest_log(settings.dtype) / 2 * fixed_reg
    near = cost.minimum(bound).where(cost.isfinite(), cost)
    reduced = Problem(with_value(settings.widen(scores), -near), None, a, b, reg, settings)
    first_f = -zero_nonfinite(row_constants[..., 0]).where(a > 0, 0)
    matrix = matrix_of(reduced, _solve(reduced, None, first_f), output)
    if output == "plan":
        return matrix
    beyond = saturate(zero_nonfinite(cost - near) / fixed_reg, cost.dtype)
    logs = matrix - beyond * (fixed_reg / usable_reg)
    return cast_logs(logs, settings.dtype)


def matrix_of(problem: Problem, result: Result, output: str) -> Tensor:
    """The plan or its logarithm. Autograd follows it through the cost and the potentials."""
    f, g, failed = result.f, result.g, (result.status & FAILED) != 0
    usable, settings = usable_with(problem, f, g, failed), problem.settings
    slack = exact_slack(general_form(problem).matrix(), f, g, usable, settings)
    entries = log_plan_entries if output == "log_plan" else plan_entries
    return entries(slack, usable).to(settings.dtype).masked_fill(failed[..., None, None], math.nan)


def product_of(problem: Problem, result: Result, values: Tensor, transpose: bool) -> Tensor:
    """``P @ values``, or ``P' @ values``."""
    settings, plan = problem.settings, matrix_of(problem, result, "plan")
    plan, weights = (plan.mT, problem.a) if transpose else (plan, problem.b)
    failed = ((result.status & FAILED) != 0)[..., None, None]
    values = settings.widen(values).where(values.isfinite() | (weights[..., None] > 0) & ~failed, 0)
    product = settings.widen(plan).masked_fill(failed, 0) @ values
    return product.masked_fill(failed, math.nan).to(settings.dtype)


def _solve(problem: Problem, init: Tensor | None, cold_f: Tensor | None = None) -> Result:
    """``cold_f`` replaces the zeros of a cold start."""
    _, _, a, b, reg, settings = problem
    _check_size(problem)
    cost = general_form(problem)
    rejected = asymmetric_samples(problem, may_read=False)
    status, active_a, active_b, spread, _ = screen(
        cost, a, b, reg, settings, may_read=False, rejected=rejected
    )
    failed = (status & FAILED) != 0
    a, b = a.where(has_gradient(a, active_a, b), 0), b.where(has_gradient(b, active_b, a), 0)
    usable = usable_inputs(a, b, reg, failed, settings)
    moving = Usable(usable.a * active_a, usable.b * active_b, usable.reg)

    allowed = cost.matrix().isfinite() & active_a[..., :, None] & active_b[..., None, :]
    matrix = cost.matrix().where(allowed, 0)
    marginal_a, marginal_b = marginals(settings)
    reg = usable.reg
    rows = HalfProblem(matrix, allowed, reg, marginal_a.in_units_of(reg[..., None]), moving.a)
    columns = HalfProblem(
        matrix.mT, allowed.mT, reg, marginal_b.in_units_of(reg[..., None]), moving.b
    )
    first_f, is_warm = first_iterate(init, moving.a, reg[..., None], spread, settings)
    first_f = first_f if cold_f is None else cold_f
    first_weights = moving.a.where(is_warm, (moving.a > 0).to(moving.a.dtype))
    stopping = Stopping(moving, active_b, settings)
    f, g = sinkhorn(rows, columns, first_f, first_weights, settings.n_iter, stopping)
    converged = stopping.converged(f, g)

    absent = torch.where(failed, math.nan, math.inf)[..., None]
    f, g = f.where(active_a, absent), g.where(active_b, absent)
    slack = exact_slack(cost.matrix(), f, g, moving, settings)
    linear, regularized = _losses(matrix, slack, usable, moving, settings)
    if settings.balanced():  # an empty sample costs nothing
        regularized = regularized * active_a.any(-1)
    regularized = regularized.where(converged, saturate(regularized, settings.dtype))
    return Result(
        f=f,
        g=g,
        linear=saturate(linear, settings.dtype).masked_fill(failed, math.nan),
        regularized=regularized.masked_fill(failed, math.nan),
        error=stopping.error.masked_fill(failed, math.nan),
        n_iter=stopping.n_iter,
        status=status | (~converged & ~failed).int() * NOT_CONVERGED,
        is_tuned=torch.zeros_like(failed),
    )


def _check_size(problem: Problem) -> None:
    """Autograd also keeps matrices of each iteration, whose number may be known beforehand."""
    settings, n, m = problem.settings, problem.a.shape[-1], problem.b.shape[-1]
    tensors = [t for t in problem.tensors() if t is not None]
    samples = count_samples([t.shape[: problem.reg.ndim] for t in tensors])
    matrices = MATRICES_PER_PLAN
    is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    if is_recorded and settings.stopping_tol() == 0:
        matrices += _RECORDED_MATRICES * settings.n_iter
    check_memory(
        "The reference engine's whole matrices",
        matrices * samples * n * m,
        "Use fewer points or iterations, or engine='auto'. With unroll, partial and higher "
        "derivatives always run on the reference engine.",
    )


def has_gradient(weights: Tensor, active: Tensor, other_weights: Tensor) -> Tensor:
    """False for an empty bin whose costs are undefined or all infinite."""
    other_is_empty = ~other_weights.any(-1, True)
    return active | (weights > 0) | other_is_empty


def first_iterate(
    init: Tensor | None, a: Tensor, reg: Tensor, spread: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The first ``f``, and whether it is warm. Only then do the weights ``a`` go with it.

    The cold start is ``f = -reg log a``, which is represented as ``f = 0`` with weights of 1. It
    also replaces an ``init`` that is too wide or too large to be near a solution.
    """
    if init is None:
        return torch.zeros_like(a), torch.zeros_like(a[..., :1], dtype=torch.bool)
    known, over_rows = init.isfinite() & (a > 0), OverRows(settings)
    lowest = zero_nonfinite(over_rows.smallest(init.where(known, math.inf)))
    above = (init - lowest).where(known, 0)
    warm = is_plausible_start(over_rows.largest(above), spread[..., None], reg, loss=0)
    if settings.balanced():  # a constant moves no plan
        return above.where(warm, 0), warm
    warm = warm & (lowest.abs() <= LIMITS[a.dtype].resolvable * reg)
    return (above + lowest).where(warm, 0), warm


def _losses(
    matrix: Tensor, slack: Tensor, usable: Usable, moving: Usable, settings: Settings
) -> tuple[Tensor, Tensor]:
    """``linear`` and ``regularized``, from their definitions."""
    log = log_kernel(slack, moving.reg, LIMITS[slack.dtype].depth)
    kernel = thresholded_exp(log)
    plan = moving.a[..., :, None] * (kernel * moving.b[..., None, :])
    linear = (plan * matrix).sum((-2, -1))
    divergence = (plan * (log - 1)).sum((-2, -1))
    if not settings.partial:
        divergence = divergence + usable.a.sum(-1) * usable.b.sum(-1)
    regularized = linear + moving.reg * divergence

    rows, columns = marginals(settings)
    if rows.is_penalised:
        ratio = (kernel * usable.b[..., None, :]).sum(-1)
        regularized = regularized + (usable.a * rows.penalty(ratio)).sum(-1)
    if columns.is_penalised:
        ratio = (kernel * usable.a[..., :, None]).sum(-2)
        regularized = regularized + (usable.b * columns.penalty(ratio)).sum(-1)
    return linear, regularized
