"""What the solver and the derivatives ask of a cost.

Leading dimensions are batch dimensions throughout, and floats have the working dtype. A *bin* is a
row or a column of the cost, and is *live* if it has mass. A *pair* is an entry of the cost.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..core.memory import working_set
from ..core.precision import LIMITS
from ..core.problem import Settings
from .picking import draw_in_rows, logits_of

CostGradients = tuple[Tensor | None, Tensor | None]
"""The gradients in ``Problem.x`` and ``Problem.y``."""

Wanted = tuple[bool, bool]
"""Which of the two are needed. The other may be None."""


TILE_COPIES = 16  # a tile's temporaries, and room for the allocator to lag behind

SAMPLED_ROWS = 32  # of a large cost: they show annealing its sizes, for a small part of one pass


def row_tiles(rows: int, row: Tensor) -> list[slice]:
    """Cut up a large cost, of which ``row`` is as large as one row of all the samples."""
    height = max(1, working_set(row) // (TILE_COPIES * row.numel()))
    return [slice(start, start + height) for start in range(0, rows, height)]


def evenly_spaced(live: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """The indices (B, count) of points that are spread evenly among the ``live`` ones (B, n)."""
    ordinals = live.cumsum(-1)
    fractions = torch.linspace(0, 1, count, dtype=dtype, device=live.device)
    wanted = (fractions * (ordinals[:, -1:] - 1)).long() + 1
    return torch.searchsorted(ordinals, wanted).clamp_max(live.shape[-1] - 1)


class Survey(NamedTuple):
    """What a cost holds between the points that have mass."""

    rows: Tensor
    """(..., n). Finite if the point has an allowed partner, +inf if it has none, and NaN or
    -inf if one of its costs is undefined."""
    columns: Tensor
    """(..., m). The same for the other side."""
    spread: Tensor
    """(...). About the range of the finite costs."""
    least: Tensor | float = 0.0
    """Where that range begins."""
    is_all_finite: bool = False
    """Whether it is known, without a further read, that all of ``rows`` and ``columns`` are."""

    @staticmethod
    def all_finite(spread: Tensor, least: Tensor | float = 0.0) -> "Survey":
        """One entry stands for every point, which spares the screening most of its work."""
        zero = spread.new_zeros(1)
        return Survey(zero, zero, spread, least, is_all_finite=True)


class Scales(NamedTuple):
    """The sizes of the costs between points with mass, measured from the least of all."""

    rows: Tensor
    """(..., n). About each row's least cost. It is not finite for a row without any."""
    columns: Tensor
    """(..., m). The same for the columns."""
    costs: Tensor
    """(..., k, m). All the rows of the cost, or a selection. Unused entries are +inf or NaN."""
    origin: Tensor | float = 0.0
    """(..., 1). The cost from which they are measured."""

    @staticmethod
    def of(matrix: Tensor, live_a: Tensor, live_b: Tensor) -> "Scales":
        costs = matrix.where(live_a[..., :, None] & live_b[..., None, :], math.inf)
        origin = costs.amin((-2, -1), keepdim=True)
        costs.sub_(origin)
        return Scales(costs.amin(-1), costs.amin(-2), costs, origin[..., 0])

    @staticmethod
    def sampled(
        cost: "Cost",
        live_a: Tensor,
        live_b: Tensor,
        reg: Tensor,
        rows_of: Callable[[Tensor], Tensor],
    ) -> "Scales":
        """For a non-negative cost that is too large to form.

        ``rows_of`` maps indices (B, k) to those rows of it.
        """
        logsumexp, eps = cost.logsumexp(reg), reg[:, None]
        rows = -eps * logsumexp(live_b.to(reg.dtype).log())
        columns = -eps * logsumexp(live_a.to(reg.dtype).log(), transpose=True)

        costs = rows_of(evenly_spaced(live_a, SAMPLED_ROWS, reg.dtype))
        return Scales(
            rows.where(live_a, math.inf),
            columns.where(live_b, math.inf),
            costs.where(live_b[:, None], math.inf),
        )


class Term(NamedTuple):
    """The matrix ``K * log(K)**power * (left' right)``, a part of the gradient in the cost."""

    power: int
    """0 or 1."""
    left: Tensor
    """(..., k, n)."""
    right: Tensor
    """(..., k, m)."""


