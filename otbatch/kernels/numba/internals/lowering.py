"""From a typed routine to LLVM code, in a quarter of the instructions that Numba would emit.

The time of a compilation follows that number. Most of Numba's instructions count references, pass
exceptions on, or take tuples apart, and routines need none of that.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, lowering
from numba.core.ir import Assign, Expr, Var

from .references import ADDRESS, Reference, new_cell

_LOOP_STEPS = ("getiter", "iternext", "pair_first", "pair_second")


def function_type(context: Any, signature: Any) -> Any:
    """As in Numba's convention, the places for a result and an exception come first."""
    result = ir.PointerType(context.get_return_type(signature.return_type))
    exception = context.call_conv.get_function_type(types.none, ()).args[1]
    arguments = map(context.get_value_type, signature.args)
    return ir.FunctionType(ir.IntType(32), [result, exception, *arguments])


def emit_call(context: Any, builder: Any, callee: Any, signature: Any, values: Any) -> Any:
    """Call an LLVM function of that type. Routines raise nothing, so its status is not read."""
    result_type = context.get_return_type(signature.return_type)
    result = new_cell(builder, result_type)
    exception = new_cell(builder, ADDRESS)
    exception = builder.bitcast(exception, callee.function_type.args[1])
    builder.call(callee, [result, exception, *values])
    if signature.return_type == types.none:
        return context.get_dummy_value()
    returned = builder.load(result, typ=result_type)
    return context.get_returned_value(builder, signature.return_type, returned)


def _is_phi(statement: Any) -> bool:
    is_expression = isinstance(statement, Assign) and isinstance(statement.value, Expr)
    return is_expression and statement.value.op == "phi"


class RoutineLowering(lowering.Lower):
    """For a function in SSA form. A variable is an LLVM value, and only a phi has a cell."""

    def __init__(self, context: Any, library: Any, description: Any, function_ir: Any) -> None:
        self._values: dict[str, Any] = {}
        self._cells: dict[str, Any] = {}
        self._labels = {block: label for label, block in function_ir.blocks.items()}
        super().__init__(context, library, description, function_ir)
        self.context = context  # Numba has made a copy, which would remember nothing

    def init(self) -> None:
        """Numba would find the variables that need no cell."""

    def lower(self) -> None:
        self.lower_normal_function(self.fndesc)
        self.library.add_ir_module(self.module)

    def setup_function(self, description: Any) -> None:
        kind = function_type(self.context, description.restype(*description.argtypes))
        self.function = ir.Function(self.module, kind, description.mangled_name)
        self.function.attributes.add("alwaysinline" if description.inline else "noinline")
        for argument, own in zip(self.function.args[2:], description.argtypes, strict=True):
            # Without this promise, a loop would load a tuple's fields again after each store.
            if isinstance(own, Reference) and not description.inline:
                argument.add_attribute("noalias")
        self.builder = ir.IRBuilder(self.function.append_basic_block("entry"))
        self.call_helper = self.call_conv.init_call_helper(self.builder)

    def extract_function_arguments(self) -> None:
        self.fnargs = self.function.args[2:]

    def loadvar(self, name: str) -> Any:
        return self._values[name]

    def lower_block(self, block: Any) -> None:
        for statement in block.body[:-1]:
            self.loc = statement.loc
            if isinstance(statement, Assign):
                name = statement.target.name
                self._values[name] = self.lower_assign(self.typeof(name), statement)
            else:
                self.lower_inst(statement)
        for name, source in self._outgoing_values(block):
            self.builder.store(self._cast_var(source, self.typeof(name)), self._cell(name))
        self.lower_inst(block.terminator)

    def _cell(self, name: str) -> Any:
        if name not in self._cells:
            kind = self.context.get_value_type(self.typeof(name))
            self._cells[name] = new_cell(self.builder, kind)
        return self._cells[name]

    def _outgoing_values(self, block: Any) -> Iterator[tuple[str, Any]]:
        """The phis of the blocks that follow, each with the variable that this block gives it."""
        for label in block.terminator.get_targets():
            for phi in filter(_is_phi, self.blocks[label].body):
                place = phi.value.incoming_blocks.index(self._labels[block])
                source = phi.value.incoming_values[place]
                if isinstance(source, Var):  # otherwise it is not defined on this path
                    yield phi.target.name, source

    def lower_assign(self, kind: Any, statement: Any) -> Any:
        if _is_phi(statement):
            return self.builder.load(self._cell(statement.target.name))
        return super().lower_assign(kind, statement)

    def lower_binop(self, kind: Any, expression: Any, operator: Any) -> Any:
        """Numba would resolve the operands' types again."""
        call = self.fndesc.calltypes[expression]
        operands = list(map(self._cast_var, (expression.lhs, expression.rhs), call.args))
        result = self.context.get_function(operator, call)(self.builder, operands)
        return self.context.cast(self.builder, result, call.return_type, kind)

    def lower_expr(self, kind: Any, expression: Any) -> Any:
        if expression.op == "call" and isinstance(kind, types.RangeType):
            return self._lower_range(kind, expression.args)
        if expression.op in _LOOP_STEPS:
            return self._lower_loop_step(kind, expression.op, expression.value.name)
        return super().lower_expr(kind, expression)

    def _pack(self, kind: Any, fields: Sequence[Any]) -> Any:
        return cgutils.make_anonymous_struct(
            self.builder, fields, self.context.get_value_type(kind)
        )

    def _lower_range(self, kind: Any, arguments: Sequence[Any]) -> Any:
        bounds = [self._cast_var(argument, kind.dtype) for argument in arguments]
        integer = bounds[0].type
        start, stop = (integer(0), bounds[0]) if len(bounds) == 1 else bounds[:2]
        return self._pack(kind, [start, stop, bounds[2] if len(bounds) == 3 else integer(1)])

    def _lower_loop_step(self, kind: Any, operation: str, name: str) -> Any:
        """Of a loop over a range, which is the only loop that routines have besides ``while``."""
        builder, operand = self.builder, self.loadvar(name)
        if operation in ("pair_first", "pair_second"):  # the index, and whether it is in the range
            return builder.extract_value(operand, int(operation == "pair_second"))
        if not isinstance(self.typeof(name), types.RangeType | types.RangeIteratorType):
            raise TypeError(f"A routine can loop over a range, but not over {self.typeof(name)}.")
        stop, step = builder.extract_value(operand, 1), builder.extract_value(operand, 2)
        if operation == "getiter":
            cell = new_cell(builder, stop.type)
            builder.store(builder.extract_value(operand, 0), cell)
            return self._pack(kind, [cell, stop, step])
        cell = builder.extract_value(operand, 0)
        index = builder.load(cell, typ=stop.type)
        builder.store(builder.add(index, step, flags=["nsw"]), cell)
        is_rising = builder.icmp_signed(">", step, step.type(0))
        is_below, is_above = (builder.icmp_signed(order, index, stop) for order in "<>")
        return self._pack(kind, [index, builder.select(is_rising, is_below, is_above)])
