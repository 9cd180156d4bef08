"""A large matrix, left in the user's dtype. Of its size, only one kernel is held beside it.

All else is done by the forms of small matrices, on a few rows at a time.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..core.problem import Settings
from .base import Cost, CostGradients, Kernel, LogSumExp, Scales, Survey, Term, Wanted, row_tiles
from .dense import Dense, Rounded
from .float32 import Float32Stored, fits_float32, is_too_flat
from .stored import Absorbed, StoredKernel

FormOf = Callable[[slice], Cost]
"""Gives the form of a slice of the rows."""


class Tiled(Cost):
    """Matrices (B, n, m) with more entries than a working set."""

    is_stored = True

    def __init__(self, entries: Tensor, settings: Settings) -> None:
        is_exact = entries.dtype in (torch.float32, torch.float64)
        self.entries = entries if is_exact else entries.to(settings.dtype)
        self._widen, self._narrow = settings.widen, Dense(self.entries)

    def tile(self, rows: slice) -> Dense:
        return Dense(self._widen(self.entries[:, rows]))

    def matrix(self) -> Tensor:
        return self._widen(self.entries)

    def matrix_tiles(self) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, self._widen(self.entries[:, rows])) for rows in _tiles_of(self.entries))

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return gradient, None

    def footprint(self) -> int:
        return self._narrow.footprint()

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        *figures, is_all_finite = self._narrow.survey(live_a, live_b, may_read)
        rows, columns, spread, least = (self._widen(torch.as_tensor(t)) for t in figures)
        return Survey(rows, columns, spread, least, is_all_finite)

    def scales(self, live_a: Tensor, live_b: Tensor, reg: Tensor) -> Scales:
        rows, columns, costs, origin = self._narrow.scales(live_a, live_b, reg)
        return Scales(self._widen(rows), self._widen(columns), costs, origin)

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        return _TiledAbsorbed(self.entries, reg, for_balanced_iterations)

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        return _mean_costs(self.entries, self.tile, g, b, reg)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return _TiledKernel(self.entries, self.tile, f, g, reg)

    def in_float32(self, a: Tensor, b: Tensor, reg: Tensor, settings: Settings) -> Cost:
        low, high = map(self._widen, self._narrow.extremes)
        if is_too_flat(high - low, reg, settings):
            return self
        return _Float32Tiled(self, a, b, settings, fits_float32(high.maximum(-low), reg, settings))


class _Float32Tiled(Float32Stored):
    def __init__(
        self, wide: Tiled, a: Tensor, b: Tensor, settings: Settings, is_rounded: bool
    ) -> None:
        def form_of(rows: slice) -> Cost:
            if not is_rounded:
                return Float32Stored(wide.tile(rows), a, b, settings, None)
            narrow = Dense(wide.entries[:, rows])
            return Float32Stored(narrow, a, b, settings, Rounded(narrow))

        super().__init__(wide, a, b, settings, Rounded(Dense(wide.entries)) if is_rounded else None)
        self._entries, self._form_of = wide.entries, form_of

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        return _mean_costs(self._entries, self._form_of, g, b, reg)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return _TiledKernel(self._entries, self._form_of, f, g, reg)


def _tiles_of(matrix: Tensor) -> list[slice]:
    return row_tiles(matrix.shape[1], matrix[:, 0])


def _mean_costs(entries: Tensor, form_of: FormOf, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
    return torch.cat([form_of(rows).mean_costs(g, b, reg) for rows in _tiles_of(entries)], -1)


class _TiledAbsorbed(Absorbed):
    """Its exponents have the dtype of ``reg``, whatever the matrix has."""

    def __init__(self, entries: Tensor, reg: Tensor, shared: bool) -> None:
        super().__init__(entries, reg, shared, exponent_dtype=reg.dtype)

    def _exponentials(self, anchor: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
        matrix = cost.new_empty(len(anchor), *cost.shape[1:], dtype=self.dtype)
        peaks = anchor.new_empty(len(anchor), cost.shape[1])
        for rows in _tiles_of(cost):
            tile = cost[:, rows].to(anchor.dtype).nan_to_num(math.inf, math.inf, math.inf)
            matrix[:, rows], peaks[:, rows] = super()._exponentials(anchor, tile)
        return matrix, peaks


class _TiledKernel(Kernel):
    """It keeps K once that is needed, and builds the tiles again for anything more."""

    def __init__(self, entries: Tensor, form_of: FormOf, f: Tensor, g: Tensor, reg: Tensor) -> None:
        self._entries, self._tiles = entries, _tiles_of(entries)
        self._kernel_of = lambda rows: form_of(rows).kernel(f[:, rows], g, reg)

    @functools.cached_property
    def _kept(self) -> list[Kernel]:
        kernels: list[Kernel] = []
        for rows in self._tiles:
            kernel = self._kernel_of(rows)
            assert isinstance(kernel, StoredKernel)
            kernel.keep_only_matrix()
            kernels.append(kernel)
        return kernels

    def product(self, values: Tensor, power: int = 0, transpose: bool = False) -> Tensor:
        kernels = map(self._kernel_of, self._tiles) if power else self._kept
        if not transpose:
            return torch.cat([kernel.product(values, power) for kernel in kernels], -1)
        pairs = zip(kernels, self._tiles, strict=True)
        parts = (kernel.product(values[..., rows], power, True) for kernel, rows in pairs)
        return functools.reduce(Tensor.add_, (part.to(values.dtype) for part in parts))

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        vars(self).pop("_kept", None)
        gradient = self._entries.new_empty(len(terms[0].left), *self._entries.shape[1:])
        for rows in self._tiles:
            own = [term._replace(left=term.left[..., rows]) for term in terms]
            part, _ = self._kernel_of(rows).pullback(own, wanted)
            assert part is not None
            gradient[:, rows] = part
        return gradient, None
