"""The accelerated iteration, which every engine but the reference shares, and its constants.

Its iterate is ``g``. The package's docstring defines the *plain step* and the *error*.

1. Annealing starts at a large regularisation ``eps``, and lowers it to ``reg``. A *stage* is the
   iterations at one ``eps``, and ends at a small error. ``starts`` chooses the first ``eps``.
2. Anderson acceleration extrapolates from the last plain steps, within a trust region. A step that
   lowers the dual objective is undone, and the plain one is taken instead.
3. Over-relaxation follows each extrapolation with multiples of the plain step, under the same test.
   These iterations stay out of the log domain, and cost a fraction of an extrapolation.
4. A sample stops after a plain step within ``tol``, once its duality gap is also small against its
   loss. See ``progress`` and ``accuracy``.
5. Newton's method takes the samples that are left late in the budget, and what then remains of a
   sample's budget goes to steps 2 to 4 again. See ``routing.forward``.

The engines differ on purpose:

- Torch over-relaxes below about 2^20 pairs and Numba up to 2^14, since their extrapolations differ
  in cost. Triton never does.
- Only torch accepts an error above ``tol`` that is due to rounding; see ``progress``.
- Torch changes stage only every third iteration, since that rebuilds the kernels of a whole chunk.
- Triton never starts again at a larger ``eps``. It leaves a sample to torch if a start on trial has
  not reached ``tol`` after 256 iterations.

Steps are in units of ``eps``. An engine that works in bits multiplies them by ``log2(e)``.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ..core.problem import Settings

# Annealing.
FIRST_RATIO = 40.0  # range(C) / eps in the first stage. A larger eps would save no iterations.
BURST_RATIO = 150.0  # the same for bursts of Newton steps, which cost far more per stage
COOLING = 4.0  # each stage divides eps by this
LAST_STAGE = 1.5  # a stage within this factor of reg is skipped: it is not worth its own kernel
# A stage ends at the error STAGE_TOL_FACTOR * reg / (the first eps), clamped to the two bounds. The
# colder the later stages are, the more iterations they need to remove an error that is left.
STAGE_TOL_FACTOR, LEAST_STAGE_TOL, STAGE_TOL = 1.0, 2e-4, 5e-2
HOTTEST = 1e12  # the largest first eps / reg, except as a last resort: its potentials would round

# A start on trial (see `starts`) fails if a window of iterations ends on a plateau: the least error
# so far has fallen too little in that window, and the present error is within this factor of it. A
# larger one means that the iterate is still moving.
PLATEAU_BAND = 1.02

# Far costs, such as masks and outliers, which a cold start ignores; see `starts`. If the other,
# near costs admit no plan, the error levels off at the mass that has no near partner.
FAR_GAP = 64.0  # a cost is far if it is this many times above the near ones, with none between
FAR_GAP_PASSES = (
    12  # passes in search of that gap. Any two raise the near range by FAR_GAP or more.
)
# Stages at a small eps have plateaus of their own. So a trial that starts above DEEP_TRIAL * reg
# stays in its first stage until it is decided. After `trial_patience` iterations, its start stands.
DEEP_TRIAL = 6.0
FAR_WINDOW = 8  # iterations in a window
FAR_PROGRESS = 0.99  # each window must bring the least error below this share of what it was
FAR_RESERVE = 2  # a sample restarts only if this many times its iterations so far are left

# Reheating: after such a trial has failed, annealing starts again from a larger eps. Each stage
# then runs to tol. The next starts from potentials that are extrapolated linearly in eps, because
# keeping them would raise the small flow over a far cost to the power COOLING.
FLATTENING = 64.0  # the first restart raises eps by this, which makes the near costs negligible
REHEATING = 1e6  # each later restart raises it by this
OVERHEATING = 16.0  # the last is at this times range(C) / FIRST_RATIO, where far costs carry mass

# A warm start is on trial too, and is replaced by a cold one if it fails.
COLD_ERROR = 0.5  # the error of its first iteration must be below this
# The range of its potential must be explained by that of the near costs, or by a loss that pays far
# ones. Blocks of the plan with potentials further apart show no error, but round the loss away.
WARM_RANGE = 100.0  # times the costs' range: potentials can add up along a chain of pairs
WARM_RANGE_PAID = 1000.0  # times the loss
WARM_WINDOW = 4  # iterations, times 1, 3, 5 and so on if a cold start would cool 1, 2, 3 times
WARM_PROGRESS = 0.8  # as FAR_PROGRESS
WARM_RESERVE = 6  # as FAR_RESERVE. It is larger, since a slow warm start is still a fair answer.

# From coarse to fine, each coarser problem is solved to this error, or to tol if that is larger.
COARSE_TOL = 1e-4

# Stopping. A little misplaced mass can be much of a loss if its costs are large. So the duality gap
# must also be below LOSS_SLACK * max(tol, LOSS_TOL) times the loss.
LOSS_SLACK = 2.0
LOSS_TOL = 1e-4
# In an unbalanced problem, the gradient of `linear` changes by about range(C) / rho as a flow
# between two blocks grows past reg / rho. Where that matters, a sample stops at a smaller error.
SOFT_RANGE = 1e-3  # it matters from this range(C) / rho on
UNBALANCED_TOL_FACTOR = 100.0  # the smaller error is this times tol * reg / rho
LEAST_UNBALANCED_TOL = 1e-6  # but no less than this

# Anderson acceleration.
HISTORY = 7  # steps that are mixed. More do not help, and one more residual fills 8 SIMD lanes.
RIDGE = 1e-5  # relative to the Gram diagonal; a hundred float32 roundings keep it definite
# While distant clusters trade no mass yet, the residual stays the same, and the mixture is
# undetermined. With these two, the extrapolation is then their ratio times the last step.
PLATEAU_BIAS = 1e-4  # in the constraint on the mixture; above the rounding of a float32 residual
PLATEAU_RIDGE = 1e-7  # relative to the Gram diagonal
FIRST_RADIUS = 5.0  # of the trust region, which bounds the largest entry of an extrapolation
LEAST_RADIUS = 0.3  # below this an extrapolation is no better than the plain step
GROWTH = 2.0  # after an accepted step, the radius is at least this times the step's length
SHRINKAGE = 3.0  # after a rejected one, it is that length over this, plus LEAST_RADIUS
STEEPEST_LINK = 2.0  # on a 1-D grid, a step is linear while neighbours' entries differ by less
NOISE = 8.0  # roundings by which the dual objective may drop, and a marginal may be off

# Over-relaxation. Where an extrapolation costs more than an iteration, each is followed by these
# multiples of the plain step. Together they damp every fast mode, and gain about as much per
# iteration as extrapolating each time. Only the last may be 1.
RELAXATIONS = (2, 4, 1)
WIDEST_RATIO = 2.0  # a column's sum over its weight is amplified only up to this factor either way

# For kernels held in the results' dtype, as shares of its exponent range: 126 bits in float32. An
# accepted iterate stays within 16 bits of where it was absorbed, so what the kernel lost to
# underflow is 2**(2 * 16 - 126), far below the lightest column at 2**-63.
DRIFT = 1 / 8  # how far the iterate may move before the kernel is rebuilt
LONGEST_STEP = 1 / 5

# Newton's method, for the samples that Anderson acceleration leaves unfinished. It needs tol > 0.
NEWTON_STEPS = 100  # or an eighth of a larger n_iter; most samples need under 70
NEWTON_BUDGET = 500  # the least n_iter. A smaller one asks for speed, and Newton's steps are slow.

# Adjoint systems. The gradient of a plan or a potential is a difference of terms that are
# range(C) / reg times larger than itself, so their systems are solved to this times tol.
CANCELLATION = 1e-4
# In an unbalanced problem, each block of the plan has a mode whose eigenvalue is about reg / rho.
# Only the gradient in the weights depends on it, and needs a residual of this times that.
SLOW_MODE = 1e-4

# Sensitive outputs are those that follow the potentials themselves: `f`, `g`, `log_plan` and every
# gradient in the weights. A sample is refined if its error may have moved them too far.
SENSITIVE_RTOL = 1e-2  # the relative error that they may have
SYSTEM_SHARE = 0.25  # the share of that which the adjoint system's residual may cause
COLUMN_SLACK = 10.0  # no column's residual, however light it is, exceeds this times the tolerance
NEGLIGIBLE_MASS = 1e-13  # float64 does not tell a flow of this share of the mass from none

# A divergence of s * reg * mass is a difference of terms with s of order 1. Its gradient in the
# points is of order sqrt(s), and its other gradients can be as small as s. So its terms are solved
# to an error of this times s.
DIVERGENCE_TOL = 5e-4
LEAST_DIVERGENCE_TOL = 1e-12
# Weights that were rounded to float32 can leave this much mass on the wrong side of a mask.
ROUNDED_MASS = 2e-7
# If a tighter solve widens the range of g by this many reg, it has sent such mass over a cost like
# 1e9, and its result is dropped.
FAR_GROWTH = SENSITIVE_RTOL / ROUNDED_MASS
# From this divergence on, over reg and the mass, the terms need no smaller error than LOSS_TOL.
LARGE_DIVERGENCE = 1.01 * LOSS_TOL / DIVERGENCE_TOL
CLOSE_WEIGHTS = 0.1  # the L1 distance, over the mass, below which the two sides are nearly equal


def system_tolerance(output: str, tol: float) -> float:
    """The relative residual to which an output's adjoint system is solved, if its dtype allows.

    A float32 kernel stops at ``TIGHTEST_TOL``, which is near the rounding of the cotangent itself.
    Only a residual above ``tol`` is reported.
    """
    return tol if output == "linear" else tol * CANCELLATION


class Allowance(NamedTuple):
    """The error that an entry of ``g / reg`` may have is the smaller of these."""

    relative: float
    """A share of the entry's distance from the mean of ``g``, plus the mean of those distances. It
    also bounds the mean error against the mean distance, both weighted by the columns' masses."""
    absolute: float