class LogSumExp(ABC):
    """``h -> log sum_j exp(h_j - C_ij / reg)`` at one ``reg``: half of an iteration."""

    reach: float | Tensor | None = None
    """If there is a limit, results are exact while ``h`` stays this close to that of the first
    call. It may be one for each sample (B, 1)."""

    @abstractmethod
    def __call__(self, h: Tensor, transpose: bool = False) -> Tensor:
        """Map (..., m) to (..., n), or the reverse. ``h`` may hold -inf, and is overwritten."""


class HalfIteration(NamedTuple):
    """A call of a ``LogSumExp``."""

    h: Tensor
    results: Tensor
    """+inf on the bins that do not count."""


class Product(LogSumExp):
    """A log-sum-exp as ``log(M exp(h + before)) + after``, with a matrix M for each direction.

    For balanced iterations the two are each other's transposes, and ``before`` and ``after`` trade
    places, so that an iteration need not return to the log domain between its halves.
    """

    dtype: torch.dtype
    """Of M, and of the vectors that it multiplies. It may be changed before the first call."""

    @abstractmethod
    def scalings(self, h: Tensor, transpose: bool = False) -> tuple[Tensor, Tensor]:
        """Add ``before`` to ``h``. Return the exponential of that, and ``after``."""

    @abstractmethod
    def multiply(self, values: Tensor, transpose: bool = False) -> Tensor:
        """The product with M."""

    def __call__(self, h: Tensor, transpose: bool = False) -> Tensor:
        values, after = self.scalings(h, transpose)
        return self.multiply(values, transpose).to(h.dtype).log_().add_(after)


class CellGraph(NamedTuple):
    """How one sample's plan joins small cells of its columns."""

    cells: Tensor
    """(m,). The cell of each column."""
    flows: Tensor
    """Between two different cells: the sum over the rows of mass times both cells' shares."""


class Kernel(ABC):
    """``K = exp((f + g - C) / reg)``, so that the plan is ``a K b``.

    It is zero wherever ``f``, ``g`` or ``C`` is not finite.
    """

    @abstractmethod
    def product(self, values: Tensor, power: int = 0, transpose: bool = False) -> Tensor:
        """Apply ``K * log(K)**power`` to each of k vectors: (..., k, m) to (..., k, n)."""

    @abstractmethod
    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        """Turn a gradient in the matrix ``C`` into gradients in the tensors that define it.

        This is the kernel's last use: it may overwrite itself.
        """

    def cell_graph(self, b: Tensor, masses: Tensor) -> CellGraph | None:
        """The graph of the plan with these row sums, if the form has cells."""
        return None


class Logits(NamedTuple):
    """``h_j - scale * C_ij``, for one sample."""

    h: Tensor
    """(m,). Each entry is finite or -inf."""
    scale: float
    depth: float
    """A logit that is this far below the largest of its row may be left out of a sum."""


