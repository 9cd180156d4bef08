"""The constants of the accelerated iteration, which every engine but the reference shares.

docs/internals.md describes the iteration. Steps are in units of ``reg``; an engine that works in
bits multiplies them by ``log2(e)``.
"""

from typing import Any, NamedTuple

from torch import Tensor

# Annealing. Below a ratio range(C) / reg of FIRST_RATIO it saves no iterations, so it starts there.
FIRST_RATIO = 40.0
COOLING = 4.0  # each stage divides reg by this
LAST_STAGE = 1.5  # a stage within this factor of the requested reg is not worth its own kernel
# A stage ends at this error. Misplaced mass costs the later stages in proportion to how much
# colder they are, so the error is STAGE_SLOPE over the whole cooling, within these bounds.
STAGE_SLOPE, LEAST_STAGE_TOL, STAGE_TOL = 1.0, 2e-4, 5e-2
HOTTEST = 1e12  # times reg. A hotter start leaves potentials that round, and is a last resort.

# Trials. A start that may be wrong is on trial until its error reaches tol. It fails when a window
# of iterations ends on a plateau: near the least error so far, and with too little progress in
# that.
PLATEAU_BAND = 1.02  # an error further above the least one means that the iterate is still moving

# Far costs, such as masks and outliers. Annealing from them would leave potentials of their size,
# which round away the plan. So it starts from the near costs, on trial. If those admit no plan, the
# error levels off at the mass that is left over.
FAR_GAP = 64.0  # a cost is far if it is this many times above the near ones, with none between
RUNGS = 12  # passes in search of such a gap; any two of them climb by FAR_GAP or more
# Cold stages have plateaus of their own. So a trial that starts above DEEP_TRIAL * reg stays in its
# first stage until it is decided, and is dropped if that takes more than `trial_patience`.
DEEP_TRIAL = 6.0
FAR_WINDOW = 8  # iterations
FAR_PROGRESS = 0.99  # each window must bring the error below this share of the last one's
FAR_RESERVE = 2  # a restart is useless unless this many times the iterations so far are left for it

# Reheating: after such a trial has failed, annealing starts again from higher up. Each stage then
# runs to tol. The next starts from potentials extrapolated along a line in eps, because plain
# cooling would raise the small flow over a far cost to the power COOLING.
FLATTENING = 64.0  # the first factor. Near costs are then flat, so only the far ones can stall it.
REHEATING = 1e6  # each later factor
OVERHEATING = 16.0  # the last start is this far above the usual one: far costs carry mass at once

# A warm start is on trial too, and gives way to a cold one if it fails.
COLD_ERROR = 0.5  # its first iteration must misplace less than this share of the mass
# Its range must be explained by that of the near costs, or else by a loss that pays far ones.
# Blocks that are set further apart than that would show no error, but round the loss away.
WARM_RANGE = 100.0  # times the costs' range: potentials can add up along a chain of pairs
WARM_RANGE_PAID = 1000.0  # times the loss
WARM_WINDOW = 4  # iterations, times 1, 3, 5 and so on if a cold start would cool 1, 2, 3 times
WARM_PROGRESS = 0.8
WARM_RESERVE = 6  # as FAR_RESERVE. It is larger, since a slow warm start is still a fair answer.

# A coarser problem is solved to this error, or to tol if that is larger.
COARSE_TOL = 1e-3

# Stopping. A little misplaced mass can be much of a loss if it has far to go. So the loss's own
# error, estimated from the potentials, must be within LOSS_SLACK * max(tol, LOSS_TOL) of its size.
LOSS_SLACK = 2.0
LOSS_TOL = 1e-4
# Under soft constraints, the gradient of `linear` changes by about range(C) / rho as a flow between
# blocks passes reg / rho. Where that change counts, samples go on to resolve such flows.
SOFT_RANGE = 1e-3  # the least range(C) / rho that counts
SOFT_AIM = 100.0  # they stop at tol times this times reg / rho, if that is smaller than tol
LEAST_SOFT_AIM = 1e-6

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
STEEPEST_LINK = 2.0  # a step along a line changes by less between neighbours, or it is not linear
NOISE = 8.0  # roundings by which the dual objective may drop, and a marginal may be off

# Over-relaxation. Where an extrapolation costs more than an iteration, these steps follow each, as
# multiples of the plain one. With the plain step that ends them they damp every fast mode, and do
# about as well per iteration as extrapolating each time. Only the last may be 1.
RELAXATIONS = (2, 4, 1)
WIDEST_RATIO = 2.0  # only so much of a marginal's ratio to its target is amplified

# For kernels held in the results' dtype, as shares of its exponent range: 126 bits in float32. An
# accepted iterate stays within 16 bits of where it was absorbed, so what the kernel lost to
# underflow is 2**(2 * 16 - 126), far below the lightest column at 2**-63.
DRIFT = 1 / 8
LONGEST_STEP = 1 / 5

NEWTON_STEPS = 100  # or an eighth of a larger budget; most samples need under 70
NEWTON_BUDGET = 500  # a smaller n_iter asks for speed, and Newton's steps are slow

# Adjoint systems. The gradient of a plan or a potential is a difference of terms that are
# range(C) / reg times larger than itself, so their systems are solved this much further than tol.
CANCELLATION = 1e-4
# In an unbalanced problem, each block of the plan has a mode whose eigenvalue is about reg / rho.
# Only the gradient in the weights sees it, and needs a residual this far below that.
SLOW_MODE = 1e-4

