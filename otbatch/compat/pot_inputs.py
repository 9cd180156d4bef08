"""What all of POT's calls share: its containers, its layouts and its loose keywords."""

import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import check_choice
from ..core.arrays import from_array
from ..solution import Solution


class PotInputs(NamedTuple):
    """Batch-first tensors. ``reg`` may be a number."""

    a: Tensor
    b: Tensor
    M: Tensor
    reg: Any
    columns: bool
    """Whether the user's ``b`` had a histogram in each column."""
    as_arrays: bool
    """Whether the user passed no tensor."""

    def returned(self, value: Tensor) -> Any:
        """A result in the user's layout and container."""
        value = value.T if self.columns and value.ndim == 2 else value
        return value.numpy()[()] if self.as_arrays else value


def read(a: Any, b: Any, M: Any, reg: Any, c: Any = None) -> PotInputs:
    """The first tensor, which may be ``c``, decides the device and the dtype of lists."""
    tensors = [t for t in (M, a, b, reg, c) if isinstance(t, Tensor)]
    like = tensors[0] if tensors else None
    M = as_tensor("M", M, like)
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
        reg = as_tensor("reg", reg, M)
        reg = reg.reshape(()) if reg.numel() == 1 and M.ndim == 2 and a.ndim == 1 else reg
    return PotInputs(a, b, M, reg, columns, as_arrays=like is None)


def read_warmstart(warmstart: Any, inputs: PotInputs) -> tuple[Tensor, Tensor] | None:
    """The pair, batch-first."""
    a, b, columns = inputs.a, inputs.b, inputs.columns
    if warmstart is None:
        return None
    if columns and all(pair is None or isinstance(pair, (tuple, list)) for pair in warmstart):
        if any(pair is None for pair in warmstart):  # sinkhorn_log takes a pair per column
            return None
        u, v = (torch.stack([as_tensor("warmstart", p[k], a) for p in warmstart]) for k in (0, 1))
    elif len(warmstart) != 2:
        raise ValueError(f"warmstart has {len(warmstart)} entries. Pass (log u, log v).")
    else:
        u, v = (as_tensor("warmstart", t, a) for t in warmstart)
        u, v = (t.T if columns and t.ndim == 2 else t for t in (u, v))
    if u.shape[-1:] != a.shape[-1:] or v.shape[-1:] != b.shape[-1:]:
        raise ValueError(
            f"warmstart has shapes {tuple(u.shape)} and {tuple(v.shape)}. Pass those of a and b."
        )
    return u, v


def read_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """POT takes these in any case."""
    value = value.lower() if isinstance(value, str) else value
    check_choice(name, value, choices)
    return value


def read_threshold(threshold: Any) -> Any:
    """A negative one is never met, like 0."""
    return max(threshold, 0.0) if isinstance(threshold, (int, float)) else threshold


def warn_of_unknown(keywords: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in keywords if name not in known]:
        warnings.warn(
            f"{unknown} are ignored, as in POT. otbatch.solve has more options.", stacklevel=4
        )


def print_summary(solution: Solution) -> None:
    print(f"Iterations: {solution.n_iter.tolist()}. Marginal error: {solution.error.tolist()}.")


def as_tensor(name: str, value: Any, like: Tensor | None) -> Tensor:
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
    return from_array(array).to(None if like is None else like.device)


def _weights(name: str, value: Any, size: int, M: Tensor) -> Tensor:
    weights = as_tensor(name, [] if value is None else value, M)
    if weights.shape != (0,):
        return weights
    dtype = torch.promote_types(M.dtype, torch.float32) if M.is_floating_point() else torch.float64
    return torch.full((size,), 1 / max(size, 1), dtype=dtype, device=M.device)


def per_bin(reg: Any) -> Any:
    return reg[..., None] if isinstance(reg, Tensor) else reg
