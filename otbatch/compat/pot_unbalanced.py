"""``sinkhorn_unbalanced2`` and ``sinkhorn_unbalanced``: POT's conventions on top of ``solve``.

POT's entropy is ``KL(P, c)``, and that of ``solve`` is ``KL(P, a x b)``. Any other ``c`` goes into
the cost as ``-reg log c``, which leaves a ``c`` of ones. That has the same plan as ``solve`` with
the weights ``a^(rho / (rho + reg))``, so a shared cost stays shared.
"""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithm.plan import usable_inputs
from ..arguments import broadcast_batches, check_options, make_problem
from ..core.precision import zero_nonfinite
from ..core.problem import Problem
from ..core.progress_log import printing_if
from ..core.status import FAILED
from ..solution import Solution
from ..solver import solve_problem
from .constants import as_number
from .pot_inputs import (
    PotInputs,
    as_tensor,
    print_summary,
    read,
    read_choice,
    read_threshold,
    read_warmstart,
    warn_of_unknown,
)
from .solved import is_skipped, log_scaling, usable

_STIFF = 1e4  # rho / reg. Beyond it, float32 rounding shifts a gradient by over 1e-3 reg.
_METHODS = (
    "sinkhorn",
    "sinkhorn_stabilized",
    "sinkhorn_translation_invariant",
    "sinkhorn_reg_scaling",
)
_KEYWORDS = ("tau", "engine", "check")  # the first tunes a loop of POT's


class _UnbalancedOptions(NamedTuple):
    """POT's arguments after ``reg``, but for ``returnCost``."""

    reg_m: Any
    method: str
    reg_type: str
    c: Any
    warmstart: Any
    n_iter: int
    tol: float | None
    verbose: bool
    log: bool
    extra: dict[str, Any]


class _Posed(NamedTuple):
    """POT's problem, and the one that is solved for it."""

    given: Problem
    solved: Problem
    rhos: tuple[float, float]
    is_relative: bool
    """Whether ``c`` is ``a x b``, so that the two problems are the same."""
    c: Tensor | None
    """The user's own matrix, if it counts."""


def sinkhorn_unbalanced2(
    a: Any,
    b: Any,
    M: Any,
    reg: Any,
    reg_m: Any,
    method: str = "sinkhorn",
    reg_type: str = "kl",
    c: Any = None,
    warmstart: Any = None,
    returnCost: str = "linear",
    numItermax: int = 1000,
    stopThr: float | None = None,
    verbose: bool = False,
    log: bool = False,
    **kwargs: Any,
) -> Any:
    """The cost of the unbalanced entropic plan: ``ot.sinkhorn_unbalanced2``, batched.

    The plan minimises ``<P, M> + reg KL(P, c) + reg_m KL(P 1, a) + reg_m KL(P' 1, b)``. Shapes,
    containers and the other arguments are as in ``sinkhorn2``, but there is no ``unroll`` or
    ``warn``, and ``log`` has POT's unbalanced keys.

    Empty bins are solved, where POT's "kl" stops at its first iteration. With "entropy" or a ``c``,
    the loss can have an infinite derivative in an empty bin's weight, and a finite number stands
    in.

    Args:
        reg_m: A positive number, or one for each side, and never one for each sample. ``inf`` is a
            hard constraint. One that needs a gradient raises. With two different values, POT's
            "sinkhorn_translation_invariant" ends at a slightly different plan than its other
            methods, whose plan this gives.
        reg_type: With "kl", ``c`` defaults to ``a x b``. With "entropy" it is all ones. As in POT,
            histograms in columns always use "entropy" and ignore ``c``, with a warning.
        c: (..., n, m). Its dtype does not widen the result's.
        returnCost: "linear" for ``<P, M>``, or "total" for the whole objective. Unlike in POT, it
            holds for histograms in columns too.
        **kwargs: ``engine`` and ``check`` go to ``solve``.

    Examples:
        >>> cost = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
        >>> sinkhorn_unbalanced2([0.5, 0.5], [0.5, 0.5], cost, 1.0, 1.0).round(decimals=3)
        tensor(0.2370)
    """
    wanted = read_choice("returnCost", returnCost, ("linear", "total"))
    options = _UnbalancedOptions(
        reg_m=reg_m,
        method=method,
        reg_type=reg_type,
        c=c,
        warmstart=warmstart,
        n_iter=numItermax,
        tol=stopThr,
        verbose=verbose,
        log=log,
        extra=kwargs,
    )
    return _call(read(a, b, M, reg, c), options, wanted)


