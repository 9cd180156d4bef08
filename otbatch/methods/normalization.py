"""``normalize``: a softmax over both dimensions of a matrix."""

import torch
from torch import Tensor

from .. import direct
from ..algorithm import reference, softmaxes
from ..algorithm.padding import unpadded, without_padding
from ..algorithm.plan import deepest_log
from ..algorithm.reduction import cast_logs, finite_in, reduce_scores, with_value
from ..arguments import Options, check_flag, check_real, make_problem
from ..core.arrays import TensorLike, from_array
from ..core.precision import LIMITS, divide, saturate
from ..core.problem import Optimum, Problem
from ..core.ranks import ranks_of
from ..costs.matrix import Scores
from ..ops import onnx, operators
from ..ops.autograd import attach
from ..sharding import Group, ProcessGroup, eagerly, is_divided, make_shard, together
from ..solver import solve


def normalize(
    scores: TensorLike,
    a: TensorLike | None = None,
    b: TensorLike | None = None,
    *,
    temperature: float | Tensor = 1.0,
    n_iter: int | None = 20,
    log: bool = False,
    group: Group = None,
    engine: str = "auto",
) -> Tensor:
    """``diag(u) exp(scores / temperature) diag(v)``, after ``n_iter`` Sinkhorn iterations.

    An iteration normalises the columns and then the rows. So each row sums to 1, and each column
    tends to ``n / m``. The derivative is that of those iterations. Like a softmax it returns the
    dtype of ``scores``, reads nothing from a GPU, and gives NaN for a bad sample without a warning.

    Args:
        scores: (..., n, m). -inf forbids a pair. A row or column that holds only -inf and the
            dtype's ``finfo.min`` is padding, as if masked. Any other finite score, however large,
            gives what the loop gives in exact arithmetic.
        a: (..., n). A boolean mask, whose false rows come out as 0, or the wanted row sums.
        b: (..., m). The same for the columns. Sums are rescaled to the rows' total.
        temperature: A positive number, or a tensor (...), which may be learned.
        n_iter: None solves to convergence, with the derivative and the warnings of ``solve``.
        log: Return the logarithm, which is accurate where the matrix underflows. It is -inf only
            for forbidden pairs and for padding.
        group: As in ``solve``.
        engine: As in ``solve``.

    Examples:
        >>> normalize(torch.tensor([[2.0, 0.0], [1.0, 1.0]]))
        tensor([[0.7311, 0.2689],
                [0.2689, 0.7311]])
    """
    scores, a, b, temperature = map(from_array, (scores, a, b, temperature))
    iterations = 1 if n_iter is None else n_iter
    options = Options(iterations, None, None, engine, check="ignore", unroll=True)
    if is_divided(group):
        return eagerly(_normalize_across, group, scores, a, b, temperature, options, n_iter, log)

    def general(scores: Tensor, a: Tensor | None, b: Tensor | None) -> Tensor:
        problem = make_problem(Scores(scores), a, b, temperature, *options)
        return _normalize(problem, scores, a, n_iter, log, None)

    scores = _checked(scores, log)
    if n_iter is None or a is not None or b is not None:
        return general(scores, a, b)
    return direct.compute(
        "log_plan" if log else "plan", scores, a, b, temperature, options, general
    )


def _normalize_across(
    group: ProcessGroup,
    scores: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    temperature: float | Tensor,
    options: Options,
    n_iter: int | None,
    log: bool,
) -> Tensor:
    """``normalize`` for this rank's rows."""
    scores = together(group, _checked, scores, log)
    shared = {"the call": "normalize", "n_iter": n_iter, "log": log, "b": _holds_sums(b)}
    _, problem = make_shard(group, Scores(scores), a, b, temperature, options, lambda *_: shared)
    return _normalize(problem, scores, a, n_iter, log, group)


def _normalize(
    problem: Problem, scores: Tensor, a: Tensor | None, n_iter: int | None, log: bool, group: Group
) -> Tensor:
    output = "log_plan" if log else "plan"
    if problem.settings.weights != "uniform" and not _holds_sums(a):
        ones = problem.a.sign()  # each row sums to 1, not to its share of the mass
        problem = Problem(problem.x, None, ones, problem.b, problem.reg, problem.settings)

    if n_iter is not None and not problem.settings.group and onnx.is_exporting():
        matrix = softmaxes.normalized(problem, output)
    elif n_iter is None:
        matrix = _converged(_without_padding(problem), log, group)
    elif problem.settings.is_reference():
        matrix = reference.normalized(_without_padding(problem), output)
    else:
        matrix = _iterated(_without_padding(problem), output, scores.dtype)
    n, m = scores.shape[-2:]  # a side without bins has been given one
    matrix = matrix if n and m else matrix[..., :n, :m]
    return cast_logs(matrix, scores.dtype) if log else matrix.to(dtype=scores.dtype)


def _without_padding(problem: Problem) -> Problem:
    find = unpadded if problem.settings.is_reference() else operators.unpadded
    return without_padding(problem, *find(problem))


def _iterated(problem: Problem, output: str, dtype: torch.dtype) -> Tensor:
    matrix, is_tuned = operators.normalize(problem, output)
    if output == "log_plan":
        matrix = finite_in(matrix, dtype)
    empty = matrix.new_empty((*is_tuned.shape, 0))  # backward needs no potentials
    (matrix,) = attach(output, problem, None, Optimum(empty, empty, is_tuned), matrix)
    return matrix.to(dtype)


def _checked(scores: Tensor, log: bool) -> Tensor:
    check_flag("log", log)
    if not isinstance(scores, Tensor):
        raise TypeError(
            f"scores is a {type(scores).__name__}. Pass a tensor or an array of real numbers."
        )
    check_real("scores", scores)
    if scores.ndim < 2:
        raise ValueError(f"scores has shape {tuple(scores.shape)}. Pass a matrix (..., n, m).")
    return scores if scores.is_floating_point() else scores.to(torch.get_default_dtype())


def _holds_sums(weights: Tensor | None) -> bool:
    return isinstance(weights, Tensor) and weights.is_floating_point()


def _converged(problem: Problem, log: bool, group: Group) -> Tensor:
    scores, _, a, b, temperature, settings = problem
    assert scores is not None
    a, b = a.to(settings.dtype), b.to(settings.dtype)
    # The factor needs no derivative: `solve` rescales b too, so its result does not depend on it.
    row_total = ranks_of(settings).sum(a.detach().sum(-1, keepdim=True))
    b = b * divide(row_total.nan_to_num(1.0, 1.0, 1.0), b.detach().sum(-1, keepdim=True))
    fixed_temperature = temperature.detach()[..., None, None]
    # `solve` resolves a constant of this size, which is 1e6 temperatures in float64. Taking it off
    # would round the scores far from it.
    harmless = LIMITS[settings.working_dtype].resolvable ** 0.5 * fixed_temperature
    reduced = reduce_scores(problem, settings.dtype, harmless).matrix
    cost = with_value(-scores.to(settings.dtype), reduced)
    solution = solve(cost, a, b, reg=temperature, engine=settings.engine, group=group)
    if not log:
        return solution.plan
    # `log_plan` clamps its deepest entries, or overflows. The potentials are negligible there.
    logs = solution.log_plan
    is_allowed = reduced.isfinite() & (a > 0)[..., :, None] & (b > 0)[..., None, :]
    is_deep = is_allowed & (logs <= -deepest_log(settings.working_dtype) / 2)
    deep_logs = (-reduced / fixed_temperature).to(logs.dtype)
    return saturate(deep_logs, logs.dtype).where(is_deep, logs)
