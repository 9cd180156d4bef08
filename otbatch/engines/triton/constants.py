"""The solver's constants, in the form that a Triton kernel can read."""

import math

import torch
import triton.language as tl

from ... import status
from .. import schedule

_SINGLE = torch.finfo(torch.float32)

LOG2_E = tl.constexpr(1 / math.log(2))
INF = tl.constexpr(math.inf)
TINY = tl.constexpr(_SINGLE.tiny)
LIGHTEST = tl.constexpr(math.sqrt(_SINGLE.tiny))  # a lighter column would underflow in the kernel
FAR = tl.constexpr(1e30)  # stands for infinity where a difference must not be NaN
EXACT = tl.constexpr(0.25 / _SINGLE.eps)  # sums of integers up to this do not round
LARGEST_LOG = tl.constexpr(1e4)  # beyond any kernel entry that is not zero, and finite
SLOTS = tl.constexpr(8)  # HISTORY, up to a power of two
SLACK = tl.constexpr(4 * schedule.NOISE * _SINGLE.eps)
DRIFT = tl.constexpr(schedule.DRIFT * -math.log2(_SINGLE.tiny))
LONGEST_STEP = tl.constexpr(schedule.LONGEST_STEP * -math.log2(_SINGLE.tiny))

FIRST_RATIO = tl.constexpr(schedule.FIRST_RATIO)
COOLING = tl.constexpr(schedule.COOLING)
LAST_STAGE = tl.constexpr(schedule.LAST_STAGE)
STAGE_SLOPE = tl.constexpr(schedule.STAGE_SLOPE)
LEAST_STAGE_TOL = tl.constexpr(schedule.LEAST_STAGE_TOL)
STAGE_TOL = tl.constexpr(schedule.STAGE_TOL)
COLD_ERROR = tl.constexpr(schedule.COLD_ERROR)
HISTORY = tl.constexpr(schedule.HISTORY)
RIDGE = tl.constexpr(schedule.RIDGE)
PLATEAU_BIAS = tl.constexpr(schedule.PLATEAU_BIAS)
PLATEAU_RIDGE = tl.constexpr(schedule.PLATEAU_RIDGE)
FIRST_RADIUS = tl.constexpr(schedule.FIRST_RADIUS)
LEAST_RADIUS = tl.constexpr(schedule.LEAST_RADIUS)
GROWTH = tl.constexpr(schedule.GROWTH)
SHRINKAGE = tl.constexpr(schedule.SHRINKAGE)

NOT_CONVERGED = tl.constexpr(status.NOT_CONVERGED)
MASS_MISMATCH = tl.constexpr(status.MASS_MISMATCH)
EMPTY = tl.constexpr(status.EMPTY)
INFEASIBLE = tl.constexpr(status.INFEASIBLE)
INVALID = tl.constexpr(status.INVALID)
