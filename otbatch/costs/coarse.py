"""Whether a problem is *fine*, with a blur far below its extent, and its coarser versions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..core.memory import working_set
from ..core.precision import LIMITS, divide
from ..core.problem import Problem, Settings
from .base import evenly_spaced
from .cloud import Cloud

_REG_FACTOR = 4.0  # a coarser problem has this times the reg, and cells twice as wide

_NEAR = 25.0  # times reg: about the largest cost, over the least, of a pair that counts in a sum
_FULLEST = 1 / 8  # the largest share of pairs that are so near, in a fine problem
_SAMPLED_POINTS = 128
# Over the root of their problem's reg: the width of a cloud's cells, and the most for a grid's.
_CELL, _WIDEST_PAIR = 0.85, 1.5


class Coarser(NamedTuple):
    problem: Problem
    bridge: Problem
    """From its rows to the columns of the finer one."""
    place: Callable[[Tensor], Tensor]
    """Brings a vector on its rows to those of the bridge."""


def _near_share(points: Tensor, weights: Tensor, reg: Tensor) -> Tensor:
    """The share of a cloud's own pairs that are near, from a selection of those with mass."""
    chosen = evenly_spaced(weights > 0, _SAMPLED_POINTS, reg.dtype)
    own = points.take_along_dim(chosen[..., None], -2)
    squares = (own[:, :, None] - own[:, None]).square().sum(-1)
    return (squares < _NEAR * reg[:, None, None]).to(reg.dtype).mean((-2, -1))


def may_be_fine(problem: Problem) -> bool:
    """Whether the problem is large enough, and its values may be read to find out."""
    settings, a = problem.settings, problem.a
    if settings.group or settings.partial:  # the cells know of neither
        return False
    may_read = settings.may_read() if settings.engine == "torch" else settings.may_hand_on(a.device)
    return may_read and a.shape[1] * problem.b.shape[1] > working_set(a)


def fine_clouds(cloud: Cloud, problem: Problem) -> Tensor:
    """Which samples of a batch of clouds are fine."""
    a, b, reg = problem.a, problem.b, problem.settings.widen(problem.reg)
    shares = _near_share(cloud.x, a, reg).maximum(_near_share(cloud.y, b, reg))
    spread = cloud.survey(a > 0, b > 0, may_read=True).spread
    return (shares <= _FULLEST) & (spread < LIMITS[reg.dtype].resolvable * reg)


def fine_grids(problem: Problem) -> Tensor:
    """Which samples on a grid are fine, judged as if all cells had mass."""
    settings, reg = problem.settings, problem.settings.widen(problem.reg)
    shares, spread = torch.ones_like(reg), 0.0
    for size, step in zip(settings.cost_integers, settings.cost_floats, strict=True):
        shares = shares * ((1 + 2 * (_NEAR * reg).sqrt() / step) / size).clamp_max(1)
        spread += (size * step) ** 2
    return (shares <= _FULLEST) & (spread < LIMITS[reg.dtype].resolvable * reg)


def _coarser_settings(settings: Settings) -> Settings:
    return settings._replace(known_reg=_REG_FACTOR * settings.known_reg, weights="any")


def _pooled(points: Tensor, weights: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """The centres and the masses of one cloud's cubic cells."""
    live = (weights > 0) & (weights < math.inf)
    points, weights = points[live], weights[live]
    cells = torch.zeros_like(weights, dtype=torch.int64)
    for places in (points / width).floor().T:
        _, ranks = places.unique(return_inverse=True)
        occupied, cells = (cells * len(cells) + ranks).unique(return_inverse=True)
    masses = weights.new_zeros(max(len(occupied), 1)).index_add_(0, cells, weights)
    shares = divide(weights, masses[cells])[:, None]
    centres = points.new_zeros(len(masses), points.shape[1]).index_add_(0, cells, shares * points)
    return centres, masses


def coarser_cloud(cloud: Cloud, problem: Problem) -> Coarser:
    settings, sides = problem.settings, []
    reg = _REG_FACTOR * settings.widen(problem.reg)
    for points, weights in ((cloud.x, problem.a), (cloud.y, problem.b)):
        each = points.expand(len(reg), -1, -1), settings.widen(weights), _CELL * reg.sqrt()
        centres, masses = zip(*map(_pooled, *each), strict=True)
        sides.append([pad_sequence(list(own), batch_first=True) for own in (centres, masses)])
    (x, a), (y, b) = sides
    coarse = Problem(x, y, a, b, reg, _coarser_settings(settings))
    return Coarser(coarse, coarse._replace(y=problem.y, b=problem.b), lambda values: values)


def coarser_grid(problem: Problem) -> Coarser:
    """Pairs of cells merge along each axis that the blur spans.

    On the bridge, a merged cell is at the place of its first part.
    """
    settings, shape = problem.settings, problem.settings.cost_integers
    reg = _REG_FACTOR * settings.widen(problem.reg)
    widest = _WIDEST_PAIR * math.sqrt(float(reg.min()))
    factors = [2 if 2 * step <= widest else 1 for step in settings.cost_floats]
    merged = tuple(math.ceil(size / k) for size, k in zip(shape, factors, strict=True))

    def pooled(weights: Tensor) -> Tensor:
        images = settings.widen(weights).unflatten(1, shape)
        for size, factor in zip(shape, factors, strict=True):  # each turn moves an axis to the end
            images = torch.nn.functional.pad(images.movedim(1, -1), (0, -size % factor))
            images = images.unflatten(-1, (-1, factor)).sum(-1)
        return images.flatten(1)

    def place(values: Tensor) -> Tensor:
        images = values.new_zeros(len(values), *shape)
        images[tuple(slice(None, None, k) for k in (1, *factors))] = values.unflatten(1, merged)
        return images.flatten(1)

    a, settings = pooled(problem.a), _coarser_settings(settings)
    spacing = tuple(k * step for k, step in zip(factors, settings.cost_floats, strict=True))
    on_cells = settings._replace(cost_integers=merged, cost_floats=spacing)
    coarse = Problem(None, None, a, pooled(problem.b), reg, on_cells)
    return Coarser(coarse, Problem(None, None, place(a), problem.b, reg, settings), place)
