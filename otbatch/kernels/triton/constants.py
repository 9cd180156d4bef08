"""The solver's constants, in the form that a Triton kernel can read."""

import math

import torch
import triton.language as tl

from ...algorithm import schedule
from ...core import precision, status

_SINGLE = torch.finfo(torch.float32)

# Triton would compile a kernel again whenever one of these became 1 or a multiple of 16.
PLAIN_INTEGERS = (
    *("n", "m", "budget", "patience", "trial_patience"),
    *("cost_stride", "a_stride", "b_stride", "reg_stride", "cotangent_stride"),
    *("has_init", "symmetric", "wants_cost", "must_converge", "of_linear", "of_log", "count"),
)

LOG2_E = tl.constexpr(1 / math.log(2))
INF = tl.constexpr(math.inf)
TINY = tl.constexpr(_SINGLE.tiny)
LARGEST = tl.constexpr(_SINGLE.max)
LARGEST_SCALE = tl.constexpr(math.sqrt(_SINGLE.max))
LIGHTEST = tl.constexpr(math.sqrt(_SINGLE.tiny))  # a lighter column would underflow in the kernel
FAR = tl.constexpr(1e30)  # stands for infinity where a difference must not be NaN
EXACT = tl.constexpr(0.25 / _SINGLE.eps)  # sums of integers up to this do not round
LARGEST_LOG = tl.constexpr(1e18)  # beyond any C / reg that a plan resolves, yet finite if squared
LARGEST_BITS = tl.constexpr(100.0)  # of a mass or a ratio of masses, which float32 then holds
LEAST_SOFTNESS = tl.constexpr(1e-10)  # reg / rho. A logarithm's rounding is divided by it.
WIDEST_PRICES = tl.constexpr(1e3)  # in reg: the rounding of terms this large is 1e-4 of a gradient
EPSILON = tl.constexpr(_SINGLE.eps)
RESOLVABLE = tl.constexpr(precision.LIMITS[torch.float64].resolvable)
FLOAT32_DISTANCES = tl.constexpr(precision.FLOAT32_DISTANCES)
SLOTS = tl.constexpr(8)  # HISTORY, up to a power of two
ROUNDING = tl.constexpr(schedule.NOISE * _SINGLE.eps)  # in a marginal
SLACK = tl.constexpr(4 * schedule.NOISE * _SINGLE.eps)
LONGEST_STEP = tl.constexpr(schedule.LONGEST_STEP * -math.log2(_SINGLE.tiny))

FIRST_RATIO = tl.constexpr(schedule.FIRST_RATIO)
COOLING = tl.constexpr(schedule.COOLING)
LOG_COOLING = tl.constexpr(math.log(schedule.COOLING))
LAST_STAGE = tl.constexpr(schedule.LAST_STAGE)
STAGE_SLOPE = tl.constexpr(schedule.STAGE_SLOPE)
LEAST_STAGE_TOL = tl.constexpr(schedule.LEAST_STAGE_TOL)
STAGE_TOL = tl.constexpr(schedule.STAGE_TOL)
HOTTEST = tl.constexpr(schedule.HOTTEST)
FAR_GAP = tl.constexpr(schedule.FAR_GAP)
RUNGS = tl.constexpr(schedule.RUNGS)
DEEP_TRIAL = tl.constexpr(schedule.DEEP_TRIAL)
FAR_WINDOW = tl.constexpr(schedule.FAR_WINDOW)
FAR_PROGRESS = tl.constexpr(schedule.FAR_PROGRESS)
REHEATING = tl.constexpr(schedule.REHEATING)
OVERHEATING = tl.constexpr(schedule.OVERHEATING)
FLATTENING = tl.constexpr(schedule.FLATTENING)
WARM_RANGE = tl.constexpr(schedule.WARM_RANGE)
WARM_RANGE_PAID = tl.constexpr(schedule.WARM_RANGE_PAID)
PLATEAU_BAND = tl.constexpr(schedule.PLATEAU_BAND)
COLD_ERROR = tl.constexpr(schedule.COLD_ERROR)
WARM_WINDOW = tl.constexpr(schedule.WARM_WINDOW)
WARM_RESERVE = tl.constexpr(schedule.WARM_RESERVE)
WARM_PROGRESS = tl.constexpr(schedule.WARM_PROGRESS)
FAR_RESERVE = tl.constexpr(schedule.FAR_RESERVE)
SOFT_RANGE = tl.constexpr(schedule.SOFT_RANGE)
SOFT_AIM = tl.constexpr(schedule.SOFT_AIM)
LEAST_SOFT_AIM = tl.constexpr(schedule.LEAST_SOFT_AIM)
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