def sinkhorn_unbalanced(
    a: Any,
    b: Any,
    M: Any,
    reg: Any,
    reg_m: Any,
    method: str = "sinkhorn",
    reg_type: str = "kl",
    c: Any = None,
    warmstart: Any = None,
    numItermax: int = 1000,
    stopThr: float | None = None,
    verbose: bool = False,
    log: bool = False,
    **kwargs: Any,
) -> Any:
    """The plan of ``sinkhorn_unbalanced2``: ``ot.sinkhorn_unbalanced``, batched.

    As in POT, a ``b`` with histograms in columns gives their losses instead.
    """
    options = _UnbalancedOptions(
        reg_m=reg_m,
        method=method,
        reg_type=reg_type,
        c=c,
        warmstart=warmstart,
        n_iter=numItermax,
        tol=stopThr,
        verbose=verbose,
        log=log,
        extra=kwargs,
    )
    inputs = read(a, b, M, reg, c)
    return _call(inputs, options, "linear" if inputs.columns else "plan")


def _call(inputs: PotInputs, options: _UnbalancedOptions, wanted: str) -> Any:
    read_choice("method", options.method, _METHODS)
    warn_of_unknown(options.extra, _KEYWORDS)
    is_kl = _is_kl(inputs, options)
    posed = _pose(inputs, options, is_kl)
    bins = (inputs.M.shape[-2],), (inputs.M.shape[-1],)
    init = _potentials(read_warmstart(options.warmstart, inputs), posed)
    with printing_if(options.verbose):
        solution = solve_problem(posed.solved, bins, init)
    if options.verbose:
        print_summary(solution)

    log = _log(solution, posed) if options.log else {}
    if wanted == "plan":
        result = solution.plan
    elif wanted == "linear":
        result = log["cost"] if log else _linear(solution, posed)
    else:
        result = log["total_cost"] if log else _total(solution, posed)
    if not options.log:
        return inputs.returned(result)
    returned = {name: inputs.returned(value) for name, value in log.items()}
    return inputs.returned(result), {"err": [inputs.returned(solution.error)], **returned}


def _is_kl(inputs: PotInputs, options: _UnbalancedOptions) -> bool:
    """Whether POT would solve with ``reg_type="kl"``. An argument that it ignores is warned of."""
    is_asked = read_choice("reg_type", options.reg_type, ("kl", "entropy")) == "kl"
    if is_asked and inputs.columns:
        warnings.warn(
            "As in POT, histograms in columns are solved with reg_type='entropy'. Pass that, or "
            "for 'kl' a batch in rows: a[None] and b.T.",
            stacklevel=4,
        )
    elif not is_asked and options.c is not None:
        warnings.warn("As in POT, reg_type='entropy' ignores c. Pass 'kl'.", stacklevel=4)
    return is_asked and not inputs.columns


def _pose(inputs: PotInputs, options: _UnbalancedOptions, is_kl: bool) -> _Posed:
    rhos = _read_rhos(options.reg_m)
    c = _read_c(options.c, inputs.M) if is_kl and options.c is not None else None
    given = make_problem(
        inputs.M if c is None else torch.broadcast_tensors(inputs.M, c)[0],
        inputs.a,
        inputs.b,
        inputs.reg,
        n_iter=options.n_iter,
        tol=read_threshold(options.tol),
        unbalanced=rhos,
        engine=options.extra.get("engine", "auto"),
        check=options.extra.get("check", "warn"),
        reports_at_zero_tol=True,
    )
    if is_kl and c is None:
        return _Posed(given=given, solved=given, rhos=rhos, is_relative=True, c=None)

    given = given.widened()
    solved = _equivalent(given, rhos, c)
    return _Posed(given=given, solved=solved, rhos=rhos, is_relative=False, c=c)


def _equivalent(given: Problem, rhos: tuple[float, float], c: Tensor | None) -> Problem:
    """The problem for ``solve`` that has the plan of POT's. No ``c`` means all ones."""
    cost, _, a, b, reg, settings = given
    assert cost is not None
    reg = settings.widen(reg.where((reg > 0) & reg.isfinite(), 1))  # a bad one passes no gradient
    a, b = (_softened(side, reg, rho) for side, rho in zip((a, b), rhos, strict=True))
    if c is not None:
        is_good = (c > 0) & c.isfinite()
        logs = c.where(is_good, 1).log()
        cost = cost - reg[..., None, None] * logs - c.detach().log().where(~is_good, 0)
        cost = cost.to(settings.dtype)
    # A tuned engine would round the new weights, and a large rho magnifies that in their gradient.
    is_stiff = any(_STIFF * settings.known_reg < rho < math.inf for rho in rhos)
    if is_stiff and (a.requires_grad or b.requires_grad) and not settings.is_reference():
        settings = settings.with_engine("torch")
    return Problem(cost, None, a, b, given.reg, settings)


