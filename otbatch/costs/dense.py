"""A cost given as a matrix."""

import math
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from ..core.precision import LIMITS, zero_nonfinite
from ..core.problem import Problem, Settings
from ..core.ranks import Ranks
from .base import Cost, CostGradients, Kernel, LogSumExp, Survey, Wanted
from .description import Bins, CostTensors, Description, Given, GroundCost, Request
from .factored import Gibbs, Multiply, SharedKernel
from .float32 import KERNEL_LIFT, Float32Factored, Float32Stored, fits_float32, lifted
from .stored import Absorbed, StoredKernel, scaled_weights

# A row is asymmetric if its differences from its column, beyond rounding, add up to this share of
# its mean entry. Distances from a float32 matrix product stay far below it.
_ASYMMETRY = 1e-3
_PROBES = 8  # vectors that test for it across ranks: some of them meets any one pair in full


class Matrix(GroundCost):
    """A cost that the user passes as a tensor (..., n, m)."""

    kinds: ClassVar[tuple[str, ...]] = ("dense",)

    def __init__(self, entries: Tensor) -> None:
        self.entries = entries

    def tensors(self) -> dict[str, Tensor]:
        return {"cost": self.entries}

    def bins(self) -> Bins:
        return (self.entries.shape[-2],), (self.entries.shape[-1],)

    def padded(self, tensors: list[Tensor], rows: int, columns: int) -> list[Tensor]:
        return [torch.nn.functional.pad(tensors[0], (0, columns, 0, rows))]

    def describe(self, given: Given) -> Description:
        return Description(self.kinds[0], given.tensors[0])

    def against_itself(
        self, problem: Problem, side: int, weights: Tensor, ranks: Ranks
    ) -> CostTensors:
        return problem.x, None

    @classmethod
    def general_form(cls, problem: Problem) -> Cost:
        assert problem.x is not None
        return Dense(problem.settings.widen(problem.x))

    @classmethod
    def shared_form(cls, request: Request) -> Cost | None:
        matrix, settings = request.problem.x, request.problem.settings
        assert matrix is not None
        reg = settings.widen(request.problem.reg)
        if not (settings.may_read() and SharedDense.is_exact(matrix, reg)):
            return None
        return SharedDense(settings.widen(matrix), reg[0])


class Scores(Matrix):
    """The input of ``normalize``: minus a cost, which is never copied only to negate it."""

    kinds = ("scores",)
    reg_name = "temperature"

    def tensors(self) -> dict[str, Tensor]:
        return {"scores": self.entries}

    @classmethod
    def general_form(cls, problem: Problem) -> Cost:
        assert problem.x is not None
        return Dense(problem.settings.widen(-problem.x))

    @classmethod
    def to_tensors(cls, problem: Problem, gradients: CostGradients) -> CostGradients:
        in_cost, _ = gradients
        return None if in_cost is None else in_cost.neg_(), None

    @classmethod
    def shared_form(cls, request: Request) -> None:
        """The result is a matrix for each sample in any case."""


class Dense(Cost):
    """Any matrices (..., n, m). A subclass may compute them, in ``matrix``."""

    is_stored = True
    _defined: Tensor | None = None  # the matrix with +inf for NaN and -inf, once it is needed

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    def matrix(self) -> Tensor:
        return self._matrix

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return gradient, None

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        matrix = self.matrix().detach()
        if may_read and live_a.all() and live_b.all():
            least = matrix.amin((-2, -1))
            spread = matrix.amax((-2, -1)) - least
            if spread.isfinite().all():
                self._defined = matrix
                return Survey.all_finite(spread, least)
        reachable = matrix.where(live_b[..., None, :], math.inf)
        rows, columns = reachable.amin(-1), matrix.where(live_a[..., None], math.inf).amin(-2)
        highs = reachable.nan_to_num(-math.inf, -math.inf, -math.inf).amax(-1)
        least = rows.where(live_a, math.inf).amin(-1)
        spread = highs.where(live_a, -math.inf).amax(-1) - least
        return Survey(rows, columns, spread.nan_to_num(0.0, neginf=0.0), least)

    def logsumexp(self, reg: Tensor, for_balanced_sweeps: bool = False) -> LogSumExp:
        if self._defined is None:
            self._defined = self.matrix().nan_to_num(math.inf, math.inf, math.inf)
        return Absorbed(self._defined, reg, for_balanced_sweeps)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return StoredKernel(self, f, g, reg)

    def in_float32(self, a: Tensor, b: Tensor, reg: Tensor, settings: Settings) -> Cost:
        matrix, rounded = self.matrix(), None
        if settings.may_read():
            sizes = matrix.amax((-2, -1)).maximum(-matrix.amin((-2, -1)))
            rounded = _Rounded(self) if fits_float32(sizes, reg, settings) else None
        return Float32Stored(self, a, b, settings, rounded)

    def footprint(self) -> int:
        return 2 * math.prod(self.matrix().shape[-2:])


