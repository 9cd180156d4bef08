"""``normalize``: a softmax over both dimensions of a matrix."""

import torch
from torch import Tensor

from ..arguments import Options, check_flag, check_real
from ..core.problem import Optimum, Problem
from ..core.ranks import ranks_of
from ..costs.matrix import Scores
from ..ops import operators
from ..ops.autograd import attach
from ..sharding import Group, eager_with_a_group, pose, together
from ..solver import solve, solve_problem


@eager_with_a_group
def normalize(
    scores: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    n_iter: int | None = 20,
    log: bool = False,
    group: Group = None,
    engine: str = "auto",
) -> Tensor:
    """``diag(u) exp(scores / temperature) diag(v)``, after ``n_iter`` Sinkhorn sweeps.

    A sweep normalises the columns and then the rows. So each row sums to 1, and each column tends
    to ``n / m``. The derivative is that of those sweeps. Like a softmax it returns the dtype of
    ``scores``, and gives NaN for a bad sample without a warning.

    Args:
        scores: (..., n, m). -inf forbids a pair.
        a: (..., n). A boolean mask, whose false rows come out as 0, or the wanted row sums.
        b: (..., m). The same for the columns. Sums are rescaled to the rows' total.
        temperature: A positive number, or a tensor (...), which may be learned.
        n_iter: None solves to convergence, with the derivative and the warnings of ``solve``.
        log: Return the logarithm, which is accurate where the matrix underflows.
        group, engine: As in ``solve``.

    >>> normalize(torch.tensor([[2.0, 0.0], [1.0, 1.0]]))
    tensor([[0.7311, 0.2689],
            [0.2689, 0.7311]])
    """
    scores, field = together(group, _checked, scores, log), "log_plan" if log else "plan"
    # Autograd would round each of the reference's paths to half precision, before their sum.
    cost = Scores(scores.float() if engine == "reference" and scores.itemsize < 4 else scores)
    sweeps = 1 if n_iter is None else n_iter
    options = Options(sweeps, tol=None, unbalanced=None, engine=engine, check="ignore", unroll=True)
    facts = {"the call": "normalize", "n_iter": n_iter, "log": log, "b": _holds_sums(b)}
    _, problem = pose(group, cost, a, b, temperature, options, lambda *_: facts)
    if not _holds_sums(a):  # each row that is not masked sums to 1, not to its share of the mass
        ones = problem.a.sign()
        problem = Problem(problem.x, None, ones, problem.b, problem.reg, problem.settings)

    if n_iter is None:
        matrix = _converged(problem, _holds_sums(b), field, group)
    elif problem.settings.is_reference():
        matrix = getattr(solve_problem(problem, cost.bins(), None), field)
    else:
        matrix, f, g, is_tuned = operators.normalize(problem.detached(), field)
        (matrix,) = attach(field, problem, None, Optimum(f, g, is_tuned), matrix)
    n, m = scores.shape[-2:]  # a side without bins has been given one
    return (matrix if n and m else matrix[..., :n, :m]).to(scores.dtype)


def _checked(scores: Tensor, log: bool) -> Tensor:
    check_flag("log", log)
    if not isinstance(scores, Tensor):
        raise TypeError(
            f"scores is a {type(scores).__name__}. Pass a tensor (..., n, m); torch.as_tensor "
            "converts an array."
        )
    check_real("scores", scores)
    if scores.ndim < 2:
        raise ValueError(f"scores has shape {tuple(scores.shape)}. Pass a matrix (..., n, m).")
    return scores if scores.is_floating_point() else scores.to(torch.get_default_dtype())


def _holds_sums(weights: Tensor | None) -> bool:
    return isinstance(weights, Tensor) and weights.is_floating_point()


def _converged(problem: Problem, has_column_sums: bool, field: str, group: Group) -> Tensor:
    scores, _, a, b, temperature, settings = problem
    assert scores is not None
    if not has_column_sums:
        b = b * ranks_of(settings).sum(a.detach().sum(-1, keepdim=True, dtype=settings.dtype))
    solution = solve(-scores, a, b, reg=temperature, engine=settings.engine, group=group)
    return getattr(solution, field)
