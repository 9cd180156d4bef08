"""From a user's arguments to one checked, aligned, masked ``Problem``."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .core.arrays import TensorLike
from .core.limits import VECTORS_PER_CELL, check_memory
from .core.precision import DEFAULT_TOL, MASS_RTOL, TIGHTEST_TOL, working_dtype_for
from .core.problem import Problem, Settings
from .costs import Grid, GroundCost, Matrix
from .costs.description import Given
from .ops import private
from .routing.engines import ENGINES, check_device, check_installed

AnyCost = TensorLike | GroundCost
Unbalanced = float | tuple[float, float] | None

CHECKS = ("warn", "raise", "ignore")

_WITHOUT_REG = " For no regularisation, use otbatch.exact, emd2 or assign."
_REAL = (int, float, numbers.Real)


class Options(NamedTuple):
    """The arguments of ``make_problem`` that follow ``reg``."""

    n_iter: int = 1000
    tol: float | None = None
    unbalanced: Unbalanced = None
    engine: str = "auto"
    check: str = "warn"
    unroll: bool = False


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Raise unless ``value`` is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, choices))}.")


def is_number(value: Any) -> bool:
    """Whether it is a real number, and no boolean or tensor."""
    return isinstance(value, _REAL) and not isinstance(value, bool)


def check_reg(reg: Any, name: str = "reg") -> None:
    """Raise unless ``reg`` is a positive number or a real tensor, whose values are not read."""
    if isinstance(reg, Tensor):
        check_real(name, reg)
    elif not is_number(reg):
        raise TypeError(f"{name} is a {type(reg).__name__}. Pass a positive number or a tensor.")
    elif not 0 < float(reg) < math.inf:
        raise ValueError(
            f"{name} is {reg!r}. Pass a positive, finite number in the cost's units."
            + (_WITHOUT_REG if reg == 0 else "")
        )


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}. Pass True or False.")


def check_options(
    n_iter: int = 1000,
    tol: float | None = None,
    unbalanced: Unbalanced = None,
    engine: str = "auto",
    check: str = "warn",
    unroll: bool = False,
) -> tuple[float, float]:
    """Raise on a wrong option, and return ``(rho_a, rho_b)``."""
    if isinstance(n_iter, bool) or not isinstance(n_iter, (int, numbers.Integral)) or n_iter < 1:
        raise ValueError(f"n_iter is {n_iter!r}. Pass a whole number of iterations, 1 or more.")
    if tol is not None and not (isinstance(tol, _REAL) and 0 <= tol < math.inf):
        raise ValueError(f"tol is {tol!r}. Pass a number >= 0, or None for the dtype's default.")
    check_choice("engine", engine, ENGINES)
    check_choice("check", check, CHECKS)
    check_flag("unroll", unroll)
    check_installed(engine)
    if unbalanced is None:
        return math.inf, math.inf
    rhos = unbalanced if isinstance(unbalanced, (tuple, list)) else (unbalanced, unbalanced)
    if len(rhos) != 2 or not all(isinstance(r, _REAL) and r is not True and r > 0 for r in rhos):
        raise ValueError(
            f"unbalanced is {unbalanced!r}. Pass None, a positive number rho in the cost's units, "
            "or a pair (rho_a, rho_b) in which inf is a hard constraint."
        )
    return float(rhos[0]), float(rhos[1])


def ground_cost(cost: AnyCost) -> GroundCost:
    """The user's cost, checked. A tensor becomes a ``Matrix``."""
    if isinstance(cost, GroundCost):
        return cost
    if not isinstance(cost, Tensor):
        raise TypeError(
            f"cost is a {type(cost).__name__}. Pass a tensor or an array of real numbers "
            "(..., n, m), a PointCloud or a Grid."
        )
    check_real("cost", cost)
    if cost.ndim < 2:
        raise ValueError(f"cost has shape {tuple(cost.shape)}. Pass a matrix (..., n, m).")
    return Matrix(cost)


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
    unroll: bool = False,
    reports_at_zero_tol: bool = False,
) -> Problem:
    """Check everything that can be checked without reading a tensor's values.

    Args:
        reports_at_zero_tol: Report an error above the default ``tol`` even if ``tol`` is 0.
    """
    rho_a, rho_b = check_options(n_iter, tol, unbalanced, engine, check, unroll)
    cost = ground_cost(cost)
    check_reg(reg, cost.reg_name)
    bins_a, bins_b = cost.bins()
    if isinstance(cost, Grid):
        cells = math.prod(bins_a)
        check_memory(f"A solve on {cells} cells", VECTORS_PER_CELL * cells, "Use a coarser grid.")
    a, b = _flat_weights("a", a, bins_a), _flat_weights("b", b, bins_b)
    named = cost.tensors()
    tensors = list(named.values())
    device = _device({"cost": tensors[0] if tensors else None, "a": a, "b": b}, reg)
    check_device(engine, device)
    dtypes_of_weights = _float_dtypes([a, b])
    dtype = _result_dtype(_float_dtypes(tensors) + dtypes_of_weights)
    working_dtype = working_dtype_for(device)
    weights = "any" if dtypes_of_weights else "uniform" if a is None and b is None else "masks"
    known_reg = 0.0 if isinstance(reg, Tensor) else float(reg)

    a = _masses(a, math.prod(bins_a), dtype, device)
    b = _masses(b, math.prod(bins_b), dtype, device)
    reg = on_device(reg, device, working_dtype)
    *tensors, a, b, reg = _align(named, a, b, reg, cost.reg_name)
    # A side without points gets one empty bin, so that it is a side without mass.
    rows, columns = int(a.shape[-1] == 0), int(b.shape[-1] == 0)
    if rows or columns:
        tensors, weights = cost.padded(tensors, rows, columns), "any"
        a, b = torch.nn.functional.pad(a, (0, rows)), torch.nn.functional.pad(b, (0, columns))
    description = cost.describe(Given(tensors, a, b, dtype))

    settings = Settings(
        kind=description.kind,
        cost_integers=description.integers,
        cost_floats=description.floats,
        dtype=dtype,
        n_iter=int(n_iter),
        tol=_reachable_tol(tol, dtype),
        rho_a=rho_a,
        rho_b=rho_b,
        engine=engine,
        check=check,
        mass_rtol=_mass_rtol([dtype, *dtypes_of_weights]),
        known_reg=known_reg,
        role="alone",
        reported_error=DEFAULT_TOL[dtype] if reports_at_zero_tol else math.inf,
        working_dtype=working_dtype,
        unroll=unroll,
        weights=weights,
    )
    return Problem(description.x, description.y, a, b, reg, settings)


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


