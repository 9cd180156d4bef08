"""``sinkhorn2`` and ``sinkhorn``: POT's conventions on top of ``solve``, and nothing else."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import direct
from ..arguments import Options, make_problem
from ..core.precision import divide
from ..core.progress_log import printing_if
from ..ops import private
from ..solution import Solution
from ..solver import solve_problem
from .pot_inputs import (
    PotInputs,
    per_bin,
    print_summary,
    read,
    read_choice,
    read_threshold,
    read_warmstart,
    warn_of_unknown,
)
from .solved import log_scaling

_LOG_METHODS = ("sinkhorn", "sinkhorn_log", "greenkhorn")  # warm-started by (log u, log v)
_METHODS = (*_LOG_METHODS, "sinkhorn_stabilized", "sinkhorn_epsilon_scaling")
_TUNING = ("tau", "print_period", "epsilon0", "numInnerItermax")  # of POT's own loops
_OWN = ("engine", "check", "unroll")
_INNER_ITERATIONS = 100  # POT's default, per outer iteration of epsilon scaling


class _PotOptions(NamedTuple):
    """POT's arguments after ``reg``, in its order."""

    method: str
    n_iter: int
    tol: float | None
    verbose: bool
    log: bool
    warn: bool
    warmstart: Any
    extra: dict[str, Any]


def sinkhorn2(
    a: Any,
    b: Any,
    M: Any,
    reg: Any,
    method: str = "sinkhorn",
    numItermax: int = 1000,
    stopThr: float | None = None,
    verbose: bool = False,
    log: bool = False,
    warn: bool = True,
    warmstart: Any = None,
    **kwargs: Any,
) -> Any:
    """The transport cost ``<P, M>`` of the entropic plan: ``ot.sinkhorn2``, batched.

    Every shape that POT accepts keeps its meaning, and results have POT's types. Shapes that POT
    rejects are batch-first. Arrays of JAX and other backends are read as NumPy's, and the result is
    NumPy's.

    Args:
        a: A tensor, an array or a list (..., n). ``[]`` is uniform.
        b: The same (..., m). Against one ``a`` and one ``M``, a 2-D ``b`` is POT's (m, k), with a
            histogram in each column.
        M: Costs (..., n, m). A SciPy sparse matrix is refused: pass ``M.toarray()``.
        reg: A positive number, or a tensor (...).
        method: Any of POT's names. They all run the same solver, and agree at convergence.
        numItermax: ``n_iter`` of ``solve``.
        stopThr: ``tol`` of ``solve``. With 0, all of ``numItermax`` runs, and there is a warning
            only if the error is then above the default ``tol``.
        verbose: Print the progress of a long solve, and the iterations and the error at the end.
            Under ``torch.compile`` only the latter is printed, after a graph break.
        log: Also return a dictionary with the keys of all of POT's methods. ``log["err"]`` holds
            the final error alone. ``u`` and ``v`` can differ from POT's by a factor and its
            inverse.
        warn: Whether statuses are reported, each as an ``OTWarning``. In ``ot.sinkhorn2`` it is
            false by default.
        warmstart: ``(log u, log v)``; for the stabilised methods, ``(alpha, beta)``.
        **kwargs: ``engine``, ``check`` and ``unroll`` go to ``solve``. POT's tuning keywords, such
            as ``tau``, change nothing, except that epsilon scaling gets
            ``numItermax * numInnerItermax`` iterations. Others are ignored with a warning.

    Examples:
        >>> sinkhorn2([0.5, 0.5], [], torch.tensor([[0.0, 1.0], [1.0, 0.0]]), 0.5)
        tensor(0.1192)
    """
    options = _PotOptions(
        method=method,
        n_iter=numItermax,
        tol=stopThr,
        verbose=verbose,
        log=log,
        warn=warn,
        warmstart=warmstart,
        extra=kwargs,
    )
    return _call(a, b, M, reg, options, wants_plan=False)


