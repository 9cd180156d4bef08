"""What ``solve`` returns."""

import functools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import partial, sharding
from .algorithm import reference
from .algorithm.over_rows import OverRows
from .algorithm.plan import usable_with
from .arguments import broadcast_batches, with_batch_ndim
from .core import limits
from .core.arrays import from_array
from .core.precision import divide, zero_nonfinite
from .core.problem import Optimum, Problem, Result
from .core.ranks import ranks_of
from .core.status import FAILED, NOT_CONVERGED, flags_in
from .costs.description import Bins
from .ops import operators, private
from .ops.autograd import attach, differentiable_loss, differentiable_potentials

_CHANNELS = 256  # of sparse values: so many take longer than computing the plan again


class Solution:
    """The optimal plan ``P = a b exp((f + g - C) / reg)`` of each sample, and its losses.

    ``solve`` makes it. Its outputs are computed when they are read, in the grad mode of that call.
    It can be returned from ``vmap``, and passed as ``init``. A deep copy or a pickle has the same
    values, and no gradients.

    Its ``repr`` shows how many samples converged, their flags, their least and most iterations, the
    worst error, and the engine that ran. It reads no tensor under a transform or a tracer, or with
    ``tol=0, check="ignore"``, and then shows only the sizes and the engine that was asked for.
    """

    _start: Tensor | None = None  # as in `Optimum`. A pickle of format 1 lacks it.
    _masses: partial.Masses | None = None  # in partial transport

    def __init__(
        self,
        problem: Problem,
        result: Result,
        start: Tensor | None,
        bins: Bins,
        watched: Any = (),
        masses: partial.Masses | None = None,
    ) -> None:
        self._problem, self._result, self._bins, self._masses = problem, result, bins, masses
        self._start = start if problem.settings.unroll else None
        self._grad_enabled = torch.is_grad_enabled()
        self._watched = watched or problem.tensors()  # the user's tensors, if they are known
        self._versions: list[int] | None = private.versions(self._watched)
        self._cache: dict[str, Any] = {}

    @property
    def linear(self) -> Tensor:
        """``<P, C>``, of shape (...)."""
        return self._read("linear", lambda: self._loss("linear", self._dtype))

    @property
    def regularized(self) -> Tensor:
        """``<P, C> + reg KL(P, a x b)``, plus the marginal penalties if unbalanced: (...).

        ``KL`` includes ``sum(a) sum(b)``, even for an empty plan. In partial transport with counts
        as weights, that term can swamp a float32 loss, so divide both sides and the mass by one
        number first.
        """
        return self._read("regularized", lambda: self._loss("regularized", self._dtype))

    @property
    def plan(self) -> Tensor:
        """``P``, of shape (..., n, m). A grid's cells are in row-major order.

        Its gradient in the weight of an empty bin is 0 if all that bin's costs are above
        ``1e12 reg``, as it is if they are infinite.
        """
        return self._read("plan", lambda: self._matrix("plan"))

    @property
    def log_plan(self) -> Tensor:
        """``log P``, accurate where ``P`` underflows, and -inf where it is zero."""
        return self._read("log_plan", lambda: self._matrix("log_plan"))

    @property
    def f(self) -> Tensor:
        """The potential of ``a``, of its shape.

        When balanced, ``<a, f> = <b, g>``. In partial transport, the bins that are not full share
        one highest potential, which is the same for ``f`` and ``g``.
        """
        return self._read("f and g", self._centred)[0]

    @property
    def g(self) -> Tensor:
        """The potential of ``b``, of its shape."""
        return self._read("f and g", self._centred)[1]

    @property
    def error(self) -> Tensor:
        """The L1 error of the marginals over the mass; unbalanced, the fixed-point residual."""
        return self._result.error.to(self._dtype)

    @property
    def n_iter(self) -> Tensor:
        """The iterations that each sample took."""
        return self._result.n_iter

    @property
    def status(self) -> Tensor:
        """Each sample's flags of ``Status``, as integers."""
        return self._result.status

    @property
    def converged(self) -> Tensor:
        """Whether each sample was solved to ``tol``."""
        return (self.status & (NOT_CONVERGED | FAILED)) == 0

    def apply(self, values: Any, transpose: bool = False) -> Tensor:
        """``P @ values``, or ``P' @ values``, without forming ``P``.

        Args:
            values: A vector (m,) or matrices (..., m, k). Outside ``torch.compile`` they may be
                sparse, in torch or in SciPy. The result is dense.
            transpose: Multiply by ``P'``, so that ``values`` has n in place of m.
        """
        values = _from_scipy(values) if hasattr(values, "tocoo") else from_array(values)
        check = functools.partial(self._check_values, values, transpose)
        if self._problem.settings.group:
            sharding.eagerly(sharding.agree_on_product, self._problem, values, transpose, check)
        else:
            check()
        size_out = math.prod(self._bins[1 if transpose else 0])

        def multiply() -> Tensor:
            if values.ndim == 1:
                return self._product(values.to_dense()[:, None], transpose)[..., :size_out, 0]
            if values.layout == torch.strided or values.requires_grad:  # whose gradient is dense
                return self._product(values.to_dense(), transpose)[..., :size_out, :]
            parts = [self._product(own, transpose) for own in _dense_channels(values)]
            return torch.cat(parts, -1)[..., :size_out, :]

        return self._evaluate(multiply)

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """``plan.topk(k)``, without forming ``P``: each row's largest entries and their columns.

        Both have the shape (..., n, k), and neither has a gradient.

        Examples:
            >>> from otbatch import PointCloud, solve
            >>> x = torch.tensor([[0.0], [1.0], [2.0]])
            >>> solve(PointCloud(x, x.flip(0)), reg=0.1).topk(1).indices[:, 0]
            tensor([2, 1, 0])
        """
        n, m = (math.prod(bins) for bins in self._bins)
        self._check_picking("topk", lambda: _check_count("k", k, most=m))
        limits.check_memory(f"topk({k})", 2 * self.status.numel() * n * k, "Pass a smaller k.")
        values, columns = operators.topk(self._problem, int(k), self._result.f, self._result.g)
        values = self._times_mass(values).detach()
        return torch.return_types.topk((values[..., :n, :], columns[..., :n, :]))

    def sample(self, count: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Pairs that are drawn independently, in proportion to ``P``, without forming it.

        The result is ``(rows, columns)``, each of shape (..., count). They are -1 for a sample that
        has failed or moves no mass. Under ``vmap`` it needs ``randomness="different"``.
        """
        self._check_picking("sample", lambda: _check_count("count", count))
        f, g = self._result.f, self._result.g
        shape = *self.status.shape, count, 1 + len(self._bins[1])
        limits.check_memory(f"{count} pairs", 2 * math.prod(shape), "Draw them in several calls.")
        uniforms = torch.rand(shape, generator=generator, dtype=f.dtype, device=f.device)
        rows, columns = operators.sample(self._problem, uniforms, f, g)
        return rows, columns

    def _check_picking(self, name: str, check_argument: Callable[[], None]) -> None:
        def check() -> None:
            check_argument()
            self._check_current()

        if self._problem.settings.group:
            sharding.eagerly(sharding.agree_on_reading, self._problem, name, check)
        else:
            check()

    def _check_values(self, values: Tensor, transpose: bool) -> None:
        size = math.prod(self._bins[0 if transpose else 1])
        if not isinstance(values, Tensor) or values.is_complex():
            raise TypeError(
                f"values is a {getattr(values, 'dtype', type(values))}. Pass a real tensor."
            )
        if values.ndim == 0 or values.shape[max(values.ndim - 2, 0)] != size:
            raise ValueError(
                f"values has shape {tuple(values.shape)}. Pass ({size},) or (..., {size}, k), as "
                "for a matrix product; for a batch of vectors write values[..., None]."
            )
        if values.device != self.status.device:
            raise ValueError(f"values is on {values.device}. Move it to {self.status.device}.")
        broadcast_batches({"the solution": self.status.shape, "values": values.shape[:-2]})
        self._check_current()

    def __copy__(self) -> "Solution":
        twin = object.__new__(Solution)
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy or a pickle has the values, without their history."""
        problem, is_current = self._problem.detached(), self._is_current()
        return {
            **vars(self),
            "_problem": problem,
            "_result": Result(*(t.detach() for t in self._result)),
            "_masses": self._masses and partial.Masses(*(t.detach() for t in self._masses)),
            "_watched": problem.tensors(),
            "_versions": [] if is_current else None,
            "_cache": {},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The tensors are new, and so are their counters. A stale solution stays stale."""
        vars(self).update(state)
        if self._result.is_tuned is None:
            self._migrate_format_1()
        if self._versions is not None:
            self._versions = private.versions(self._watched)

    def _migrate_format_1(self) -> None:
        """There, +inf stood for a ``linear`` not yet computed, and the device set the dtype."""
        result, settings = self._result, self._problem.settings
        self._result = result._replace(is_tuned=~result.linear.isposinf())
        settings = settings._replace(working_dtype=result.f.dtype)
        self._problem = self._problem._replace(settings=settings)

    def __repr__(self) -> str:
        n, m = (math.prod(bins) for bins in self._bins)
        settings = self._problem.settings
        sizes = f"batch={tuple(self.status.shape)}, n={n}, m={m}, dtype={self._dtype}"
        if settings.may_read() and private.has_values(self.status) and self.status.numel():
            return f"Solution({sizes}, {self._outcome()})"
        return f"Solution({sizes}, engine={settings.engine!r})"

    def _outcome(self) -> str:
        """How the solve ended, for ``repr``. It reads tensors."""
        least, most = map(int, self.n_iter.aminmax())
        is_solved = ~self._failed()
        shown = {
            "converged": f"{int(self.converged.sum())}/{self.status.numel()}",
            "status": "|".join(str(flag.name) for flag in flags_in(self.status)),
            "n_iter": f"{least}..{most}" if most > least else f"{least}",
        }
        if is_solved.any():
            shown["worst_error"] = f"{float(self.error.detach()[is_solved].max()):.1e}"
            shown["engine"] = repr(self._engines(self._result.is_tuned[is_solved]))
        return ", ".join(f"{name}={text}" for name, text in shown.items() if text)

    def _engines(self, is_tuned: Tensor) -> str:
        """Those that gave these samples' results."""
        asked = self._problem.settings.engine
        if not is_tuned.any():
            return "reference" if asked == "reference" else "torch"
        tuned = "numba" if asked == "auto" else asked
        return tuned if is_tuned.all() else f"{tuned}+torch"

    @property
    def _dtype(self) -> torch.dtype:
        return self._problem.settings.dtype

    def _optimum(self) -> Optimum:
        return Optimum(self._result.f, self._result.g, self._result.is_tuned, self._start)

    def _is_current(self) -> bool:
        return private.versions(self._watched) == self._versions

    def _check_current(self) -> None:
        if not self._is_current():
            raise RuntimeError(
                "An input of solve was changed in place, so this Solution no longer matches it. "
                "Read its outputs before the change, or pass a clone."
            )

    def _evaluate(self, compute: Callable[[], Any]) -> Any:
        """Compute something as of the ``solve`` call: on its inputs, in its grad mode."""
        if self._problem.settings.group and torch.compiler.is_compiling():
            return sharding.eagerly(self._evaluate, compute)
        self._check_current()
        eager = not torch.compiler.is_compiling()
        if self._grad_enabled and eager and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self._evaluate(compute)
        with torch.set_grad_enabled(self._grad_enabled):
            return compute()

    def _read(self, name: str, compute: Callable[[], Any]) -> Any:
        cache = self._cache
        if self._problem.settings.group and name not in cache and name != "regularized":
            sharding.eagerly(sharding.agree_on_reading, self._problem, name, self._check_current)
        cache[name] = self._evaluate(lambda: cache[name] if name in cache else compute())
        return cache[name]

    def _loss(self, output: str, dtype: torch.dtype) -> Tensor:
        problem, masses = self._problem, self._masses
        solved_dtype = dtype if masses is None else problem.settings.working_dtype
        value = differentiable_loss(output, problem, self._result, self._start, solved_dtype)
        if masses is None:
            return value
        if output == "linear":
            return self._times_mass(value).to(dtype)
        return partial.regularized(value, problem.reg, masses, self._failed()).to(dtype)

    def _times_mass(self, values: Tensor, extra_dims: int = 0) -> Tensor:
        """From the engines' output to the user's. It may have more batch dimensions."""
        if self._masses is None:
            return values
        return partial.times_mass(values, self._masses.moved, self._failed()[(None,) * extra_dims])

    def _potentials(self) -> tuple[Tensor, ...]:
        """Differentiable, and right up to the constant that balanced ones can trade."""
        problem, optimum = self._problem, self._optimum()
        if problem.settings.is_reference():
            return optimum.f, optimum.g
        return differentiable_potentials(problem, optimum, exact=False)

    def _failed(self) -> Tensor:
        return (self.status & FAILED) != 0

    def _centred(self) -> tuple[Tensor, ...]:
        f, g = self._potentials()
        failed = self._failed()
        a, b, _ = usable = usable_with(self._problem, f, g, failed)
        if self._masses is not None:
            f, g = partial.centred(f, g, usable, self._masses.moved)
        shift = torch.zeros_like(f[..., :1])
        if self._problem.settings.balanced():
            over_rows = OverRows(self._problem.settings)
            gap = over_rows.total(a * zero_nonfinite(f)) - (b * zero_nonfinite(g)).sum(-1, True)
            shift = divide(gap, 2 * over_rows.total(a))
        sides = []
        for potential, weights, bins in zip(
            (f - shift, g + shift), (a, b), self._bins, strict=True
        ):
            # Only unbalanced mass that has nowhere to go keeps its infinite potential.
            shown = potential.isfinite() | ((weights > 0) & (self.status == 0)[..., None])
            potential = potential.where(shown, 0).masked_fill(failed[..., None], math.nan)
            sides.append(potential[..., : math.prod(bins)].unflatten(-1, bins).to(self._dtype))
        return tuple(sides)

    def _matrix(self, output: str) -> Tensor:
        self._check_size()
        problem, optimum = self._problem, self._optimum()
        if problem.settings.is_reference():
            matrix = reference.matrix_of(problem, self._result, output)
        else:
            matrix = operators.evaluate(problem, output, None, *optimum)
            (matrix,) = attach(output, problem, None, optimum, matrix)
        if output == "plan":
            matrix = self._times_mass(matrix)
        elif self._masses is not None:
            log_mass = partial.log_of(self._masses.moved)[..., None, None].to(matrix.dtype)
            matrix = (matrix + log_mass).where(matrix.isfinite(), matrix)
        return self._without_padding(matrix)

    def _check_size(self) -> None:
        """Refuse a plan that is huge though its cost is not stored."""
        n, m = (math.prod(bins) for bins in self._bins)
        rows = ranks_of(self._problem.settings).most_rows(n)
        entries = private.unmapped(self.status).numel() * rows * m
        if self._problem.settings.kind != "dense":
            limits.check_size(
                "The plan has", entries, "entries", limits.LARGEST_PLAN, limits.PLAN_REMEDY
            )

    def _without_padding(self, matrix: Tensor) -> Tensor:
        """Drop the bin that a side without points was given."""
        n, m = (math.prod(bins) for bins in self._bins)
        return matrix if n and m else matrix[..., :n, :m]

    def _product(self, values: Tensor, transpose: bool) -> Tensor:
        ndim = max(self.status.ndim, values.ndim - 2)
        values = values[(None,) * (ndim + 2 - values.ndim)]
        if values.shape[-2] == 0:
            values = torch.nn.functional.pad(values, (0, 0, 0, 1))
        if self._problem.settings.is_reference():
            product = reference.product_of(self._problem, self._result, values, transpose)
            return self._times_mass(product, ndim - self.status.ndim)
        problem = with_batch_ndim(self._problem, ndim)
        lead = (None,) * (ndim - self.status.ndim)
        optimum = Optimum(*[t if t is None else t[lead] for t in self._optimum()])  # type: ignore[arg-type]
        output = "apply_transposed" if transpose else "apply"
        product = operators.evaluate(problem, output, values, *optimum)
        return self._times_mass(attach(output, problem, values, optimum, product)[0], len(lead))


def _check_count(name: str, count: Any, most: float = math.inf) -> None:
    if isinstance(count, bool) or not isinstance(count, (int, numbers.Integral)):
        raise TypeError(f"{name} is a {type(count).__name__}. Pass an integer.")
    if not 0 <= int(count) <= most:
        bounds = f"from 0 to {most}, the number of columns" if most < math.inf else "of 0 or more"
        raise ValueError(f"{name} is {count}. Pass an integer {bounds}.")


def _from_scipy(matrix: Any) -> Tensor:
    if matrix.ndim == 1:
        return torch.as_tensor(matrix.toarray())
    entries = matrix.tocoo()
    places = torch.stack([torch.as_tensor(entries.row), torch.as_tensor(entries.col)])
    return torch.sparse_coo_tensor(places, entries.data, entries.shape, check_invariants=True)


def _dense_channels(values: Tensor) -> Iterator[Tensor]:
    """Sparse values (..., m, k), a few of their k channels at a time."""
    entries, channels = values.to_sparse_coo(), torch.arange(values.shape[-1], device=values.device)
    return (entries.index_select(-1, own).to_dense() for own in channels.split(_CHANNELS))


def _flatten(solution: Solution) -> tuple[list[Tensor], Any]:
    """Every leaf has the whole batch shape, so that ``vmap`` can take a solution apart."""
    problem, status = solution._problem, solution.status
    inputs = [
        t for t in (*problem.tensors(), solution._start, *(solution._masses or ())) if t is not None
    ]
    if isinstance(status, Tensor):  # vmap also fills solutions with its dimensions
        inputs = [t.expand(status.shape + t.shape[status.ndim :]) for t in inputs]
    context = problem.settings, solution._bins, solution._grad_enabled, solution._start is not None
    return [*solution._result, *inputs], context


def _unflatten(leaves: Any, context: Any) -> Solution:
    settings, bins, grad_enabled, has_start = context
    leaves, count = list(leaves), len(Result._fields)
    masses = None
    if settings.partial:
        *leaves, moved, product = leaves
        masses = partial.Masses(moved, product)
    start = leaves.pop() if has_start else None
    *of_cost, a, b, reg = leaves[count:]
    x, y = (*of_cost, None, None)[:2]
    problem = Problem(x, y, a, b, reg, settings)
    solution = Solution(problem, Result(*leaves[:count]), start, bins, masses=masses)
    solution._grad_enabled = grad_enabled
    return solution


private.register_container(Solution, _flatten, _unflatten, "otbatch.Solution")
