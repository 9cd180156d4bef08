"""The constants of the accelerated iteration, which every engine but the reference shares.

docs/internals.md describes the iteration. Steps are in units of ``reg``.
"""

# Annealing. Below a ratio range(C) / reg of FIRST_RATIO it saves no sweeps, so it starts there.
FIRST_RATIO = 40.0
COOLING = 4.0  # each stage divides reg by this
LAST_STAGE = 1.5  # a stage within this factor of the requested reg is not worth its own kernel
# A stage ends at this error. Misplaced mass costs the later stages in proportion to how much
# colder they are, so the error is STAGE_SLOPE over the whole cooling, within these bounds.
STAGE_SLOPE, LEAST_STAGE_TOL, STAGE_TOL = 1.0, 2e-4, 5e-2
COLD_ERROR = 0.5  # a warm start that misplaces this much mass is dropped

# Anderson acceleration.
HISTORY = 7  # more does not help; with the current residual it fills eight SIMD lanes
RIDGE = 1e-5  # relative to the Gram diagonal; a hundred float32 roundings keep it definite
# Where the residual stops changing, far clusters are waiting to trade mass, and the history says
# nothing. These two then make the extrapolation their ratio times the last step, forwards.
PLATEAU_BIAS = 1e-4  # above the rounding of a float32 residual
PLATEAU_RIDGE = 1e-7
FIRST_RADIUS = 5.0  # of the trust region on an extrapolation's largest entry
LEAST_RADIUS = 0.3  # below this an extrapolation is no better than the plain step
GROWTH = 2.0  # of the radius, after an accepted step
SHRINKAGE = 3.0  # and after a rejected one
NOISE = 8.0  # roundings by which the dual objective may drop, and a marginal may be off

# Over-relaxation. Where an extrapolation costs more than a sweep, these steps follow each, as
# multiples of the plain one. With the plain step that ends them they damp every fast mode, and do
# about as well per sweep as extrapolating each time. Only the last may be 1.
RELAXATIONS = (2, 4, 1)
WIDEST_RATIO = 2.0  # only so much of a marginal's ratio to its target is amplified

# For kernels held in the results' dtype, as shares of its exponent range: 126 bits in float32. An
# accepted iterate stays within 16 bits of where it was absorbed, so what the kernel lost to
# underflow is 2**(2 * 16 - 126), far below the lightest column at 2**-63.
DRIFT = 1 / 8
LONGEST_STEP = 1 / 5


def stage_patience(n_iter: int) -> int:
    """The most sweeps that an annealing stage gets. A dozen stages fit any budget."""
    return max(1, min(40, n_iter // 12))


def direct_after(columns: int) -> int | None:
    """After how many sweeps a dense factorisation is the cheaper way on, if it ever is.

    Annealing takes up to 200, and twenty Newton steps cost about two sweeps per column.
    """
    return 200 + 2 * columns if columns <= 1024 else None
