"""From a user's arguments to one checked, aligned, masked ``Problem``."""

import functools
import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .core.precision import DEFAULT_TOL, MASS_RTOL, TIGHTEST_TOL, wide_dtype
from .core.problem import Problem, Settings
from .costs import Grid, PointCloud
from .costs.point_cloud import evaluate_metric, on_sphere
from .routing.forward import ENGINES, EXTRAS, INSTALLED

AnyCost = Tensor | PointCloud | Grid
Unbalanced = float | tuple[float, float] | None

CHECKS = ("warn", "raise", "ignore")

_REAL = (int, float, numbers.Real)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Raise unless ``value`` is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, choices))}.")


def check_reg(reg: Any) -> None:
    """Raise unless ``reg`` is a positive number or a real tensor, whose values are not read."""
    if isinstance(reg, Tensor):
        _check_real("reg", reg)
    elif isinstance(reg, bool) or not isinstance(reg, _REAL):
        raise TypeError(f"reg is a {type(reg).__name__}. Pass a positive number or a tensor.")
    elif not 0 < float(reg) < math.inf:
        raise ValueError(f"reg is {reg!r}. Pass a positive, finite number in the cost's units.")


def check_options(
    n_iter: int = 1000,
    tol: float | None = None,
    unbalanced: Unbalanced = None,
    engine: str = "auto",
    check: str = "warn",
) -> tuple[float, float]:
    """Raise on a wrong option, and return ``(rho_a, rho_b)``."""
    if isinstance(n_iter, bool) or not isinstance(n_iter, (int, numbers.Integral)) or n_iter < 1:
        raise ValueError(f"n_iter is {n_iter!r}. Pass a whole number of sweeps, 1 or more.")
    if tol is not None and not (isinstance(tol, _REAL) and 0 <= tol < math.inf):
        raise ValueError(f"tol is {tol!r}. Pass a number >= 0, or None for the dtype's default.")
    check_choice("engine", engine, ENGINES)
    check_choice("check", check, CHECKS)
    if not INSTALLED.get(engine, True):
        raise ImportError(
            f"engine is {engine!r}, which is not installed. Install otbatch with its "
            f"'{EXTRAS[engine]}' extra, or pass engine='auto'."
        )
    if unbalanced is None:
        return math.inf, math.inf
    rhos = unbalanced if isinstance(unbalanced, (tuple, list)) else (unbalanced, unbalanced)
    if len(rhos) != 2 or not all(isinstance(r, _REAL) and r is not True and r > 0 for r in rhos):
        raise ValueError(
            f"unbalanced is {unbalanced!r}. Pass None, a positive number rho in the cost's units, "
            "or a pair (rho_a, rho_b) in which inf is a hard constraint."
        )
    return float(rhos[0]), float(rhos[1])