def sinkhorn(
    a: Any,
    b: Any,
    M: Any,
    reg: Any,
    method: str = "sinkhorn",
    numItermax: int = 1000,
    stopThr: float | None = None,
    verbose: bool = False,
    log: bool = False,
    warn: bool = True,
    warmstart: Any = None,
    **kwargs: Any,
) -> Any:
    """The entropic plan: ``ot.sinkhorn``, batched. The arguments are those of ``sinkhorn2``.

    As in POT, a ``b`` with histograms in columns gives their losses instead.
    """
    options = _PotOptions(
        method=method,
        n_iter=numItermax,
        tol=stopThr,
        verbose=verbose,
        log=log,
        warn=warn,
        warmstart=warmstart,
        extra=kwargs,
    )
    return _call(a, b, M, reg, options, wants_plan=True)


def _call(a: Any, b: Any, M: Any, reg: Any, options: _PotOptions, wants_plan: bool) -> Any:
    method, n_iter, tol, verbose, log, warn, warmstart, extra = options
    method = read_choice("method", method, _METHODS)
    warn_of_unknown(extra, (*_TUNING, *_OWN))
    if method == "sinkhorn_epsilon_scaling":
        n_iter = n_iter * extra.get("numInnerItermax", _INNER_ITERATIONS)

    a, b, M, reg, columns, _ = inputs = read(a, b, M, reg)
    bins = (M.shape[-2],), (M.shape[-1],)
    init = _potentials(warmstart, method, inputs)
    check = extra.get("check", "warn" if warn else "ignore")
    engine, unroll = extra.get("engine", "auto"), extra.get("unroll", False)
    ours = Options(n_iter, read_threshold(tol), None, engine, check, unroll)

    def solve(M: Tensor, a: Any, b: Any) -> Solution:
        problem = make_problem(M, a, b, reg, *ours, reports_at_zero_tol=True)
        return solve_problem(problem, bins, init, inputs=(M, a, b, reg))

    if not (wants_plan or verbose or log) and init is None:
        losses = direct.compute("linear", M, a, b, reg, ours, lambda *given: solve(*given).linear)
        return inputs.returned(losses)
    with printing_if(verbose):
        solution = solve(M, a, b)
    if verbose:
        print_summary(solution)
    result = inputs.returned(solution.plan if wants_plan and not columns else solution.linear)
    return (result, _log(solution, inputs)) if log else result


def _potentials(warmstart: Any, method: str, inputs: PotInputs) -> tuple[Tensor, Tensor] | None:
    """From POT's ``u = a exp(f / reg)`` and ``v = b exp(g / reg)``."""
    if (pair := read_warmstart(warmstart, inputs)) is None:
        return None
    (u, v), eps = pair, per_bin(inputs.reg)
    if method not in _LOG_METHODS:
        u, v = u / eps, v / eps
    return eps * (u - inputs.a.log()), eps * (v - inputs.b.log())


def _log(solution: Solution, inputs: PotInputs) -> dict[str, Any]:
    a, b, columns, convert = inputs.a, inputs.b, inputs.columns, inputs.returned
    eps = per_bin(inputs.reg)
    b = b * divide(a.sum(-1, keepdim=True), b.sum(-1, keepdim=True))
    iterations: Any = solution.n_iter - 1  # POT gives the index of the last iteration
    if not torch.compiler.is_compiling() and not private.is_mapped(iterations):
        iterations = (
            int(iterations.max()) if columns or iterations.ndim == 0 else convert(iterations)
        )
    log = {"err": [convert(solution.error)], "niter": iterations, "n_iter": iterations}
    for name, potential_name, weights, potential in (
        ("u", "alpha", a, solution.f),
        ("v", "beta", b, solution.g),
    ):
        scaling = log_scaling(potential, weights, eps)
        is_live = scaling.isfinite()
        in_units_of_cost = (eps * scaling.where(is_live, 0)).where(is_live, scaling.detach())
        log[potential_name] = convert(in_units_of_cost)
        log[f"log_{name}"] = log[f"log{name}"] = convert(scaling)
        log[name] = convert(scaling.exp())
    return {**log, "warmstart": (log["alpha"], log["beta"])}
