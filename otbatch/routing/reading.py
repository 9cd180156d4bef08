"""Compute the outputs that are read after the solve. Torch does what a tuned engine declines."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..algorithm import matches, outputs, padding, unrolled
from ..algorithm.batch import Batch, Chunk
from ..algorithm.unrolled import scores
from ..core.memory import working_set
from ..core.problem import Optimum
from .grids import for_engine
from .route import Route

_PLAN_TEMPORARIES = 16  # of a tile of the plan, and room for the allocator to lag behind


def transport_cost(batch: Batch, route: Route, optimum: Optimum, linear: Tensor) -> None:
    """Compute ``linear`` in place, for the samples that the torch engine solved."""
    f, g, is_tuned, _ = optimum
    for samples, part in route.hand_on(batch, ~is_tuned if route.engine else None):
        own_f, own_g, own_linear = f[samples], g[samples], linear[samples]
        for own, chunk in replace(part, in_float32=route.in_float32).chunks():
            own_linear[own] = outputs.transport_cost(chunk, own_f[own], own_g[own])
        if isinstance(samples, Tensor):  # a slice has given a view
            linear[samples] = own_linear


def complete(batch: Batch, route: Route, optimum: Optimum, exact: bool) -> tuple[Tensor, Tensor]:
    """Extend the potentials to the empty bins. If ``exact``, see ``outputs.complete``."""
    f, g, is_tuned, _ = optimum
    new_f, new_g = (t.clone(memory_format=torch.contiguous_format) for t in (f, g))
    if batch.settings.unroll:
        # The last g follows the f before the last, which only the torch engine keeps.
        if route.engine:
            has_gaps = is_tuned & (f.isinf().any(-1) | g.isinf().any(-1))
            for samples, part in route.hand_on(batch, has_gaps):
                new_f[samples], new_g[samples], *_ = unrolled.solve(part, None)
        return new_f, new_g

    engine = None if exact else route.engine_that_solved(is_tuned)
    declined = engine.extend(for_engine(batch, route), new_f, new_g) if engine else None
    for samples, part in route.hand_on(batch, _left(declined, is_tuned)):
        own_f, own_g = f[samples], g[samples]
        parts = [outputs.complete(chunk, own_f[own], own_g[own]) for own, chunk in part.chunks()]
        new_f[samples], new_g[samples] = map(torch.cat, zip(*parts, strict=True))
    return new_f, new_g


def evaluate(
    batch: Batch, route: Route, output: str, optimum: Optimum, values: Tensor | None, out: Tensor
) -> None:
    """Write the plan, its logarithm, or its product with ``values``."""
    f, g, is_tuned, _ = optimum
    declined = None
    if engine := route.engine_that_solved(is_tuned):
        posed = for_engine(batch, route, needs_pairs=True)
        declined = engine.evaluate(posed, output, f, g, values, out)
    for samples, part in route.hand_on(batch, _left(declined, is_tuned)):
        own_f, own_g, own_out = f[samples], g[samples], out[samples]
        if values is None:
            _write_plan(part, own_f, own_g, output == "log_plan", own_out)
        else:
            _write_product(part, route, own_f, own_g, values[samples], output != "apply", own_out)
        out[samples] = own_out  # which copies nothing if that is a view


def _chunks_for_picking(batch: Batch) -> Iterator[tuple[slice, Chunk]]:
    """Each sample has logits of its own, even if they all share the cost."""
    return batch.chunks(apart=True, extra=_PLAN_TEMPORARIES * batch.pairs)


def largest_entries(batch: Batch, f: Tensor, g: Tensor, values: Tensor, columns: Tensor) -> None:
    """Write ``plan.topk(k)``."""
    k = values.shape[-1]
    for own, chunk in _chunks_for_picking(batch):
        values[own], columns[own] = matches.largest_entries(chunk, f[own], g[own], k)


def draw_pairs(
    batch: Batch, f: Tensor, g: Tensor, uniforms: Tensor, rows: Tensor, columns: Tensor
) -> None:
    """Write the pairs that these uniform numbers draw from the plan."""
    for own, chunk in _chunks_for_picking(batch):
        rows[own], columns[own] = matches.draw_pairs(chunk, f[own], g[own], uniforms[own])


def unpadded(batch: Batch, route: Route) -> tuple[Tensor, Tensor]:
    """See ``padding.unpadded``."""
    if route.engine and (masks := route.engine.unpadded(batch)):
        return masks
    rows, columns = padding.unpadded(batch.gather())
    return rows.expand_as(batch.a).contiguous(), columns.expand_as(batch.b).contiguous()


def normalize(batch: Batch, route: Route, output: str, out: Tensor) -> Tensor:
    """Write the unrolled plan or its logarithm. Return which samples a tuned engine did."""
    declined = route.engine.normalize(batch, output, out) if route.engine else None
    for samples, part in route.hand_on(batch, declined):
        own_out = out[samples]
        for own, problem in scores.chunks(part, records=False):
            scores.Normalization(problem, output).write(own_out[own])
        if isinstance(samples, Tensor):  # `own_out` is then a copy
            out[samples] = own_out
    return out.new_zeros(len(batch), dtype=torch.bool) if declined is None else ~declined


def _left(declined: Tensor | None, is_tuned: Tensor) -> Tensor | None:
    """Torch also keeps the samples that it has solved."""
    return None if declined is None else declined | ~is_tuned


def _write_plan(batch: Batch, f: Tensor, g: Tensor, log: bool, out: Tensor) -> None:
    tile = max(1, working_set(f) // _PLAN_TEMPORARIES)
    count, height = max(1, tile // batch.pairs), max(1, tile // g.shape[1])
    for start in range(0, len(batch), count):
        samples = slice(start, start + count)
        problem = batch.select(samples).gather()
        outputs.write_plan(problem, f[samples], g[samples], log, out[samples], height)


def _write_product(
    batch: Batch, route: Route, f: Tensor, g: Tensor, values: Tensor, transpose: bool, out: Tensor
) -> None:
    for samples, chunk in batch.chunks():
        own = f[samples], g[samples]
        own_f, own_g = outputs.complete(chunk, *own) if route.has_rounded_f else own
        out[samples] = outputs.apply_plan(chunk, own_f, own_g, values[samples], transpose)
