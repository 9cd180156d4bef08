"""*Fine* problems, whose blur ``sqrt(reg)`` is far below their extent, and their coarser versions.

In a fine problem nearly all pairs carry no mass, and an iteration moves mass only between
neighbours. It is solved in three steps:

1. From coarse to fine, in place of annealing (``routing.multiscale``). The points are pooled into
   cubes of about the blur at ``4 reg``, and that problem is solved first, in the same way. A grid's
   cells are merged in pairs instead.
2. With Numba, each sum visits only the pairs that count (``sparse``).
3. With Numba, a small system on ``compact_cells`` removes the smooth errors (``algorithm.cells``).
   It corrects Anderson's step, and preconditions the adjoint system.

Clouds are fine if they have squared distances in up to eight dimensions, more pairs than two
working sets, and few of each side's own pairs within ``25 reg``. That share may be an eighth. If
neither side is small (on a CPU, 256 points or fewer), it may be up to a third in a cloud that is
too large to store, or 0.9 if the costs range over ``1000 reg``, as those of tight clusters do.

A grid is solved this way only if no tuned engine takes it, its distances are squared, and no axis
is periodic.
"""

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

NEAR = 25.0  # times reg: about the largest cost, over the least, of a pair that counts in a sum
# The largest share of pairs that are so near, if sparse sums are to beat a dense kernel that is
# stored, and one that is not.
_FULLEST, _FULLEST_UNSTORED = 1 / 8, 1 / 3
# Mass takes hundreds of iterations to cross between clusters that are this many reg apart. A coarse
# start saves those, and so pays even if most pairs are near.
_FAR, _FULLEST_CLUSTERS = 1000.0, 0.9
# If a side is this many times below the root of the working set, the time goes to the other side's
# vectors, where the dense kernel is faster.
_SKINNY = 8
_STORED_SETS = 2  # working sets of pairs. A dense kernel stores so many, and is then as fast.
_SAMPLED_POINTS = 128
# Over the root of their problem's reg: the width of a cloud's cubes, and a grid's widest cell.
_CUBE, _WIDEST_PAIR = 0.6, 1.5
_NARROWEST_CELL = 0.25  # times reg: a variance along an axis below which a cell is not halved
_SPLIT_RANGE = 8.0  # a round halves the cells whose squared deviations are within this of the most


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
    return (squares < NEAR * reg[:, None, None]).to(reg.dtype).mean((-2, -1))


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
    n, m, room = a.shape[1], b.shape[1], working_set(a)
    unstored = 1 - _STORED_SETS * room / (n * m)
    if unstored <= 0:
        return torch.zeros_like(reg, dtype=torch.bool)
    shares = _near_share(cloud.x, a, reg).maximum(_near_share(cloud.y, b, reg))
    spread = cloud.survey(a > 0, b > 0, may_read=True).spread
    is_fine = shares <= _FULLEST
    if (_SKINNY * min(n, m)) ** 2 > room:
        is_fine |= shares <= _FULLEST_UNSTORED * unstored
        is_fine |= (shares <= _FULLEST_CLUSTERS) & (spread > _FAR * reg)
    return is_fine & (spread < LIMITS[reg.dtype].resolvable * reg)


def fine_grids(problem: Problem) -> Tensor:
    """Which samples on a grid are fine, judged as if all cells had mass."""
    settings, reg = problem.settings, problem.settings.widen(problem.reg)
    shares, spread = torch.ones_like(reg), 0.0
    for size, step in zip(settings.cost_integers, settings.cost_floats, strict=True):
        shares = shares * ((1 + 2 * (NEAR * reg).sqrt() / step) / size).clamp_max(1)
        spread += (size * step) ** 2
    return (shares <= _FULLEST) & (spread < LIMITS[reg.dtype].resolvable * reg)


def _coarser_settings(settings: Settings) -> Settings:
    return settings._replace(known_reg=_REG_FACTOR * settings.known_reg, weights="any")


def _cubes(points: Tensor, width: Tensor | float) -> Tensor:
    """Number the cubes of this width that hold points (n, d), and give each point its cube's."""
    cubes = torch.zeros(len(points), dtype=torch.int64, device=points.device)
    for places in (points / width).floor().T:
        _, ranks = places.unique(return_inverse=True)
        _, cubes = (cubes * len(cubes) + ranks).unique(return_inverse=True)
    return cubes


def _pooled(points: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The cells' centres and masses. There is at least one."""
    masses = weights.new_zeros(int(cells.max()) + 1 if len(cells) else 1)
    shares = divide(weights, masses.index_add_(0, cells, weights)[cells])[:, None]
    centres = points.new_zeros(len(masses), points.shape[1]).index_add_(0, cells, shares * points)
    return centres, masses


def _coarser_side(points: Tensor, weights: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    live = (weights > 0) & (weights < math.inf)
    return _pooled(points[live], weights[live], _cubes(points[live], width))


def compact_cells(points: Tensor, has_mass: Tensor, reg: float, most: int) -> Tensor:
    """Group points (m, d) into at most so many cells, none much narrower than the blur.

    Each round halves the cells whose points have the largest sums of squared deviations. So a cell
    soon stops spanning a gap between clusters, which would tie their potentials together. The
    points without mass join the first cell.
    """
    live = points[has_mass]
    cells, count = torch.zeros(len(live), dtype=torch.int64), 1
    while count < most:
        centres, sizes = _pooled(live, torch.ones_like(live[:, 0]), cells)
        deviations = live - centres[cells]
        squares, axes = torch.zeros_like(centres).index_add_(0, cells, deviations**2).max(-1)
        is_wide = squares > _NARROWEST_CELL * reg * sizes
        if not is_wide.any():
            break
        largest = squares.where(is_wide, 0).topk(min(count, most - count))
        halved = largest.indices[largest.values > largest.values[0] / _SPLIT_RANGE]
        new_cells = torch.arange(count).index_put_((halved,), torch.arange(len(halved)) + count)
        is_above = deviations.gather(1, axes[cells, None])[:, 0] > 0
        cells, count = new_cells[cells].where(is_above, cells), count + len(halved)
    return torch.zeros_like(has_mass, dtype=torch.int64).masked_scatter(has_mass, cells)


def coarser_cloud(cloud: Cloud, problem: Problem) -> Coarser:
    settings, sides = problem.settings, []
    reg = _REG_FACTOR * settings.widen(problem.reg)
    for points, weights in ((cloud.x, problem.a), (cloud.y, problem.b)):
        each = points.expand(len(reg), -1, -1), settings.widen(weights), _CUBE * reg.sqrt()
        centres, masses = zip(*map(_coarser_side, *each), strict=True)
        sides.append([pad_sequence(list(own), batch_first=True) for own in (centres, masses)])
    (x, a), (y, b) = sides
    coarse = Problem(
        x.to(settings.dtype), y.to(settings.dtype), a, b, reg, _coarser_settings(settings)
    )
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
