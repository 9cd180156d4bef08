"""The kernel of ``Engine.solve_system``, for the samples that the rule takes."""

import math
from typing import Any

from .adjoint import conjugate_gradients, load_plan
from .blocks import fill
from .inputs import number, row
from .internals import by_reference
from .jit import kernel
from .sample import scale_of
from .scratch import make_work, system_in
from .turns import FIRST_TURN, named_setting, next_turn


@kernel
def solve_systems(
    cursor: Any,
    common: Any,
    potentials_g: Any,
    rights: Any,
    budget: int,
    tol: float,
    solutions: Any,
) -> bool:
    """Solve those of the cursor's samples. Return True once there are no more."""
    setting, turn, steps = by_reference(named_setting(common)), FIRST_TURN, 0
    while True:
        turn = next_turn(cursor, setting, turn, steps)
        if turn.is_over:
            return turn.is_last
        work, g = (
            by_reference(make_work(setting, turn.sample, turn.bins)),
            row(potentials_g, turn.sample),
        )
        scale = scale_of(work, number(setting.inputs.reg, turn.sample))
        is_solved = work.n > 0 and work.m > 0 and g[work.columns[0]] < math.inf
        if not (is_solved and load_plan(work, g, scale)[0]):
            continue
        system = system_in(work.shared, work.width)
        right, solution = row(rights, turn.sample), row(solutions, turn.sample)
        for j in range(work.width):
            system.residual[j] = right[work.columns[j]] if j < work.m else 0.0
        fill(system.allowed, work.width, math.inf)
        norm, steps = conjugate_gradients(work, system, 1.0, budget, tol)
        for j in range(work.m if norm <= tol else 0):
            solution[work.columns[j]] = system.unknowns[j]
