"""The constants of the accelerated iteration, which every engine but the reference shares.

docs/internals.md describes the iteration. Steps are in units of ``reg``.
"""

from typing import Any

# Annealing. Below a ratio range(C) / reg of FIRST_RATIO it saves no sweeps, so it starts there.
FIRST_RATIO = 40.0
COOLING = 4.0  # each stage divides reg by this
LAST_STAGE = 1.5  # a stage within this factor of the requested reg is not worth its own kernel
# A stage ends at this error. Misplaced mass costs the later stages in proportion to how much
# colder they are, so the error is STAGE_SLOPE over the whole cooling, within these bounds.
STAGE_SLOPE, LEAST_STAGE_TOL, STAGE_TOL = 1.0, 2e-4, 5e-2
HOTTEST = 1e12  # times reg. A hotter stage leaves potentials that round, and is a last resort.

# Far costs, such as masks and outliers. Annealing from them would leave potentials of their size,
# which round away the plan. So it starts from the near costs, and that start is on trial.
FAR_GAP = 64.0  # a cost is far if it is this many times above the near ones, with none between
RUNGS = 12  # passes in search of such a gap; any two of them climb by FAR_GAP or more
# The trial passes at an error within tol, which shows that the near costs admit a plan. If they do
# not, the error stops at exactly the mass that is left over. Cold stages can stall for other
# reasons, so a trial that starts above DEEP_TRIAL * reg is decided in its first stage.
DEEP_TRIAL = 6.0
FAR_WINDOW = 8  # sweeps
FAR_PROGRESS = 0.99  # each window must bring the error below this share of the last one's
# After a failed trial, annealing starts again from higher up, with every stage run to tol.
FLATTENING = 64.0  # the first factor. Near costs are then flat, so only the far ones can stall it.
REHEATING = 1e6  # each later factor
OVERHEATING = 16.0  # the last start is this far above the usual one: far costs carry mass at once
# Each cooling would raise the small flow over a far cost to the power COOLING. So those stages
# start from potentials extrapolated along a line in eps, which keeps such a flow as it is.

# A warm start is on trial too, and is dropped for a cold one if it fails.
WARM_RANGE = 8.0  # its range is at most this many times that of the costs, as a solution's is
COLD_ERROR = 0.5  # its first sweep misplaces less than this share of the mass
WARM_WINDOW = 4  # sweeps, and twice as many more for each cooling after the first that it saves
WARM_PROGRESS = 0.5
# Below this error a cold start would be as slow, so a warm one fails only as a cold one would.
WARM_ENOUGH = 3e-3
RESTART_WINDOWS = 4  # no trial fails once the budget has fewer windows left than this

# Stopping. A little misplaced mass can be much of a loss if it has far to go. So the loss's own
# error, estimated from the potentials, must be within LOSS_SLACK * max(tol, LOSS_TOL) of its size.
LOSS_SLACK = 2.0
LOSS_TOL = 1e-4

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


def trial_patience(n_iter: int) -> int:
    """The most sweeps that a first stage on trial gets. It needs a few windows."""
    return stage_patience(4 * n_iter)


def is_plausible_start(extent: Any, spread: Any, reg: Any) -> Any:
    """Whether a potential with this range may be near a solution. It takes numbers or tensors."""
    return extent <= WARM_RANGE * (spread + reg)


def loss_tolerance(tol: float) -> float:
    """The relative error of the losses at which a sample may stop."""
    return LOSS_SLACK * max(tol, LOSS_TOL)


def newton_products(n_iter: int) -> int:
    """The most conjugate-gradient steps, each as dear as a sweep, within one of Newton's steps."""
    return n_iter // 5


def direct_after(columns: int) -> int | None:
    """After how many sweeps a dense factorisation is the cheaper way on, if it ever is.

    Annealing takes up to 200, and twenty Newton steps cost about two sweeps per column.
    """
    return 200 + 2 * columns if columns <= 1024 else None
