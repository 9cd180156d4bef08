"""The solver's constants, in the form that a Triton kernel can read."""

import math

import torch
import triton.language as tl

from ...algorithm import schedule
from ...core import precision, status

_SINGLE = torch.finfo(torch.float32)

# Triton would compile a kernel again whenever one of these became 1 or a multiple of 16.
PLAIN_INTEGERS = (
    *("n", "m", "budget", "patience"),
    *("cost_stride", "a_stride", "b_stride", "reg_stride", "cotangent_stride"),
    *("has_init", "symmetric", "wants_cost", "must_converge", "of_linear", "of_log", "count"),
)

LOG2_E = tl.constexpr(1 / math.log(2))
INF = tl.constexpr(math.inf)
TINY = tl.constexpr(_SINGLE.tiny)
LARGEST = tl.constexpr(_SINGLE.max)
LARGEST_SCALE = tl.constexpr(math.sqrt(_SINGLE.max))
LIGHTEST = tl.constexpr(math.sqrt(_SINGLE.tiny))  # a lighter column would underflow in the kernel
EXACT = tl.constexpr(0.25 / _SINGLE.eps)  # sums of integers up to this do not round
LARGEST_LOG = tl.constexpr(1e18)  # beyond any C / reg that a plan resolves, yet finite if squared
EPSILON = tl.constexpr(_SINGLE.eps)
LEAST_SPREAD = tl.constexpr(precision.LEAST_FLOAT32_SPREAD)
# With a smaller budget torch would have no time to start again either, so any start is kept.
SHORTEST_TRIAL = tl.constexpr(32)
LONGEST_TRIAL = tl.constexpr(256)  # iterations, or the budget if that is smaller
SLOTS = tl.constexpr(8)  # HISTORY, up to a power of two
ROUNDING = tl.constexpr(schedule.NOISE * _SINGLE.eps)  # in a marginal
SLACK = tl.constexpr(4 * schedule.NOISE * _SINGLE.eps)
LONGEST_STEP = tl.constexpr(schedule.LONGEST_STEP * -math.log2(_SINGLE.tiny))

FIRST_RATIO = tl.constexpr(schedule.FIRST_RATIO)
COOLING = tl.constexpr(schedule.COOLING)
LAST_STAGE = tl.constexpr(schedule.LAST_STAGE)
STAGE_TOL_FACTOR = tl.constexpr(schedule.STAGE_TOL_FACTOR)
LEAST_STAGE_TOL = tl.constexpr(schedule.LEAST_STAGE_TOL)
STAGE_TOL = tl.constexpr(schedule.STAGE_TOL)
HOTTEST = tl.constexpr(schedule.HOTTEST)
FAR_GAP = tl.constexpr(schedule.FAR_GAP)
FAR_GAP_PASSES = tl.constexpr(schedule.FAR_GAP_PASSES)
WARM_RANGE = tl.constexpr(schedule.WARM_RANGE)
WARM_RANGE_PAID = tl.constexpr(schedule.WARM_RANGE_PAID)
COLD_ERROR = tl.constexpr(schedule.COLD_ERROR)
HISTORY = tl.constexpr(schedule.HISTORY)
RIDGE = tl.constexpr(schedule.RIDGE)
PLATEAU_BIAS = tl.constexpr(schedule.PLATEAU_BIAS)
PLATEAU_RIDGE = tl.constexpr(schedule.PLATEAU_RIDGE)
FIRST_RADIUS = tl.constexpr(schedule.FIRST_RADIUS / math.log(2))
LEAST_RADIUS = tl.constexpr(schedule.LEAST_RADIUS / math.log(2))
GROWTH = tl.constexpr(schedule.GROWTH)
SHRINKAGE = tl.constexpr(schedule.SHRINKAGE)

NOT_CONVERGED = tl.constexpr(status.NOT_CONVERGED)
MASS_MISMATCH = tl.constexpr(status.MASS_MISMATCH)
EMPTY = tl.constexpr(status.EMPTY)
INFEASIBLE = tl.constexpr(status.INFEASIBLE)
INVALID = tl.constexpr(status.INVALID)
