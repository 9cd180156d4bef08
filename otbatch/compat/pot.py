"""``sinkhorn2`` and ``sinkhorn``: POT's conventions on top of ``solve``, and nothing else."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import check_choice, make_problem
from ..core.precision import divide
from ..ops import private
from ..solution import Solution
from ..solver import solve_problem

_LOG_METHODS = ("sinkhorn", "sinkhorn_log", "greenkhorn")  # warm-started by (log u, log v)
_METHODS = (*_LOG_METHODS, "sinkhorn_stabilized", "sinkhorn_epsilon_scaling")
_TUNING = ("tau", "print_period", "epsilon0", "numInnerItermax")  # of POT's own loops
_OWN = ("engine", "check", "unroll")
_INNER_ITERATIONS = 100  # POT's default, per outer iteration of epsilon scaling


class _Options(NamedTuple):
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

    Every call that POT accepts keeps its meaning, type and shape. Shapes that POT rejects are
    batch-first: ``a`` (..., n), ``b`` (..., m) and ``M`` (..., n, m).

    Args:
        a, b: Tensors, arrays or lists; ``[]`` is uniform. Against one ``a`` and one ``M``, a 2-D
            ``b`` is POT's (m, k), with a histogram in each column.
        method: Any of POT's names. They all run the same solver, and agree at convergence.
        numItermax: ``n_iter`` of ``solve``.
        stopThr: ``tol`` of ``solve``. With 0, a final error above the default still warns.
        verbose: Print the sweeps and the error at the end.
        log: Also return a dictionary with the keys of all of POT's methods.
        warn: Whether statuses are reported.
        warmstart: ``(log u, log v)``; for the stabilised methods, ``(alpha, beta)``.
        kwargs: ``engine``, ``check`` and ``unroll`` go to ``solve``.

    >>> sinkhorn2([0.5, 0.5], [], torch.tensor([[0.0, 1.0], [1.0, 0.0]]), 0.5)
    tensor(0.1192)
    """
    options = _Options(method, numItermax, stopThr, verbose, log, warn, warmstart, kwargs)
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
    options = _Options(method, numItermax, stopThr, verbose, log, warn, warmstart, kwargs)
    return _call(a, b, M, reg, options, wants_plan=True)


def _call(a: Any, b: Any, M: Any, reg: Any, options: _Options, wants_plan: bool) -> Any:
    method, n_iter, tol, verbose, log, warn, warmstart, extra = options
    method = method.lower() if isinstance(method, str) else method
    check_choice("method", method, _METHODS)
    if unknown := [name for name in extra if name not in (*_TUNING, *_OWN)]:
        warnings.warn(
            f"{unknown} are ignored, as in POT. otbatch.solve has more options.", stacklevel=3
        )
    if method == "sinkhorn_epsilon_scaling":
        n_iter = n_iter * extra.get("numInnerItermax", _INNER_ITERATIONS)

    tensors = [t for t in (M, a, b, reg) if isinstance(t, Tensor)]
    like = tensors[0] if tensors else None
    M = _tensor("M", M, like)
    if M.ndim < 2:
        raise ValueError(f"M has shape {tuple(M.shape)}. Pass a cost matrix (..., n, m).")
    n, m = M.shape[-2:]
    a, b = _weights("a", a, n, M), _weights("b", b, m, M)
    floats = [t.dtype for t in (M, a, b) if t.is_floating_point()]
    dtype = floats[0] if floats else torch.float64
    a, b = (t if t.is_floating_point() else t.to(dtype) for t in (a, b))
    if M.ndim == 2 and a.shape == (n, 1) and (n > 1 or b.ndim == 1 or b.shape[0] == m):
        a = a[:, 0]
    columns = M.ndim == 2 and a.ndim == 1 and b.ndim == 2
    if columns and b.shape[0] != m:
        raise ValueError(
            f"b has shape {tuple(b.shape)}. Against a single a it holds one histogram in each "
            f"column, as in POT, so pass ({m}, k). For a batch in rows, write a[None]."
        )
    b = b.T if columns else b
    if isinstance(reg, (np.ndarray, Tensor)):
        reg = _tensor("reg", reg, M)
        reg = reg.reshape(()) if reg.numel() == 1 and M.ndim == 2 and a.ndim == 1 else reg

    init = None if warmstart is None else _potentials(warmstart, method, columns, a, b, reg)
    check = extra.get("check", "warn" if warn else "ignore")
    tol = max(tol, 0.0) if isinstance(tol, (int, float)) else tol
    engine, unroll = extra.get("engine", "auto"), extra.get("unroll", False)
    problem = make_problem(
        M, a, b, reg, n_iter, tol, None, engine, check, unroll, reports_at_zero_tol=True
    )
    solution = solve_problem(problem, ((n,), (m,)), init, inputs=(M, a, b, reg))
    if verbose:
        print(f"Sweeps: {solution.n_iter.tolist()}. Marginal error: {solution.error.tolist()}.")

    result: Any = solution.plan if wants_plan and not columns else solution.linear
    result = result if like is not None else result.numpy()[()]
    return (result, _log(solution, a, b, reg, columns, like is None)) if log else result


