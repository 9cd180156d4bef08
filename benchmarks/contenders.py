"""The solvers that race, each in every variant that might be its best."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from otbatch.routing import engines
from otbatch.routing.route import choose_route

from .workloads import Workload

Step = Callable[[], tuple[Tensor, Tensor]]

TOLERANCES = (0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6)
ITERATIONS = (5, 7, 10, 14, 20, 28, 40, 56, 80, 110, 160, 220, 320, 450, 640, 1000, 2000, 4000)
SCALINGS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995)

WITHOUT_NUMBA = "no Numba"

_LIGHT = 1e-12  # stands in for an empty bin, on which peers give NaN


class Contender(NamedTuple):
    library: str
    variant: str
    settings: Sequence[float]
    """From the loosest on."""
    prepare: Callable[[Workload, float], Step]
    separable: bool = False
    """Whether a sample's result is the same in any batch, so that a few can rule a setting out."""


def _is_large(work: Workload) -> bool:
    """Here POT's whole batch exhausts memory, and OTT's implicit solve takes minutes a step."""
    return len(work) * work.sizes[0] * work.sizes[1] > 10**7


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@contextlib.contextmanager
def as_engine(name: str) -> Iterator[str]:
    """Yield the ``engine`` argument for a name. "no Numba" is "auto" with Numba hidden."""
    if name != WITHOUT_NUMBA:
        yield name
        return
    choose_route.cache_clear()
    try:
        with mock.patch.dict(engines.INSTALLED, numba=False):
            yield "auto"
    finally:
        choose_route.cache_clear()


def plain_engine(device: torch.device) -> str:
    """The name for the torch engine as "auto" runs it on this device without a tuned engine."""
    return WITHOUT_NUMBA if device.type == "cpu" else "torch"


def ours(objective: str, engine: str) -> Contender:
    def prepare(work: Workload, tol: float) -> Step:
        def step() -> tuple[Tensor, Tensor]:
            with as_engine(engine) as argument:
                return work.solve(objective, tol=tol, engine=argument)

        return step

    return Contender("otbatch", engine, TOLERANCES, prepare)


def _quietly(work: Workload, losses: Callable[[Tensor], Tensor]) -> Step:
    def step() -> tuple[Tensor, Tensor]:
        with warnings.catch_warnings(), work.leaf.device:
            warnings.simplefilter("ignore")
            return work.step(losses)

    return step


def _in_turn(steps: Sequence[Step]) -> Step:
    """The steps of a batch's parts, as one."""
    if len(steps) == 1:
        return steps[0]
    return lambda: tuple(map(torch.cat, zip(*(step() for step in steps), strict=True)))


def by_hand(objective: str) -> Iterator[Contender]:
    """The two batched loops that people write themselves, differentiated by autograd."""

    def scalings(cost: Tensor, a: Tensor, b: Tensor, reg: float, count: int) -> Tensor:
        kernel, u = (-cost / reg).exp(), a
        for _ in range(count):
            v = b / (u[:, None] @ kernel)[:, 0]
            u = a / (v[:, None] @ kernel.mT)[:, 0]
        return u[:, :, None] * kernel * v[:, None]

    def log_domain(cost: Tensor, a: Tensor, b: Tensor, reg: float, count: int) -> Tensor:
        scores, log_a, log_b = -cost / reg, a.log()[:, :, None], b.log()[:, None]
        f = log_a
        for _ in range(count):
            g = log_b - (scores + f).logsumexp(1, keepdim=True)
            f = log_a - (scores + g).logsumexp(2, keepdim=True)
        return (scores + f + g).exp()

    def prepare(find_plan: Callable[..., Tensor], work: Workload, count: float) -> Step:
        def losses(leaf: Tensor) -> Tensor:
            cost, a, b = work.dense_inputs(leaf)
            b = b.clamp_min(_LIGHT)
            plan = find_plan(cost, a, b, work.reg, count)
            if objective == "regularized":
                ratio = plan / (a[:, :, None] * b[:, None])
                cost = cost + work.reg * ratio.clamp_min(_LIGHT).log()
            return (plan * cost).sum((1, 2))

        return _quietly(work, losses)

    for variant, find_plan in (("scalings", scalings), ("log domain", log_domain)):
        yield Contender("by hand", variant, ITERATIONS, functools.partial(prepare, find_plan), True)


def pot_loop() -> Iterator[Contender]:
    """``ot.sinkhorn2`` on one sample after another."""
    import ot

    for method, dtype in (
        ("sinkhorn", torch.float32),
        ("sinkhorn", torch.float64),
        ("sinkhorn_log", torch.float32),
    ):

        def prepare(work: Workload, tol: float, method: str = method, dtype: Any = dtype) -> Step:
            work = work.to(dtype)

            def losses(leaf: Tensor) -> Tensor:
                samples = zip(*work.dense_inputs(leaf), strict=True)
                return torch.stack(
                    [ot.sinkhorn2(a, b, M, work.reg, method, stopThr=tol) for M, a, b in samples]
                )

            return _quietly(work, losses)

        yield Contender("POT loop", f"{method}, {str(dtype)[6:]}", TOLERANCES, prepare, True)


