"""Several threads on one large sample. One runs the algorithm, and all share its passes.

A *pass* visits every pair of bins. Each thread takes a *part*: a range of rows, for which it has
its own copy of the scratch memory. So a pass writes what is per row to the common vectors, and all
else, such as column sums, to ``mine(part, ...)``. The caller then combines the parts, in order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin

from . import internals, subnormals
from .blocks import padded
from .grid.lattice import Lattice
from .jit import routine
from .scratch import Work
from .simd import I64, LANES, Pointer, at, load, minimum, store
from .threads import Watch, sees_interrupt

_I32 = ir.IntType(32)
_ADDRESS = ir.PointerType(ir.IntType(8))
_TASK = ir.FunctionType(ir.VoidType(), [_ADDRESS])
_START = ir.FunctionType(ir.VoidType(), [ir.PointerType(_TASK), _ADDRESS, _I32, _I32])


class Team(NamedTuple):
    size: int
    start: int
    """The address of ``GOMP_parallel``. A team of one does not use it."""
    stride: int
    """From one thread's floats to the next's."""
    kept_rows: int
    """How many rows of its cost and kernel a part stores. It computes the others at each visit."""
    watch: Any
    """A ``threads.Watch``, as a plain tuple."""


class Part(NamedTuple):
    first: int
    end: int
    offset: int
    """Of its scratch memory."""


@routine
def part_of(work: Work, index: int) -> Part:
    if work.team is None:
        return Part(0, work.n, 0)
    height = padded((work.n + work.team.size - 1) // work.team.size)
    return Part(index * height, min((index + 1) * height, work.n), index * work.team.stride)


@routine
def mine(part: Part, memory: Pointer) -> Pointer:
    """The part's own copy of this scratch memory."""
    return at(memory, part.offset)


def in_parts(function: Callable[..., None]) -> Any:
    """Compile a pass ``function(work, index, ...)``, which kernels call as ``function(work, ...)``.

    The call returns once the function has run for the index of every part.
    """
    compiled = routine(function)

    def every_part(*arguments: Any) -> None:
        raise NotImplementedError("only compiled code calls a pass")

    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        work_type, *other_types = call.args
        kinds = (work_type, types.int64, *other_types)

        def emit_part(builder: Any, index: Any, values: Any) -> None:
            internals.emit_call(context, builder, compiled, kinds, [values[0], index, *values[1:]])

        if work_type.record[Work._fields.index("team")] == types.none:
            emit_part(builder, I64(0), values)
        else:
            team = internals.load_field(context, builder, work_type, values[0], "team")
            _emit_fork(builder, team, values, emit_part)
        return context.get_dummy_value()

    internals.declare_type(every_part, lambda *_: types.none)
    lower_builtin(every_part, types.VarArg(types.Any))(lower)
    return every_part


def _emit_fork(builder: Any, team: Any, values: Any, emit_part: Callable[..., None]) -> None:
    """Have the team run a task that takes the next part, until none is left."""
    size, start = (builder.extract_value(team, Team._fields.index(k)) for k in ("size", "start"))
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

    with builder.goto_entry_block():
        room = builder.alloca(layout)
    packed = layout(None)
    for k, value in enumerate(contents):
        packed = builder.insert_value(packed, value, k)
    builder.store(packed, room)
    address = builder.bitcast(room, _ADDRESS)
    with builder.if_else(builder.icmp_signed(">", size, I64(1))) as (together, alone):
        with together:
            parallel = builder.inttoptr(start, ir.PointerType(_START))
            builder.call(parallel, [task, address, builder.trunc(size, _I32), _I32(0)])
        with alone:
            builder.call(task, [address])


@routine
def add_up(work: Work, memory: Pointer, size: int) -> None:
    """Add the other parts' copies of these whole vectors to the first one's."""
    if work.team is not None:
        for index in range(1, work.team.size):
            other = at(memory, index * work.team.stride)
            for j in range(0, size, LANES):
                store(memory, j, load(memory, j) + load(other, j))


@routine
def take_least(work: Work, memory: Pointer, size: int) -> None:
    """As ``add_up``, with minima for sums."""
    if work.team is not None:
        for index in range(1, work.team.size):
            other = at(memory, index * work.team.stride)
            for j in range(0, size, LANES):
                store(memory, j, minimum(load(memory, j), load(other, j)))


@routine
def is_interrupted(work: Work) -> bool:
    """Count a sweep. A team's sample, or a grid's, can take too long for Ctrl-C to wait for."""
    if work.team is not None:
        return sees_interrupt(Watch(*work.team.watch))
    if work.lattice is not None:
        return sees_interrupt(Watch(*Lattice(*work.lattice).watch))
    return False