# Sensitive outputs are those that follow the potentials themselves: `f`, `g`, `log_plan` and every
# gradient in the weights. A sample is refined if its marginal error may have moved them too far.
SENSITIVE_RTOL = 1e-2
SYSTEM_SHARE = 0.25  # of that error, which is left to the adjoint system
COLUMN_SLACK = 10.0  # times its target: each column's residual in that system, however light it is
NEGLIGIBLE_MASS = 1e-13  # float64 does not tell a flow of this share of the mass from none

# A divergence of s times reg and the mass is a difference of terms of order 1. Its gradient in the
# points is of order sqrt(s), and its other gradients can be as small as s. So the terms are solved
# to this multiple of s.
DIVERGENCE_TOL = 5e-4
LEAST_DIVERGENCE_TOL = 1e-12
# Weights that were rounded to float32 can leave this much mass on the wrong side of a mask.
ROUNDED_MASS = 2e-7


def system_tolerance(output: str, tol: float) -> float:
    """The relative residual that an output's system aims at, if its dtype gets there."""
    return tol if output == "linear" else tol * CANCELLATION


class Allowance(NamedTuple):
    """The error that an entry of ``g / reg`` may have is the smaller of these."""

    relative: float
    """To the entry's distance from the mean, plus the mean of those distances. The same must hold
    for the means of the errors and the distances under the masses."""
    absolute: float


def promises_accuracy(tol: float) -> bool:
    """Whether sensitive outputs are refined. A tol above the default asks for speed instead."""
    return 0 < tol <= LOSS_TOL


def allowance(output: str, role: str) -> Allowance:
    """What this output tolerates.

    The gradient of ``regularized`` is ``g`` itself, so the estimate of its error need only stay in
    its linear range. That of ``linear`` is off by the error times the cost of the pairs that link
    the blocks: some ten ``reg``, or at an empty bin a share of the gradient. The other outputs
    follow ``exp(g / reg)``.
    """
    if output == "regularized" and role != "alone":  # a divergence takes most of g off again
        return Allowance(relative=SENSITIVE_RTOL / 20, absolute=0.2)
    if output == "regularized":
        return Allowance(relative=SENSITIVE_RTOL / 2, absolute=0.2)
    if output == "linear":
        return Allowance(relative=SENSITIVE_RTOL / 10, absolute=0.025)
    return Allowance(relative=SENSITIVE_RTOL / 3, absolute=SENSITIVE_RTOL / 3)


def linear_gradient_scale(loss: Any, magnification: Any) -> Any:
    """The most that an entry of ``g / reg`` counts for in the relative allowance of ``linear``.

    If ``a`` is close to ``b``, the gradient can be as small as the loss, and far smaller than
    ``g``. Its error also grows with the cost of the pairs that link the plan's blocks, which rises
    with the magnification. The constants are fitted to clusters that trade 1e-9 to 1e-3 of their
    mass. The arguments are numbers or tensors.

    Args:
        loss: ``linear`` over the mass, less the least cost, in units of ``reg``.
        magnification: The largest error of ``g / reg``, over the marginal error.
    """
    return 10 * (abs(loss) + 1e-3) / (1 + magnification) ** 0.25


def divergence_tolerance(size: Tensor, in_weights: bool) -> Tensor:
    """The error at which its terms may stop, given the divergence over reg and the mass.

    Args:
        in_weights: Whether a gradient in the weights may follow. The potentials magnify the error,
            and the more so as the plan nears a permutation, so that needs a far smaller one.
    """
    tol = DIVERGENCE_TOL * size
    if in_weights:
        tol = tol * (tol / LOSS_TOL).square().clamp_max(1)
    return tol.clamp_min(LEAST_DIVERGENCE_TOL)


def misses(error: Tensor, own_tol: Tensor) -> Tensor:
    """Whether an error that is within tol, but not within the sample's own, is worth a report."""
    return error > own_tol.clamp_min(ROUNDED_MASS)


def stage_patience(n_iter: int) -> int:
    """The most iterations that an annealing stage gets. A dozen stages fit any budget."""
    return max(1, min(40, n_iter // 12))


def trial_patience(n_iter: int) -> int:
    """The most iterations that a first stage on trial gets. It needs a few windows."""
    return stage_patience(4 * n_iter)


def is_plausible_start(extent: Any, spread: Any, reg: Any, loss: Any) -> Any:
    """Whether a potential with this range may be near a solution. It takes numbers or tensors."""
    return extent <= WARM_RANGE * (spread + reg) + WARM_RANGE_PAID * loss


def loss_tolerance(tol: float) -> float:
    """The relative error of the losses at which a sample may stop."""
    return LOSS_SLACK * max(tol, LOSS_TOL)


def newton_products(n_iter: int) -> int:
    """The most conjugate-gradient steps, each as dear as an iteration, within one of Newton's steps."""
    return n_iter // 2


def direct_after(columns: int) -> int | None:
    """After how many iterations a dense factorisation is the cheaper way on, if it ever is.

    Annealing takes up to 200, and twenty Newton steps cost about two iterations per column.
    """
    return 200 + 2 * columns if columns <= 1024 else None
