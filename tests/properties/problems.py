"""Seeded random problems, many of them hard, and many with very different scales in one."""

import math
from typing import NamedTuple

import numpy as np
import torch

from otbatch import Grid, PointCloud

KINDS = (
    "random",
    "line",
    "near permutation",
    "masks",
    "blocks",
    "paid blocks",
    "clouds",
    "outliers",
    "streamed",
    "grids",
    "nearly equal",
    "counts",
    "clusters",
)
WEIGHTS = ("uniform", "random", "tiny", "sparse", "one-hot", "bump")
METRICS = ("sqeuclidean", "sqeuclidean", "euclidean", "cityblock")

LARGEST_PAID = 1e10  # cost or rho over reg: float64 resolves a plan to about 1e12


class Problems(NamedTuple):
    """A batch in float64. All but ``b`` have values that float32 holds exactly."""

    form: str | Grid
    """ "dense", a cloud's metric, or the grid."""
    geometry: tuple
    """The cost, or both clouds, or nothing."""
    a: torch.Tensor
    b: torch.Tensor
    """``rounded_b``, with each block rescaled to its mass in ``a`` if there are blocks."""
    rounded_b: torch.Tensor
    reg: torch.Tensor
    rho: tuple
    blocks_a: torch.Tensor
    """Each bin's block. Blocks trade no mass, so the loss has a kink in the mass of each."""
    blocks_b: torch.Tensor

    @property
    def balanced(self):
        return self.rho == (math.inf, math.inf)

    def select(self, samples):
        tensors = {name: t[samples] for name, t in self._asdict().items() if torch.is_tensor(t)}
        return self._replace(geometry=tuple(t[samples] for t in self.geometry), **tensors)

    def arguments(self, geometry, a, b):
        """``cost, a, b`` as ``solve`` takes them."""
        if isinstance(self.form, Grid):
            return self.form, a.unflatten(1, self.form.shape), b.unflatten(1, self.form.shape)
        return geometry[0] if self.form == "dense" else PointCloud(*geometry, self.form), a, b

    def matrix(self, geometry):
        """The costs, by their definition."""
        if self.form == "dense":
            return geometry[0]
        if isinstance(self.form, Grid):
            cells = torch.tensor(grid_points(self.form))
            return (cells[:, None] - cells).square().sum(-1).expand(len(self.a), -1, -1)
        differences = geometry[0][:, :, None] - geometry[1][:, None]
        if self.form == "sqeuclidean":
            return differences.square().sum(-1)
        return torch.linalg.vector_norm(differences, 1 if self.form == "cityblock" else 2, -1)


class Sample(NamedTuple):
    geometry: tuple
    a: np.ndarray
    b: np.ndarray
    blocks_a: np.ndarray | int = 0
    blocks_b: np.ndarray | int = 0


def grid_points(grid):
    return np.indices(grid.shape).reshape(len(grid.shape), -1).T * np.array(grid.spacing)


def log_uniform(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))


def make_weights(random, size, kinds=WEIGHTS):
    kind, weights = random.choice(kinds), random.random(size) + 1e-3
    if kind == "uniform":
        weights = np.ones(size)
    elif kind == "tiny":
        weights = 10 ** (-30 * random.random(size) ** 2)
    elif kind == "sparse":
        weights *= (random.random(size) < 0.4) | (weights == weights.max())
    elif kind == "one-hot":
        weights = 1.0 * (weights == weights.max())
    elif kind == "bump":  # on a line, two of these are far apart
        exponent = -300 * (np.linspace(0, 1, size) - random.random()) ** 2
        weights = np.exp(exponent - exponent.max()) + 1e-30
    return weights / weights.sum()


def squared_distances(x, y):
    cost = ((x[:, None] - y) ** 2).sum(-1)
    return cost / max(np.ptp(cost), 1e-3)


def near_costs(random, n, m):
    """Costs of range about 1: noise, or distances."""
    if random.random() < 0.5:
        return random.random((n, m))
    return squared_distances(*np.split(random.random((n + m, 2)), [n]))


def dense_sample(random, kind, n, m):
    if kind == "near permutation":
        x = random.random((n, random.integers(1, 4)))
        cost = squared_distances(x, random.permutation(x) + 0.03 * random.normal(size=x.shape))
        return Sample((cost,), np.full(n, 1 / n), np.full(n, 1 / n))
    lines = (np.linspace(0, 1, size)[:, None] for size in (n, m))
    cost = squared_distances(*lines) if kind == "line" else near_costs(random, n, m)
    return Sample((cost,), make_weights(random, n), make_weights(random, m))


