"""The kernel of ``Engine.solve_system``, for the samples that the rule takes."""

import math

from .adjoint import conjugate_gradients, load_plan
from .blocks import fill
from .components import ADJOINT, KERNEL_MATRIX
from .inputs import number, row
from .internals.annotations import Doubles2D, Indices
from .internals.references import by_reference
from .jit import kernel
from .sample import scale_of
from .scratch import Setting, make_work, system_in
from .turns import FIRST_TURN, next_turn


@kernel("higher derivatives", needs=[KERNEL_MATRIX, ADJOINT])
def solve_systems(
    cursor: Indices,
    setting: Setting,
    potentials_g: Doubles2D,
    rights: Doubles2D,
    budget: int,
    tol: float,
    solutions: Doubles2D,
) -> bool:
    """Solve those of the cursor's samples. Return True once there are no more."""
    turn, steps = FIRST_TURN, 0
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
        is_usable, _ = load_plan(work, g, scale) if is_solved else (False, 0.0)
        if not is_usable:
            continue
        system = system_in(work.shared, work.width)
        right, solution = row(rights, turn.sample), row(solutions, turn.sample)
        for j in range(work.width):
            system.residual[j] = right[work.columns[j]] if j < work.m else 0.0
        fill(system.allowed, work.width, math.inf)
        norm, steps = conjugate_gradients(work, system, 1.0, budget, tol)
        for j in range(work.m if norm <= tol else 0):
            solution[work.columns[j]] = system.unknowns[j]