def _read_rhos(reg_m: Any) -> tuple[float, float]:
    is_listed = isinstance(reg_m, (tuple, list)) or getattr(reg_m, "ndim", 0) > 0
    values = [as_number("reg_m", value) for value in (reg_m if is_listed else [reg_m])]
    try:
        return check_options(unbalanced=values * 2 if len(values) == 1 else values)  # type: ignore[arg-type]
    except ValueError:
        raise ValueError(
            f"reg_m is {reg_m!r}. Pass a positive number, or a pair in which inf is a hard "
            "constraint."
        ) from None


def _read_c(c: Any, M: Tensor) -> Tensor:
    c = as_tensor("c", c, M)
    c = c[(None,) * (2 - c.ndim)]
    if any(size not in (1, full) for size, full in zip(c.shape[-2:], M.shape[-2:], strict=True)):
        raise ValueError(
            f"c has shape {tuple(c.shape)}. Pass one that broadcasts with M's, {tuple(M.shape)}."
        )
    broadcast_batches({"M": M.shape[:-2], "c": c.shape[:-2]})
    c = c.expand(*c.shape[:-2], *M.shape[-2:])
    return c.to(torch.promote_types(c.dtype, torch.float32))


def _softened(weights: Tensor, reg: Tensor, rho: float) -> Tensor:
    """``weights^(rho / (rho + reg))``. The slope at 0, which is infinite, is given as 0."""
    if rho == math.inf:
        return weights
    is_good = (weights > 0) & weights.isfinite()
    powers = weights.where(is_good, 1) ** (rho / (rho + reg[..., None]))
    return powers.where(is_good, weights.detach())


def _factors(posed: _Posed) -> tuple[Tensor, Tensor]:
    """POT's ``u`` over ``exp(f / reg)``, and the same for ``v``."""
    _, _, a, b, reg, settings = posed.solved
    if posed.is_relative:
        return torch.ones_like(a), torch.ones_like(b)
    a, b, _ = usable_inputs(a, b, reg, None, settings)
    return a, b


def _potentials(
    warmstart: tuple[Tensor, Tensor] | None, posed: _Posed
) -> tuple[Tensor, Tensor] | None:
    if warmstart is None:
        return None
    log_u, log_v = warmstart
    factor_u, factor_v = _factors(posed)
    reg = posed.solved.reg[..., None]
    return reg * (log_u - factor_u.log()), reg * (log_v - factor_v.log())


def _log(solution: Solution, posed: _Posed) -> dict[str, Tensor]:
    factor_u, factor_v = _factors(posed)
    reg, dtype = posed.solved.reg[..., None], posed.solved.settings.dtype
    return {
        "logu": log_scaling(solution.f, factor_u, reg).to(dtype),
        "logv": log_scaling(solution.g, factor_v, reg).to(dtype),
        "cost": _linear(solution, posed),
        "total_cost": _total(solution, posed),
    }


def _linear(solution: Solution, posed: _Posed) -> Tensor:
    if posed.c is None:
        return solution.linear
    assert posed.given.x is not None
    failed = (solution.status & FAILED) != 0
    plan = solution.plan.masked_fill(failed[..., None, None], 0)
    return (plan * zero_nonfinite(posed.given.x)).sum((-2, -1)).masked_fill(failed, math.nan)


def _total(solution: Solution, posed: _Posed) -> Tensor:
    """POT's objective. With ``a'`` and ``b'`` for the solved weights, it is ``regularized`` plus::

        reg (sum c - sum a' sum b') + rho_a sum(a - a') + rho_b sum(b - b')

    As ``rho_a`` grows to inf, its term tends to ``reg sum(a log a)``.
    """
    if posed.is_relative:
        return solution.regularized
    settings = posed.given.settings
    a, b, reg = usable(posed.given, solution)
    solved_a, solved_b, _ = usable(posed.solved, solution)

    mass_of_c: Tensor | int = a.shape[-1] * b.shape[-1]
    if posed.c is not None:
        mass_of_c = zero_nonfinite(settings.widen(posed.c)).sum((-2, -1))
    excess = reg * (mass_of_c - solved_a.sum(-1) * solved_b.sum(-1))
    for given, solved, rho in zip((a, b), (solved_a, solved_b), posed.rhos, strict=True):
        if rho == math.inf:
            excess = excess + reg * (given * given.where(given > 0, 1).log()).sum(-1)
        else:
            excess = excess + rho * (given - solved).where(given > 0, 0).sum(-1)
    regularized = solution._loss("regularized", settings.working_dtype)
    return (regularized + excess.masked_fill(is_skipped(solution), 0)).to(settings.dtype)