def masked_sample(random, n, m):
    """Large costs at random, or outside a band. The weights are those of a plan without them."""
    apart = np.abs(np.linspace(0, 1, n)[:, None] - np.linspace(0, 1, m))
    if random.random() < 0.5:
        allowed = random.random((n, m)) < random.uniform(0.2, 0.9)
    else:
        allowed = apart < random.uniform(0.1, 0.8)
    allowed |= apart <= 1.5 / (min(n, m) - 1)  # this keeps every bin connected
    plan = allowed * (0.2 + random.random((n, 1))) * (0.2 + random.random(m))
    cost = np.where(allowed, near_costs(random, n, m), log_uniform(random, 1e3, 3e38))
    return Sample((cost,), plan.sum(1) / plan.sum(), plan.sum(0) / plan.sum())


def block_weights(random, blocks, masses):
    weights = make_weights(random, len(blocks), ("uniform", "random"))
    return weights * (masses / np.bincount(blocks, weights))[blocks]


def block_sample(random, n, m, reg, paid):
    """Blocks behind large costs. Their masses agree to rounding, or else must be made to."""
    count = random.integers(2, min(n, m, 4) + 1)
    blocks_a, blocks_b = (random.permutation(np.arange(size) % count) for size in (n, m))
    masses_a = masses_b = random.dirichlet(np.full(count, 5.0))
    large = log_uniform(random, 1e3, 3e38)
    if paid:
        masses_b = np.roll(masses_a, 1) * (share := log_uniform(random, 0.1, 1))
        masses_b += (1 - share) * masses_a
        masses_b[:2] += np.array([1, -1]) * np.sign(masses_b[0] - masses_a[0]) * 0.1 * min(masses_b)
        large = log_uniform(random, 10, LARGEST_PAID * reg)
    cost = np.where(blocks_a[:, None] == blocks_b, near_costs(random, n, m), large)
    a, b = block_weights(random, blocks_a, masses_a), block_weights(random, blocks_b, masses_b)
    return Sample((cost,), a, b) if paid else Sample((cost,), a, b, blocks_a, blocks_b)


def cloud_sample(random, n, m, d, reg, outliers):
    """Clouds in a unit box somewhere. An outlier is on one side, or has a twin of equal weight."""
    x, y = np.split(random.random((n + m, d)) / math.sqrt(d), [n])
    if not outliers:
        offset = random.choice([0, 0, 100])
        return Sample((x + offset, y + offset), make_weights(random, n), make_weights(random, m))
    i, j = random.choice([0, n - 1]), random.choice([0, m - 1])
    direction = random.choice([-1, 1], d) / d
    if random.random() < 0.4:
        far = direction * log_uniform(random, 10, math.sqrt(LARGEST_PAID * reg))
        (x, y)[side := random.integers(2)][(i, j)[side]] = far
        return Sample((x, y), *(make_weights(random, k, WEIGHTS[:2]) for k in (n, m)))
    far = direction * log_uniform(random, 30, 1e12)
    x[i], y[j] = x[i] + far, y[j] + far
    blocks_a, blocks_b = (1 * (np.arange(size) == k) for size, k in ((n, i), (m, j)))
    masses = np.array([max(n, m) - 1, 1]) / max(n, m)
    a, b = block_weights(random, blocks_a, masses), block_weights(random, blocks_b, masses)
    return Sample((x, y), a, b, blocks_a, blocks_b)


def nearly_equal_sample(random, n, d, is_cloud):
    """A cloud and its jittered copy, or two histograms on a line, with nearly the same weights."""
    a = make_weights(random, n, WEIGHTS[:2])
    if not is_cloud:
        a = np.exp(random.uniform(0, 5) * random.normal(size=n))
    b = a * np.exp(log_uniform(random, 1e-6, 0.1) * random.normal(size=n))
    if is_cloud:
        x = random.random((n, d)) / math.sqrt(d)
        y = x + log_uniform(random, 1e-5, 0.03) * random.normal(size=x.shape)
        return Sample((x, y), a, a if random.random() < 0.5 else b / b.sum())
    line = np.linspace(0, 1, n)[:, None]
    return Sample((squared_distances(line, line),), a / a.sum(), b / b.sum())


def counts_sample(random, n, m, d):
    """Whole numbers as weights, with the same total on both sides."""
    total = int(log_uniform(random, 30, 1e6))
    a, b = (random.multinomial(total, make_weights(random, k, WEIGHTS[:2])) for k in (n, m))
    return Sample(tuple(np.split(random.random((n + m, d)) / math.sqrt(d), [n])), 1.0 * a, 1.0 * b)


