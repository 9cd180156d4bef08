"""Several threads on one large sample. One runs the algorithm, and all share its passes.

A *pass* visits every pair of bins. Each thread takes a *part*: a range of rows, for which it has
its own copy of the scratch memory. So a pass writes what is per row to the common vectors, and all
else, such as column sums, to ``own_copy(part, ...)``. The caller then combines the parts, in order.

Threads share a sample if there are fewer samples than threads, or if it has more than 2**22 pairs.
Each needs a part of at least 2**17 pairs. The sums then round in another order than on one thread.
Only OpenMP's threads can share a sample, and never one on a grid.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from . import subnormals
from .internals.references import ADDRESS, load_field, new_cell
from .internals.routines import compile_routine, declare
from .jit import routine
from .simd import I64, LANES, Pointer, at, load, minimum, store
from .threads import sees_interrupt
from .work import Sharing, Work

_I32 = ir.IntType(32)
_TASK = ir.FunctionType(ir.VoidType(), [ADDRESS])
_START = ir.FunctionType(ir.VoidType(), [ir.PointerType(_TASK), ADDRESS, _I32, _I32])


class Part(NamedTuple):
    first: int
    end: int
    offset: int
    """Of its scratch memory."""


@routine
def part_of(work: Work, index: int) -> Part:
    first = index * work.part_rows
    return Part(first, min(first + work.part_rows, work.n), index * work.sharing.stride)


@routine
def own_copy(part: Part, memory: Pointer) -> Pointer:
    """The part's own copy of this scratch memory."""
    return at(memory, part.offset)


def in_parts(function: Callable[..., None]) -> Any:
    """Compile a pass ``function(work, index, ...)``, which kernels call as ``function(work, ...)``.

    The call returns once the function has run for the index of every part.
    """

    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        work_type, *other_types = call.args
        compiled = compile_routine(function, (work_type, types.int64, *other_types), True)

        def emit_part(builder: Any, index: Any, values: Any) -> None:
            compiled.emit_call(context, builder, [values[0], index, *values[1:]])

        sharing = load_field(context, builder, work_type, values[0], "sharing")
        size, start = (
            builder.extract_value(sharing, Sharing._fields.index(k)) for k in ("size", "start")
        )
        with builder.if_else(builder.icmp_signed(">", size, I64(1))) as (together, alone):
            with together:
                _emit_fork(builder, size, start, values, emit_part)
            with alone:
                emit_part(builder, I64(0), values)
        return context.get_dummy_value()

    declare(function, lambda *arguments: types.none(*arguments), lower)
    return function


def _emit_fork(
    builder: Any, size: Any, start: Any, values: Any, emit_part: Callable[..., None]
) -> None:
    """Have the threads run a task that takes the next part, until none is left."""
    contents = [I64(0), size, *values]
    layout = ir.LiteralStructType([value.type for value in contents])

    task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
    task.linkage = "internal"
    inner = ir.IRBuilder(task.append_basic_block())
    job = inner.load(inner.bitcast(task.args[0], ir.PointerType(layout)), typ=layout)
    _, count, *arguments = (inner.extract_value(job, k) for k in range(len(contents)))
    counter = inner.bitcast(task.args[0], ir.PointerType(I64))
    claim, run, done = (task.append_basic_block() for _ in range(3))
    mode = subnormals.swap_mode(inner, I64(subnormals.FLUSH))
    inner.branch(claim)
    inner.position_at_end(claim)
    index = inner.atomic_rmw("add", counter, I64(1), "monotonic")
    inner.cbranch(inner.icmp_signed("<", index, count), run, done)
    inner.position_at_end(run)
    emit_part(inner, index, arguments)
    inner.branch(claim)
    inner.position_at_end(done)
    subnormals.swap_mode(inner, mode)
    inner.ret_void()

    room = new_cell(builder, layout)
    packed = layout(None)
    for k, value in enumerate(contents):
        packed = builder.insert_value(packed, value, k)
    builder.store(packed, room)
    parallel = builder.inttoptr(start, ir.PointerType(_START))
    job_address = builder.bitcast(room, ADDRESS)
    builder.call(parallel, [task, job_address, builder.trunc(size, _I32), _I32(0)])


@routine
def add_up(work: Work, memory: Pointer, size: int) -> None:
    """Add the other parts' copies of these whole vectors to the first one's."""
    for index in range(1, work.sharing.size):
        other = at(memory, index * work.sharing.stride)
        for j in range(0, size, LANES):
            store(memory, j, load(memory, j) + load(other, j))


@routine
def take_least(work: Work, memory: Pointer, size: int) -> None:
    """As ``add_up``, with minima for sums."""
    for index in range(1, work.sharing.size):
        other = at(memory, index * work.sharing.stride)
        for j in range(0, size, LANES):
            store(memory, j, minimum(load(memory, j), load(other, j)))


@routine
def is_interrupted(work: Work) -> bool:
    """Count an iteration. A sample can take too long for Ctrl-C to wait for."""
    return sees_interrupt(work.context.watch, 1)
