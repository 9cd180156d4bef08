"""The objective of Gromov-Wasserstein, ``sum (Cx_ik - Cy_jl)^2 P_ij P_kl``, as matrix products."""

from torch import Tensor

from ..core.precision import divide


def between_live(cost: Tensor, weights: Tensor) -> Tensor:
    """With 0 for whatever padding holds that is not a usable number."""
    live = (weights > 0)[..., None]
    is_usable = cost.detach().abs().float() < 1e15  # its square is then finite in any case
    return cost.where(is_usable | (live & live.mT), 0)


def distortions(cost_x: Tensor, cost_y: Tensor, plan: Tensor) -> Tensor:
    """``sum_kl (Cx_ik - Cy_jl)^2 P_kl``, which is half of the objective's gradient in P."""
    of_rows = cost_x.square() @ plan.sum(-1, keepdim=True)
    of_columns = plan.sum(-2, keepdim=True) @ cost_y.square()
    return of_rows + of_columns - 2 * cost_x @ plan @ cost_y


def independent_plan(a: Tensor, b: Tensor) -> Tensor:
    return a[..., None] * divide(b, b.sum(-1, keepdim=True))[..., None, :]