def clusters_sample(random, n, m, d):
    """Tight clusters, each of which has more mass on one side than on the other."""
    count = random.integers(2, min(n, m, 5) + 1)
    centres, width = random.random((count, d)) / math.sqrt(d), log_uniform(random, 3e-3, 0.1)
    clusters = [random.permutation(np.arange(size) % count) for size in (n, m)]
    points = (centres[own] + width * random.normal(size=(len(own), d)) for own in clusters)
    masses_a = random.dirichlet(np.full(count, 5.0))
    # The largest cluster supplies all the others, so more than tol must cross each gap.
    masses_b = masses_a + log_uniform(random, 3e-4, 0.03)
    masses_b[masses_a.argmax()] -= masses_b.sum() - 1
    a = block_weights(random, clusters[0], masses_a)
    return Sample(tuple(points), a, block_weights(random, clusters[1], masses_b))


def balance_blocks(a, b, blocks_a, blocks_b):
    """Rescale each block of ``b`` to its mass in ``a``."""
    masses_a = torch.zeros_like(b).scatter_add(1, blocks_a, a)
    masses_b = torch.zeros_like(b).scatter_add(1, blocks_b, b)
    return b * (masses_a / masses_b).gather(1, blocks_b)


def make_grid(random, cells):
    axes = random.integers(1, 4)
    shape = [max(2, round(cells ** (1 / axes) * random.uniform(0.7, 1.3))) for _ in range(axes)]
    spacing = random.uniform(0.5, 1, axes)
    return Grid(shape, list(spacing / np.linalg.norm(spacing * (np.array(shape) - 1))))


def make_rho(random):
    rho_a, rho_b = (log_uniform(random, 1e-4, 1e8) for _ in range(2))
    pairs = (rho_a, rho_a), (rho_a, rho_b), (math.inf, rho_b), (rho_a, math.inf)
    return pairs[random.integers(4)]


def make_problems(random, kind, count, sizes, unbalanced=False, largest_ratio=1e5):
    """A batch with between ``sizes[0]`` and ``sizes[1]`` bins on a side.

    The near costs have a range of about 1, and ``reg`` goes down to ``1 / largest_ratio``.
    """
    n, m = (int(size) for size in random.integers(sizes[0], sizes[1] + 1, 2))
    rho = make_rho(random) if unbalanced else (math.inf, math.inf)
    least_reg = max(1 / largest_ratio, *(r / LARGEST_PAID for r in (0, *rho) if r < math.inf))
    regs = [float(np.float32(log_uniform(random, least_reg, 1))) for _ in range(count)]
    form, d = "dense", int(random.choice([1, 2, 3, 10]))
    if kind == "grids":
        form = make_grid(random, n)
        n = m = math.prod(form.shape)
    elif kind in ("clouds", "outliers", "streamed", "counts", "clusters"):
        form = str(random.choice(METRICS))
    elif kind == "nearly equal":
        form = str(random.choice(["dense", "dense", *METRICS]))

    def make_sample(reg):
        if kind == "grids":
            return Sample((), make_weights(random, n), make_weights(random, m))
        if kind == "nearly equal":
            return nearly_equal_sample(random, n, d, form != "dense")
        if kind in ("counts", "clusters"):
            return (counts_sample if kind == "counts" else clusters_sample)(random, n, m, d)
        if form != "dense":
            outliers = kind == "outliers" or (kind == "streamed" and random.random() < 0.3)
            return cloud_sample(random, n, m, d, reg, outliers)
        if kind in ("blocks", "paid blocks"):
            return block_sample(random, n, m, reg, kind == "paid blocks")
        return masked_sample(random, n, m) if kind == "masks" else dense_sample(random, kind, n, m)

    samples = [make_sample(reg) for reg in regs]

    def stacked(arrays):
        return torch.tensor(np.stack(list(arrays)))

    geometry = zip(*(sample.geometry for sample in samples), strict=True)
    a, b = stacked(s.a for s in samples), stacked(s.b for s in samples)
    if unbalanced:
        b = b * stacked(random.choice([1, log_uniform(random, 0.1, 10)], 1) for _ in samples)
    a, b = a.float().double(), b.float().double()
    blocks_a = stacked(np.broadcast_to(s.blocks_a, len(s.a)) for s in samples)
    blocks_b = stacked(np.broadcast_to(s.blocks_b, len(s.b)) for s in samples)
    has_blocks = blocks_b.any(-1, keepdim=True) & (not unbalanced)
    return Problems(
        form=form,
        geometry=tuple(stacked(arrays).float().double() for arrays in geometry),
        a=a,
        b=balance_blocks(a, b, blocks_a, blocks_b).where(has_blocks, b),
        rounded_b=b,
        reg=torch.tensor(regs),
        rho=rho,
        blocks_a=blocks_a,
        blocks_b=blocks_b,
    )