class _Rounded(Dense):
    """A form's finite matrices, in float32."""

    def __init__(self, wide: Dense) -> None:
        super().__init__(wide.matrix().float())
        self._defined, self._wide = self._matrix, wide

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return self._wide.pullback(gradient.double(), wanted)


class SharedDense(Dense):
    """One matrix and one ``reg`` for the whole batch, so that a half-sweep is one product."""

    anneals = is_stored = False

    def __init__(self, matrix: Tensor, reg: Tensor) -> None:
        super().__init__(matrix)
        self._least = self._matrix.min()
        self._scaled = (self._matrix[0] - self._least) / reg

    @cached_property
    def _gibbs(self) -> Tensor:
        return (-self._scaled).exp_()

    @cached_property
    def _lifted(self) -> Tensor:
        return lifted(self._scaled, KERNEL_LIFT)

    @staticmethod
    def is_exact(matrix: Tensor, reg: Tensor) -> bool:
        """Whether a matrix (1, n, m) is finite and narrow enough, at a ``reg`` (B,) that is one."""
        bounds = torch.stack([*matrix.aminmax(), *reg.aminmax()])
        low, high, least_reg, largest_reg = bounds.tolist()
        return bool(least_reg == largest_reg and high - low < LIMITS[reg.dtype].span * least_reg)

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        return Survey.all_finite(self._matrix.max() - self._least, self._least)

    def logsumexp(self, reg: Tensor, for_balanced_sweeps: bool = False) -> LogSumExp:
        return Gibbs(_product_with(self._gibbs), self._least / reg[..., None])

    def in_float32(self, a: Tensor, b: Tensor, reg: Tensor, settings: Settings) -> Cost:
        def multiplier(reg: Tensor, order: int) -> Multiply:
            return _product_with(self._lifted * self._scaled.float() if order else self._lifted)

        return Float32Factored(self, a, b, multiplier, self._least) if settings.may_read() else self

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return SharedKernel(self._scaled, self._gibbs, f - self._least, g, reg)

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        weights = scaled_weights(g, b, reg)
        return (weights @ (self._gibbs * self._matrix[0]).T) / (weights @ self._gibbs.T)

    def footprint(self) -> int:
        return 0


def _product_with(matrix: Tensor) -> Multiply:
    return lambda values, transpose: values @ (matrix if transpose else matrix.T)


def _rounding(matrix: Tensor) -> float:
    return 4 * torch.finfo(matrix.dtype).eps if matrix.is_floating_point() else 0


def is_asymmetric(matrix: Tensor, live: Tensor, working_dtype: torch.dtype) -> Tensor:
    """Whether a square matrix differs from its transpose among the ``live`` points (..., n)."""
    rounding = _rounding(matrix)
    matrix = matrix.detach().to(working_dtype)
    size = zero_nonfinite(matrix).abs()
    huge = math.sqrt(torch.finfo(matrix.dtype).max)
    excess = ((matrix - matrix.mT).abs() - rounding * size).nan_to_num(0.0, huge).clamp_min(0)
    weights = live.to(matrix.dtype)
    excess, size = (torch.einsum("...ij,...j->...i", t, weights) for t in (excess, size))
    return (live & (excess * weights.sum(-1, keepdim=True) > _ASYMMETRY * size)).any(-1)


def is_asymmetric_across(
    ranks: Ranks, own_rows: Tensor, live: Tensor, working_dtype: torch.dtype
) -> Tensor:
    """The same without moving the matrix: its products with a few vectors stand in for it."""
    rounding, own_rows = _rounding(own_rows), own_rows.detach().to(working_dtype)
    weights = live.to(working_dtype)[..., None, :]
    places = torch.arange(1, live.shape[-1] + 1, dtype=working_dtype, device=live.device)
    turns = torch.arange(_PROBES, dtype=working_dtype, device=live.device)[:, None]
    probes = weights * (turns * places**2).cos()  # any irregular vectors will do

    def differences(part: Tensor) -> Tensor:
        return ranks.sum(ranks.placed(probes @ part.mT) - ranks.own(probes) @ part).abs()

    finite = zero_nonfinite(own_rows)
    size = ranks.gather(weights @ finite.abs().mT)
    allowed = size * (rounding + _ASYMMETRY / weights.sum(-1, keepdim=True))
    differs = differences(finite) > allowed
    differs |= differences(own_rows.isposinf().to(working_dtype)) > _ASYMMETRY
    return (live & differs.any(-2)).any(-1)