class Pass(Protocol):
    """A tuned engine's passes over the rows of one sample. Floats are in float64."""

    def sums(
        self,
        logits: Logits,
        values: Tensor,
        power: int = 0,
        offsets: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """A ``peak`` (n,) near each row's largest logit, and the sums (k, n) over j of::

        exp(logit_ij - peak_i) * values_kj * (offset_i + offset_j - scale * C_ij)**power

        They are 0 in a row whose peak is so large that its logits are all rounding.
        """

    def flows(self, logits: Logits, masses: Tensor, cells: Tensor) -> Tensor:
        """``CellGraph.flows``, if the plan's rows are these masses times the logits' softmax."""

    def best_columns(self, logits: Logits, k: int) -> tuple[Tensor, Tensor]:
        """As ``Cost.best_columns``, in any order. A logit of -inf comes with any column."""

    def draw_columns(self, logits: Logits, rows: Tensor, uniforms: Tensor) -> Tensor:
        """As ``Cost.draw_columns``, with one uniform number for each draw."""


Passes = Callable[[Tensor, Tensor, str, torch.dtype], tuple[Pass, Pass]]
"""``(x, y, metric, dtype)``: the passes from x to y and back. They compute in this dtype while it
resolves the costs that count, and from then on in float64."""


class Cost(ABC):
    """A form of a cost. The solver uses its ``logsumexp``, and the derivatives its ``kernel``."""

    anneals: bool = True
    """Whether ``logsumexp`` takes a different ``reg`` for each sample, and gains by it."""
    is_stored: bool = False
    """Whether ``kernel`` holds a matrix for each sample."""
    least_cost: float = -math.inf
    """A bound on the true costs, below which only rounding can bring a mean of them."""
    product_dtype: torch.dtype | None = None
    """The dtype of its products, if that is narrower than the working dtype."""

    @abstractmethod
    def matrix(self) -> Tensor:
        """The dense form (..., n, m), differentiable to any order."""

    @abstractmethod
    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        """Inspect the costs, given which points have mass."""

    @abstractmethod
    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        """Prepare half-iterations. In balanced ones the two directions may share their work."""

    @abstractmethod
    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        """Prepare products with the plan of these potentials."""

    @abstractmethod
    def footprint(self) -> int:
        """How many numbers ``logsumexp`` and ``kernel`` hold per sample, beyond a few vectors."""

    @abstractmethod
    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        """The vector-Jacobian product of ``matrix``.

        It maps a gradient (..., n, m) to those in ``x`` and ``y``, each with the gradient's batch
        shape. It may give None for one that is not ``wanted``. A failed sample's gradient is 0, so
        a cost whose points may be NaN must keep those out of its products.
        """

    def in_float32(self, a: Tensor, b: Tensor, reg: Tensor, settings: Settings) -> "Cost":
        """This form with float32 products, for these samples; or else itself."""
        return self

    def widened(self) -> "Cost":
        """This form with its products in the working dtype."""
        return self

    def resolves(self, halves: Sequence[HalfIteration], reg: Tensor) -> Tensor:
        """For which samples these half-iterations are within the form's range."""
        return torch.ones_like(reg, dtype=torch.bool)

    def least_between(self, a: Tensor, b: Tensor) -> Tensor:
        """``Survey.least`` alone, between the bins on which these weights are not zero."""
        return torch.as_tensor(
            self.survey(a > 0, b > 0, may_read=True).least, dtype=a.dtype, device=a.device
        )

    def scales(self, live_a: Tensor, live_b: Tensor, reg: Tensor) -> Scales:
        """What annealing needs to tell masks and outliers from the costs that a plan pays."""
        return Scales.of(self.matrix(), live_a, live_b)

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        """The mean cost (..., n) of each row, under the weights ``b exp((g - C) / reg)``.

        ``g`` is -inf on the columns that receive nothing. No potential is subtracted from the
        result, so it is accurate however large the potentials are. A row without a partner may
        get NaN.
        """
        matrix = self.matrix()
        depth = LIMITS[matrix.dtype].depth
        gains = (g[..., None, :] - matrix).nan_to_num_(-math.inf, -math.inf, -math.inf)
        gains.sub_(gains.amax(-1, keepdim=True))
        terms = gains.div_(reg[..., None, None]).clamp_min_(-depth).exp_()
        torch.threshold_(terms, math.exp(1 - depth), 0.0)
        shares = (b / b.sum(-1, keepdim=True))[..., None]
        totals = terms @ shares
        costs = terms.mul_(matrix).nan_to_num_(0.0) @ shares  # a forbidden pair gives 0 * inf
        return (costs / totals)[..., 0].clamp_min_(self.least_cost)

    def matrix_tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows that are few enough to hold, and their part of ``matrix``."""
        yield slice(0, None), self.matrix()

    def best_columns(self, h: Tensor, reg: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The ``k`` largest entries (B, n, k) of each row of ``log_softmax(h - C / reg)``.

        They come in falling order, with their columns. A row without a partner may get NaN.
        """
        tiles = (logits_of(h, costs, reg) for _, costs in self.matrix_tiles())
        log_shares, columns = zip(*(tile.log_softmax(-1).topk(k) for tile in tiles), strict=True)
        return torch.cat(log_shares, 1), torch.cat(columns, 1)

    def draw_columns(self, h: Tensor, reg: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
        """For each of ``rows`` (B, count), a column that is drawn by ``softmax(h - C / reg)``.

        Args:
            uniforms: (B, count, k). Each draw has one for each dimension of the columns' weights.
        """
        columns = torch.empty_like(rows)
        for tile, costs in self.matrix_tiles():
            drawn = draw_in_rows(logits_of(h, costs, reg), rows - tile.start, uniforms[..., 0])
            columns = drawn.where(rows >= tile.start, columns)
        return columns
