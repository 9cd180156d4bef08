"""``emd`` and ``emd2``: POT's conventions on top of ``exact``, and nothing else."""

from typing import Any

import torch

from ..core.status import Status
from ..methods.unregularized import ExactSolution, exact
from ..ops import private
from .pot_inputs import PotInputs, read

_OPTIMAL, _NO_PLAN = 1, 0  # POT's result codes


def emd(
    a: Any,
    b: Any,
    M: Any,
    numItermax: int = 100000,
    log: bool = False,
    center_dual: bool = True,
    numThreads: int | str = 1,
    check_marginals: bool = True,
    potentials_init: Any = None,
    *,
    check: str = "warn",
) -> Any:
    """The optimal plan: ``ot.emd``, batched. The arguments are those of ``emd2``."""
    inputs = read(a, b, M, None)
    if inputs.columns:
        raise ValueError(
            f"b has shape {tuple(inputs.b.T.shape)}, but emd takes no histograms in columns. For a "
            "batch in rows, write a[None]."
        )
    solution = exact(inputs.M, inputs.a, inputs.b, check=check)
    plan = inputs.returned(solution.plan)
    return (plan, _log(solution, inputs)) if log else plan


def emd2(
    a: Any,
    b: Any,
    M: Any,
    processes: int = 1,
    numItermax: int = 100000,
    log: bool = False,
    return_matrix: bool = False,
    center_dual: bool = True,
    numThreads: int | str = 1,
    check_marginals: bool = True,
    potentials_init: Any = None,
    *,
    check: str = "warn",
) -> Any:
    """The least transport cost: ``ot.emd2``, batched as ``sinkhorn2`` is. It runs ``exact``.

    It never stops early, so ``numItermax`` changes nothing. Nor do ``processes``, ``center_dual``,
    ``numThreads``, ``check_marginals`` and ``potentials_init``.

    Args:
        a: A tensor, an array or a list (..., n). ``[]`` is uniform. Integers give a floating-point
            plan.
        b: The same (..., m). Against one ``a`` and one ``M``, a 2-D ``b`` is POT's (m, k), with a
            histogram in each column, and the result is a list.
        M: Costs (..., n, m). A sparse matrix is refused.
        log: Also return a dictionary with the cost and the potentials ``u`` and ``v``.
        return_matrix: Also return that dictionary, with the plan as ``G``.
        check: As in ``solve``. By default unequal masses give a warning, where POT raises.

    Examples:
        >>> emd2([0.75, 0.25], [], torch.tensor([[0.0, 1.0], [1.0, 0.0]]))
        tensor(0.2500)
    """
    inputs = read(a, b, M, None)
    solution = exact(inputs.M, inputs.a, inputs.b, check=check)

    def result(own: ExactSolution) -> Any:
        cost = inputs.returned(own.linear)
        if not (log or return_matrix):
            return cost
        plan = {"G": inputs.returned(own.plan)} if return_matrix else {}
        return [cost, {**_log(own, inputs), **plan}]

    if not inputs.columns:
        return result(solution)
    inputs = inputs._replace(columns=False)
    return [result(ExactSolution(*fields)) for fields in zip(*solution, strict=True)]


def _log(solution: ExactSolution, inputs: PotInputs) -> dict[str, Any]:
    """Only a single sample whose status can be read gets a ``warning``."""
    code: Any = torch.where(solution.converged, _OPTIMAL, _NO_PLAN)
    warning = None
    if code.ndim or torch.compiler.is_compiling() or private.is_mapped(code):
        code = inputs.returned(code)
    elif (code := int(code)) != _OPTIMAL:
        warning = Status(int(solution.status)).name
    cost, u, v = map(inputs.returned, (solution.linear, solution.f, solution.g))
    return {"cost": cost, "u": u, "v": v, "warning": warning, "result_code": code}