def bin_shapes(cost: AnyCost) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The trailing dimensions of ``a`` and of ``b``."""
    if isinstance(cost, Grid):
        return cost.shape, cost.shape
    if isinstance(cost, PointCloud):
        return (cost.x.shape[-2],), (cost.y.shape[-2],)
    if not isinstance(cost, Tensor):
        raise TypeError(
            f"cost is a {type(cost).__name__}. Pass a tensor (..., n, m), a PointCloud or a Grid; "
            "torch.as_tensor converts an array."
        )
    _check_real("cost", cost)
    if cost.ndim < 2:
        raise ValueError(f"cost has shape {tuple(cost.shape)}. Pass a matrix (..., n, m).")
    return (cost.shape[-2],), (cost.shape[-1],)


def make_problem(
    cost: AnyCost,
    a: Tensor | None,
    b: Tensor | None,
    reg: float | Tensor,
    n_iter: int,
    tol: float | None,
    unbalanced: Unbalanced,
    engine: str,
    check: str,
    reports_at_zero_tol: bool = False,
) -> Problem:
    """Check everything that can be checked without reading a tensor's values.

    Args:
        reports_at_zero_tol: Report an error above the default ``tol`` even if ``tol`` is 0.
    """
    rho_a, rho_b = check_options(n_iter, tol, unbalanced, engine, check)
    check_reg(reg)
    bins_a, bins_b = bin_shapes(cost)
    a, b = _flat_weights("a", a, bins_a), _flat_weights("b", b, bins_b)
    x, y = (cost.x, cost.y) if isinstance(cost, PointCloud) else (None, None)
    x = cost if isinstance(cost, Tensor) else x
    device = _device({"cost": x, "a": a, "b": b}, reg, engine)
    floats = [t.dtype for t in (x, y, a, b) if t is not None and t.is_floating_point()]
    dtype = functools.reduce(
        torch.promote_types, floats or [torch.get_default_dtype()], torch.float32
    )
    precisions = [t.dtype for t in (a, b) if t is not None and t.is_floating_point()]
    mass_rtol = max(
        [MASS_RTOL.get(kind, MASS_RTOL[torch.bfloat16]) for kind in (dtype, *precisions)]
    )

    a = _masses(a, math.prod(bins_a), dtype, device)
    b = _masses(b, math.prod(bins_b), dtype, device)
    known_reg = 0.0 if isinstance(reg, Tensor) else float(reg)
    x, y, a, b, reg = _align(x, y, a, b, _reg_on(device, reg))
    x, y, a, b = _padded(x, y, a, b)

    kind = "grid" if x is None else "dense"
    if isinstance(cost, PointCloud) and x is not None and y is not None:
        x, y = (t if t.is_floating_point() else t.to(dtype) for t in (x, y))
        if not isinstance(cost.metric, str):
            x, y = evaluate_metric(cost.metric, x, y, a, b), None
        elif cost.metric == "cosine":
            x, y, kind = on_sphere(x), on_sphere(y), "sqeuclidean"
        else:
            kind = cost.metric

    tol = DEFAULT_TOL[dtype] if tol is None else max(float(tol), TIGHTEST_TOL[dtype]) * (tol > 0)
    grid = (cost.shape, cost.spacing) if isinstance(cost, Grid) else ((), ())
    settings = Settings(
        kind,
        *grid,
        dtype,
        int(n_iter),
        tol,
        rho_a,
        rho_b,
        engine,
        check,
        mass_rtol,
        known_reg,
        "alone",
        DEFAULT_TOL[dtype] if reports_at_zero_tol else math.inf,
    )
    return Problem(x, y, a, b, reg, settings)


def with_batch_ndim(problem: Problem, ndim: int) -> Problem:
    """Add leading dimensions of size 1 until there are ``ndim`` batch dimensions."""
    lead = (None,) * (ndim - problem.reg.ndim)
    if not lead:
        return problem
    x, y = (None if t is None else t[lead] for t in (problem.x, problem.y))
    return Problem(x, y, problem.a[lead], problem.b[lead], problem.reg[lead], problem.settings)


def broadcast_batches(shapes: dict[str, Sequence[int]]) -> list[int]:
    """The common batch shape, or an error that names the shapes."""
    common = [1] * max([len(shape) for shape in shapes.values()])
    for shape in shapes.values():
        for dim, size in enumerate(shape, len(common) - len(shape)):
            if common[dim] == 1:
                common[dim] = size
            elif size != 1 and size != common[dim]:
                listed = ", ".join(f"{name} {tuple(own)}" for name, own in shapes.items())
                raise ValueError(
                    f"The batch dimensions do not broadcast: {listed}. Give them equal sizes, or "
                    "the size 1 where one is shared."
                )
    return common


def _check_real(name: str, tensor: Tensor) -> None:
    if tensor.is_complex() or tensor.layout != torch.strided:
        arrived = tensor.dtype if tensor.is_complex() else tensor.layout
        raise TypeError(f"{name} is a {arrived} tensor. Pass a real, dense one.")


def _flat_weights(name: str, weights: Any, bins: tuple[int, ...]) -> Tensor | None:
    if weights is None:
        return None
    if not isinstance(weights, Tensor):
        raise TypeError(
            f"{name} is a {type(weights).__name__}. Pass a tensor, or None for uniform weights; "
            "torch.as_tensor converts an array."
        )
    _check_real(name, weights)
    if not weights.is_floating_point() and weights.dtype != torch.bool:
        raise TypeError(
            f"{name} has dtype {weights.dtype}, which could mean counts or a mask. Pass "
            f"{name}.float() for counts, or {name}.bool() for a mask."
        )
    if weights.shape[-len(bins) :] != bins:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}, which does not fit the cost. Pass the shape "
            f"(..., {', '.join(map(str, bins))}), with the batch dimensions first."
        )
    return weights if len(bins) == 1 else weights.flatten(-len(bins))


def _device(tensors: dict[str, Tensor | None], reg: float | Tensor, engine: str) -> torch.device:
    if isinstance(reg, Tensor) and (reg.ndim or reg.device.type != "cpu"):
        tensors = {**tensors, "reg": reg}  # a CPU scalar may join any device, as in torch itself
    devices = {name: t.device for name, t in tensors.items() if t is not None}
    device = next(iter(devices.values())) if devices else torch.empty(0).device
    if any(other != device for other in devices.values()):
        listed = ", ".join(f"{name} is on {own}" for name, own in devices.items())
        raise ValueError(f"{listed}. Move them to one device with .to(device).")
    if engine in EXTRAS and device.type != "meta":
        on_gpu = engine == "triton" and os.environ.get("TRITON_INTERPRET") != "1"
        if device.type != ("cuda" if on_gpu else "cpu"):
            raise ValueError(
                f"engine is {engine!r}, which does not run on {device}. Pass engine='auto'."
            )
    return device


def _reg_on(device: torch.device, reg: float | Tensor) -> Tensor:
    """A scalar travels as a kernel's argument. A copy would wait, and break a CUDA graph."""
    if not isinstance(reg, Tensor):
        return torch.full((), float(reg), dtype=wide_dtype(device), device=device)
    if reg.device == device or torch._C._are_functorch_transforms_active():  # it may be a batch
        return reg.to(device)
    return torch.zeros((), dtype=wide_dtype(device), device=device) + reg


