"""While a kernel runs on x86, its thread rounds subnormal results to zero.

At a small ``reg`` the products are full of them, and Intel's CPUs take a hundred times as long over
each, or up to four times as long over the whole problem. They are all below what the kernel matrix
may lose to underflow. Subnormal inputs keep their values.
"""

from typing import Any

from llvmlite import binding, ir

from .internals.references import ADDRESS, new_cell
from .simd import I64, Builder, integer_primitive

FLUSH = 1 << 15  # the bit in the control register of x86, which other processors need not set

_IS_X86 = bool(binding.get_host_cpu_features().get("sse"))
_I32 = ir.IntType(32)


def _move_register(builder: Builder, instruction: str, cell: Any) -> None:
    kind, name = ir.FunctionType(ir.VoidType(), [ADDRESS]), f"llvm.x86.sse.{instruction}"
    declared = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    builder.call(declared, [builder.bitcast(cell, ADDRESS)])


@integer_primitive
def swap_mode(builder: Builder, mode: Any) -> Any:
    """Set this thread's mode to ``FLUSH`` or 0, and return what it was."""
    if not _IS_X86:
        return mode
    cell = new_cell(builder, _I32)
    _move_register(builder, "stmxcsr", cell)
    register = builder.load(cell, typ=_I32)
    builder.store(
        builder.or_(builder.and_(register, _I32(~FLUSH)), builder.trunc(mode, _I32)), cell
    )
    _move_register(builder, "ldmxcsr", cell)
    return builder.zext(builder.and_(register, _I32(FLUSH)), I64)