def _tensor(name: str, value: Any, like: Tensor | None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (list, tuple)) and like is not None and like.is_floating_point():
        return torch.tensor(value, dtype=like.dtype, device=like.device)
    if hasattr(value, "toarray"):
        raise TypeError(
            f"{name} is a sparse {type(value).__name__}. Pass {name}.toarray(); in a cost, the "
            "entries that are not stored then count as 0, so set forbidden pairs to inf."
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} holds {array.dtype}. Pass a tensor, an array or a list of numbers."
        )
    # Always a copy: torch takes no read-only, reversed or byte-swapped array.
    array = array.astype(array.dtype.newbyteorder("="))
    return torch.as_tensor(array, device=None if like is None else like.device)


def _weights(name: str, value: Any, size: int, M: Tensor) -> Tensor:
    weights = _tensor(name, [] if value is None else value, M)
    if weights.shape != (0,):
        return weights
    dtype = torch.promote_types(M.dtype, torch.float32) if M.is_floating_point() else torch.float64
    return torch.full((size,), 1 / max(size, 1), dtype=dtype, device=M.device)


def _per_bin(reg: Any) -> Any:
    return reg[..., None] if isinstance(reg, Tensor) else reg


def _potentials(
    warmstart: Any, method: str, columns: bool, a: Tensor, b: Tensor, reg: Any
) -> tuple[Tensor, Tensor] | None:
    """From POT's ``u = a exp(f / reg)`` and ``v = b exp(g / reg)``."""
    if columns and all(pair is None or isinstance(pair, (tuple, list)) for pair in warmstart):
        if any(pair is None for pair in warmstart):  # sinkhorn_log takes a pair per column
            return None
        u, v = (torch.stack([_tensor("warmstart", p[k], a) for p in warmstart]) for k in (0, 1))
    elif len(warmstart) != 2:
        raise ValueError(f"warmstart has {len(warmstart)} entries. Pass (log u, log v).")
    else:
        u, v = (_tensor("warmstart", t, a) for t in warmstart)
        u, v = (t.T if columns and t.ndim == 2 else t for t in (u, v))
    if u.shape[-1:] != a.shape[-1:] or v.shape[-1:] != b.shape[-1:]:
        raise ValueError(
            f"warmstart has shapes {tuple(u.shape)} and {tuple(v.shape)}. Pass those of a and b."
        )
    eps = _per_bin(reg)
    if method not in _LOG_METHODS:
        u, v = u / eps, v / eps
    return eps * (u - a.log()), eps * (v - b.log())


def _log(
    solution: Solution, a: Tensor, b: Tensor, reg: Any, columns: bool, as_arrays: bool
) -> dict[str, Any]:
    eps = _per_bin(reg)
    b = b * divide(a.sum(-1, keepdim=True), b.sum(-1, keepdim=True))

    def convert(value: Tensor) -> Any:
        value = value.T if columns and value.ndim == 2 else value
        return value.numpy()[()] if as_arrays else value

    sweeps: Any = solution.n_iter - 1  # POT gives the index of the last iteration
    if not torch.compiler.is_compiling() and not private.is_mapped(sweeps):
        sweeps = int(sweeps.max()) if columns or sweeps.ndim == 0 else convert(sweeps)
    log = {"err": [convert(solution.error)], "niter": sweeps, "n_iter": sweeps}
    for name, potential_name, weights, potential in (
        ("u", "alpha", a, solution.f),
        ("v", "beta", b, solution.g),
    ):
        scaling = weights.where(weights > 0, 1).log() + potential / eps
        log[potential_name] = convert((eps * scaling).masked_fill(weights == 0, -torch.inf))
        log[f"log_{name}"] = log[f"log{name}"] = convert(
            scaling.masked_fill(weights == 0, -torch.inf)
        )
        log[name] = convert(scaling.masked_fill(weights == 0, -torch.inf).exp())
    return {**log, "warmstart": (log["alpha"], log["beta"])}