def promises_accuracy(tol: float) -> bool:
    """Whether sensitive outputs are refined. A tol above the default asks for speed instead."""
    return 0 < tol <= LOSS_TOL


def checks_close_weights(settings: Settings) -> bool:
    """Whether a sample whose weights are within ``CLOSE_WEIGHTS`` is solved beyond ``tol``."""
    is_promised = settings.role != "self" and promises_accuracy(settings.stopping_tol())
    return is_promised and settings.weights == "any" and settings.tol > ROUNDED_MASS


def allowance(output: str, role: str) -> Allowance:
    """The error in ``g`` that this output tolerates.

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
    """The error at which a divergence's terms may stop, given its value over ``reg * mass``.

    Args:
        in_weights: Whether a gradient in the weights may follow. The potentials magnify the error,
            and the more so as the plan nears a permutation, so that needs a far smaller one.
    """
    tol = DIVERGENCE_TOL * size
    if in_weights:
        tol = tol * (tol / LOSS_TOL).square().clamp_max(1)
    return tol.clamp_min(LEAST_DIVERGENCE_TOL)


def misses(error: Tensor, own_tol: Tensor) -> Tensor:
    """Whether to report an error that is within ``tol``, but not within the sample's own."""
    return error > own_tol.clamp_min(ROUNDED_MASS)


def stage_patience(n_iter: int) -> int:
    """The most iterations that an annealing stage gets. A dozen stages fit any budget."""
    return max(1, min(40, n_iter // 12))


def trial_patience(n_iter: int) -> int:
    """The most iterations that a first stage on trial gets. It needs a few windows."""
    return stage_patience(4 * n_iter)


def is_plausible_start(extent: Any, spread: Any, reg: Any, loss: Any) -> Any:
    """Whether a potential whose range is ``extent`` may be near a solution.

    ``spread`` is the range of the costs. The arguments are numbers or tensors.
    """
    return extent <= WARM_RANGE * (spread + reg) + WARM_RANGE_PAID * loss


def loss_tolerance(tol: float) -> float:
    """The relative error of the losses at which a sample may stop."""
    return LOSS_SLACK * max(tol, LOSS_TOL)


def newton_products(n_iter: int) -> int:
    """The most conjugate-gradient steps in one Newton step. Each costs about an iteration."""
    return n_iter // 2


def factorise_after(columns: int) -> int | None:
    """After how many iterations a dense factorisation becomes cheaper than more, if it does.

    Annealing takes up to 200, and twenty Newton steps cost about two iterations per column.
    """
    return 200 + 2 * columns if columns <= 1024 else None