def pot_batch(objective: str, work: Workload) -> Iterator[Contender]:
    import ot

    gradients, one_by_one = ["autodiff"], _is_large(work) and not work.leaf.is_cuda
    if objective == "regularized":
        gradients = ["last_step", "autodiff"] if work.kind == "logits" else ["envelope"]
    for method, dtype in (
        ("sinkhorn", torch.float32),
        ("sinkhorn", torch.float64),
        ("log_sinkhorn", torch.float32),
    ):
        for grad in gradients:
            options = {"method": method, "grad": grad, "reg_type": "kl", "tol": 0.0}

            def prepare(
                work: Workload, count: float, dtype: Any = dtype, options: Any = options
            ) -> Step:
                def step(part: Workload) -> Step:
                    def losses(leaf: Tensor) -> Tensor:
                        M, a, b = part.dense_inputs(leaf)
                        b = b.clamp_min(_LIGHT)
                        result = ot.solve_batch(M, part.reg, a, b, count, **options)
                        return result.value_linear if objective == "linear" else result.value

                    return _quietly(part, losses)

                size = 1 if one_by_one else len(work)
                starts = range(0, len(work), size)
                return _in_turn([step(work.head(size, k).to(dtype)) for k in starts])

            variant = f"{method}, {grad}, {str(dtype)[6:]}"
            yield Contender("ot.solve_batch", variant, ITERATIONS, prepare, True)


def geomloss(objective: str, work: Workload) -> Iterator[Contender]:
    """It has no ``linear``, and takes points rather than costs."""
    if objective == "linear" or work.kind == "costs" or not installed("geomloss"):
        return
    from geomloss import SamplesLoss

    def prepare(work: Workload, scaling: float) -> Step:
        loss = SamplesLoss(
            blur=(work.reg / 2) ** 0.5, scaling=scaling, debias=False, backend="tensorized"
        )
        if work.kind == "points":
            return _quietly(work, lambda leaf: 2 * loss(leaf, work.other))
        pixels = work.pixels.expand(len(work), -1, -1).contiguous()
        return _quietly(work, lambda leaf: 2 * loss(leaf.softmax(-1), pixels, work.other, pixels))

    yield Contender("GeomLoss", "tensorized", SCALINGS, prepare)


def ott(objective: str, work: Workload) -> Iterator[Contender]:
    if not installed("ott"):
        return
    os.environ["EQX_ON_ERROR"] = "nan"  # a failed linear solve is then just an inaccurate result
    import jax
    import jax.numpy as jnp
    from ott.geometry import geometry, grid, pointcloud
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear import acceleration, sinkhorn
    from ott.solvers.linear.implicit_differentiation import ImplicitDiff

    if work.leaf.is_cuda and jax.default_backend() == "cpu":
        return
    shared = jnp.asarray(work.pixel_cost.cpu().numpy()) if work.kind == "logits" else None

    def problem(leaf: Any, other: Any, shared: Any) -> LinearProblem:
        if work.kind == "costs":
            return LinearProblem(geometry.Geometry(leaf, epsilon=work.reg))
        if work.kind == "points":
            return LinearProblem(pointcloud.PointCloud(leaf, other, epsilon=work.reg))
        space = geometry.Geometry(shared, epsilon=work.reg)
        if work.as_grid:
            space = grid.Grid([jnp.arange(work.side) * work.spacing] * 2, epsilon=work.reg)
        return LinearProblem(space, jax.nn.softmax(leaf), jnp.maximum(other, _LIGHT))

    anderson = acceleration.AndersonAcceleration(memory=5, refresh_every=1)
    momentum = acceleration.Momentum(start=20)
    variants = {
        "Anderson": {"anderson": anderson},
        "Anderson, checked every 3": {"anderson": anderson, "inner_iterations": 3},
        "momentum": {"momentum": momentum},
        "kernel mode": {"lse_mode": False},
    }
    if objective == "linear":  # its default implicit solve fails on most of these workloads
        ridged = ImplicitDiff(
            solver_kwargs={"ridge_identity": 1e-6, "ridge_kernel": 1e-4, "rtol": 1e-3}
        )
        variants = {
            "Anderson": {"anderson": anderson},
            "Anderson, ridge": {"anderson": anderson, "implicit_diff": ridged},
            "momentum, ridge": {"momentum": momentum, "implicit_diff": ridged},
            "momentum, unrolled": {"momentum": momentum, "implicit_diff": None},
        }
        if _is_large(work):
            variants = {"momentum, unrolled": variants["momentum, unrolled"]}
    for variant, options in variants.items():

        def loss(leaf: Any, other: Any, shared: Any, tol: Any, options: Any = options) -> Any:
            result = sinkhorn.Sinkhorn(threshold=tol, **options)(problem(leaf, other, shared))
            return result.primal_cost if objective == "linear" else result.reg_ot_cost

        batched = jax.jit(jax.vmap(jax.value_and_grad(loss), (0, 0, None, None)))

        def prepare(work: Workload, tol: float, batched: Any = batched) -> Step:
            tensors = work.leaf, work.other
            arrays = [None if t is None else jnp.asarray(t.cpu().numpy()) for t in tensors]
            compiled = batched.lower(*arrays, shared, tol).compile()
            return lambda: tuple(
                torch.from_numpy(np.array(t)) for t in compiled(*arrays, shared, tol)
            )

        yield Contender("OTT", variant, TOLERANCES, prepare, _is_large(work))