def _masses(weights: Tensor | None, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if weights is None:
        return torch.full((size,), 1 / max(size, 1), dtype=dtype, device=device)
    if weights.dtype == torch.bool:
        return weights.to(dtype) / weights.sum(-1, keepdim=True).clamp_min(1)
    return weights


def _align(x: Tensor | None, y: Tensor | None, a: Tensor, b: Tensor, reg: Tensor) -> list[Any]:
    named = {
        "cost" if y is None else "x": (x, 2),
        "y": (y, 2),
        "a": (a, 1),
        "b": (b, 1),
        "reg": (reg, 0),
    }
    shapes: dict[str, Sequence[int]] = {
        name: t.shape[: t.ndim - own] for name, (t, own) in named.items() if t is not None
    }
    ndim = len(broadcast_batches(shapes))
    return [
        t if t is None or t.ndim - own == ndim else t[(None,) * (ndim + own - t.ndim)]
        for t, own in named.values()
    ]


def _padded(x: Any, y: Any, a: Tensor, b: Tensor) -> tuple[Any, Any, Tensor, Tensor]:
    """Give a side without points one empty bin, so that it is a side without mass."""
    pad, rows, columns = torch.nn.functional.pad, int(a.shape[-1] == 0), int(b.shape[-1] == 0)
    if not rows and not columns:
        return x, y, a, b
    x = pad(x, (0, columns if y is None else 0, 0, rows))
    y = None if y is None else pad(y, (0, 0, 0, columns))
    return x, y, pad(a, (0, rows)), pad(b, (0, columns))