def check_real(name: str, tensor: Tensor) -> None:
    if tensor.is_complex() or tensor.layout != torch.strided:
        arrived = tensor.dtype if tensor.is_complex() else tensor.layout
        raise TypeError(f"{name} is a {arrived} tensor. Pass a real, dense one.")


def on_device(value: float | Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A tensor that is there already, or else the value in ``dtype``.

    A scalar travels as a kernel's argument. A copy would wait, and break a CUDA graph.
    """
    if not isinstance(value, Tensor):
        return torch.full((), float(value), dtype=dtype, device=device)
    if value.device == device:
        return value
    value = value.to(dtype)  # before it moves, since the device may lack float64
    is_scalar = value.is_cpu and value.ndim == 0
    if not is_scalar or private.may_be_transformed():  # under vmap it may be a batch
        return value.to(device)
    return torch.zeros((), dtype=dtype, device=device) + value


def _flat_weights(name: str, weights: Any, bins: tuple[int, ...]) -> Tensor | None:
    if weights is None:
        return None
    if not isinstance(weights, Tensor):
        raise TypeError(
            f"{name} is a {type(weights).__name__}. Pass a tensor or an array of real numbers, or "
            "None for uniform weights."
        )
    check_real(name, weights)
    if not weights.is_floating_point() and weights.dtype != torch.bool:
        raise TypeError(
            f"{name} has dtype {weights.dtype}, which could mean counts or a mask. Pass "
            f"{name}.float() for counts, or {name}.bool() for a mask; an array has astype for that."
        )
    if weights.shape[-len(bins) :] != bins:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}, which does not fit the cost. Pass the shape "
            f"(..., {', '.join(map(str, bins))}), with the batch dimensions first."
        )
    return weights if len(bins) == 1 else weights.flatten(-len(bins))


def _device(tensors: dict[str, Tensor | None], reg: float | Tensor) -> torch.device:
    if isinstance(reg, Tensor) and (reg.ndim or reg.device.type != "cpu"):
        tensors = {**tensors, "reg": reg}  # a CPU scalar may join any device, as in torch itself
    devices = [t.device for t in tensors.values() if t is not None] or [torch.empty(0).device]
    for device in devices:
        if device != devices[0]:
            listed = [f"{name} is on {t.device}" for name, t in tensors.items() if t is not None]
            raise ValueError(f"{', '.join(listed)}. Move them to one device with .to(device).")
    return devices[0]


def _float_dtypes(tensors: Sequence[Tensor | None]) -> list[torch.dtype]:
    return [t.dtype for t in tensors if t is not None and t.is_floating_point()]


def _result_dtype(dtypes: list[torch.dtype]) -> torch.dtype:
    """The inputs' common dtype, and at least float32."""
    is_double = torch.float64 in (dtypes or [torch.get_default_dtype()])
    return torch.float64 if is_double else torch.float32


def _mass_rtol(dtypes: list[torch.dtype]) -> float:
    """That of the coarsest dtype. One that is not listed is as coarse as any."""
    return max([MASS_RTOL.get(dtype, MASS_RTOL[torch.bfloat16]) for dtype in dtypes])


def _reachable_tol(tol: float | None, dtype: torch.dtype) -> float:
    if tol is None:
        return DEFAULT_TOL[dtype]
    return max(float(tol), TIGHTEST_TOL[dtype]) if tol > 0 else 0.0


def _masses(weights: Tensor | None, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if weights is None:
        return torch.full((size,), 1 / max(size, 1), dtype=dtype, device=device)
    if weights.dtype == torch.bool:
        return weights.to(dtype) / weights.sum(-1, keepdim=True).clamp_min(1)
    return weights


def _align(
    of_cost: dict[str, Tensor], a: Tensor, b: Tensor, reg: Tensor, reg_name: str
) -> list[Tensor]:
    """All the tensors, with the same number of batch dimensions."""
    shapes: dict[str, Sequence[int]] = {name: t.shape[:-2] for name, t in of_cost.items()}
    shapes.update({"a": a.shape[:-1], "b": b.shape[:-1], reg_name: reg.shape})
    ndim = len(broadcast_batches(shapes))
    return [
        t if len(shape) == ndim else t[(None,) * (ndim - len(shape))]
        for t, shape in zip((*of_cost.values(), a, b, reg), shapes.values(), strict=True)
    ]
