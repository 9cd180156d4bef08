"""The losses as modules."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .algorithm.causes import NO_SUCH_CLASS
from .arguments import AnyCost, Options, check_choice, check_options, check_reg, ground_cost
from .core.arrays import TensorLike, from_array
from .core.precision import divide
from .core.ranks import ALONE, GroupRanks, Ranks
from .costs import Grid, PointCloud
from .costs.description import Bins
from .costs.point_cloud import Metric, check_metric
from .debiased import solve_divergence
from .last_status import KeepsStatus, SolvedLoss, solve_loss
from .ops.private import CastAwareModule, peek
from .partial import check_partial
from .sharding import Group, HeldGroup, ProcessGroup, agree, eagerly, is_divided, together
from .solution import Solution
from .solver import solve

_OBJECTIVES = ("linear", "regularized", "divergence")
_REDUCTIONS = ("mean", "sum", "none")
_OPTIONS = Options._fields


class _Loss(CastAwareModule, KeepsStatus):
    """A tensor ``reg`` or ``partial`` is in the ``state_dict``; a number is like any option."""

    reg: float | Tensor
    partial: float | Tensor
    _group: HeldGroup | None = None  # a pickle of format 1 lacks these two
    _is_partial = False

    def __init__(
        self, reg: float | Tensor, objective: str, reduction: str, options: dict[str, Any]
    ) -> None:
        super().__init__()
        reg = from_array(reg)
        check_reg(reg)
        check_choice("objective", objective, _OBJECTIVES)
        check_choice("reduction", reduction, _REDUCTIONS)
        self.group = options.pop("group", None)
        partial = from_array(options.pop("partial", None))
        if partial is not None:
            check_partial(partial, options.get("unbalanced"), is_divided(self.group))
            if objective == "divergence":
                raise ValueError(
                    "objective is 'divergence', which has no partial form. Pass "
                    "objective='regularized' or 'linear'."
                )
            self._is_partial = True
            self._store("partial", partial)
        for name in options:
            if name not in (*_OPTIONS, "init"):
                raise TypeError(
                    f"{name} is not an option. Pass any of {', '.join(_OPTIONS)}, init, "
                    "partial, group."
                )
        rhos = check_options(**{name: options[name] for name in _OPTIONS if name in options})
        self._balanced = rhos == (math.inf, math.inf)
        if objective == "linear" and not self._balanced:
            raise ValueError(
                "objective is 'linear', which with unbalanced rewards moving nothing. Pass "
                "objective='regularized' or 'divergence'."
            )
        self.objective, self.reduction, self._options = objective, reduction, options
        self._store("reg", reg)

    @property
    def group(self) -> Group:
        """The process group among which the rows are divided, if any. It may be set."""
        return None if self._group is None else self._group.get()

    @group.setter
    def group(self, group: Group) -> None:
        is_divided(group)  # which checks its type
        self._group = None if group is None else HeldGroup(group, group is dist.group.WORLD)

    def _store(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self.register_buffer(name, value)
        else:
            setattr(self, name, value)

    def _after_cast(self, buffers_before: dict[str, Tensor]) -> None:
        """Narrow no fixed cost or ``reg`` below float32.

        The points that feed a metric's parameters are narrowed with them, since the two must agree.
        """
        metric = getattr(self, "metric", None)
        learns_metric = isinstance(metric, nn.Module) and bool(metric.state_dict())
        for name, before in buffers_before.items():
            after = getattr(self, name)
            narrowed = after.dtype != before.dtype and after.dtype.itemsize < 4
            if narrowed and (name in ("reg", "partial") or not learns_metric):
                setattr(self, name, before.to(after.device, torch.float32))

    def _losses(self, cost: AnyCost, a: Tensor | None, b: Tensor | None) -> Tensor:
        self._keep_status(None)  # in case the solve raises
        loss = self._solve(cost, a, b)
        self._keep_status(loss.status())
        return loss.value

    def _solve(self, cost: AnyCost, a: Tensor | None, b: Tensor | None) -> SolvedLoss:
        objective, reg, group = self.objective, self.reg, self.group
        partial = self.partial if self._is_partial else None
        init = self._options.get("init")
        options = Options(**{name: own for name, own in self._options.items() if name != "init"})
        if objective == "divergence":
            return solve_divergence(cost, a, b, reg, options, init, group)

        def general(cost: AnyCost, a: Tensor | None, b: Tensor | None) -> SolvedLoss:
            solution = solve(cost, a, b, reg=reg, partial=partial, group=group, **self._options)
            value = solution.linear if objective == "linear" else solution.regularized
            return SolvedLoss(value, (solution.status,))

        if partial is not None or group is not None or init is not None:
            return general(cost, a, b)
        return solve_loss(objective, cost, a, b, reg, options, general)

    def _reduce(self, losses: Tensor) -> Tensor:
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()

    def _describe(self, **own: Any) -> str:
        if self._is_partial:
            own["partial"] = self.partial
        shown = {**own, "reg": self.reg, "objective": self.objective, "reduction": self.reduction}
        shown.update(self._options)
        return ", ".join(f"{name}={_briefly(value)}" for name, value in shown.items())


def _briefly(option: Any) -> str:
    if isinstance(option, Tensor):
        return f"{type(option).__name__}{list(option.shape)}"
    return "Solution" if isinstance(option, Solution) else repr(option)


class SinkhornLoss(_Loss):
    """The loss between histograms on a fixed support.

    After a call, the attribute ``status`` has each sample's flags of ``Status``.

    A cost, ``reg`` or ``partial`` that is an ``nn.Parameter`` is learned, and any other tensor is a
    buffer. ``.half()`` and ``.bfloat16()`` leave such a buffer in float32, unless it holds the
    points of a metric module with tensors of its own. The ``state_dict`` has the keys ``cost`` (or
    ``x`` and ``y`` for a ``PointCloud``), ``reg`` and ``partial`` if they are tensors, and
    ``metric.*`` if the metric is a module. Later releases load it.

    Args:
        cost: A tensor (n, m), a ``Grid`` or a ``PointCloud``.
        reg: The regularisation, in the cost's units.
        objective: "linear", "regularized" or "divergence".
        reduction: "mean", "sum" or "none", over all leading dimensions.
        from_logits: Take a softmax of ``input`` over all its bins.
        normalize: Give both sides unit mass, and let an empty target pass unreported.
        ignore_index: A class index whose samples cost nothing, and do not count in the mean. In a
            balanced problem their ``status`` is ``EMPTY``, which is not reported.
        **options: Further keywords of ``solve``.

    Examples:
        >>> loss = SinkhornLoss(torch.tensor([[0.0, 1.0], [1.0, 0.0]]), 0.5, from_logits=True)
        >>> loss(torch.zeros(3, 2), torch.tensor([0, 1, -100]))
        tensor(0.5000)
    """

    cost: Tensor | Grid
    x: Tensor
    y: Tensor
    metric: Metric

    def __init__(
        self,
        cost: AnyCost,
        reg: float | Tensor,
        *,
        objective: str = "linear",
        reduction: str = "mean",
        from_logits: bool = False,
        normalize: bool = False,
        ignore_index: int = -100,
        **options: Any,
    ) -> None:
        super().__init__(reg, objective, reduction, options)
        cost = from_array(cost)
        ground_cost(cost)
        self.from_logits, self.normalize, self.ignore_index = from_logits, normalize, ignore_index
        self._on_points = isinstance(cost, PointCloud)
        for name, value in (vars(cost) if self._on_points else {"cost": cost}).items():
            self._store(name, value)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """The loss from ``input`` (..., n) to ``target``: weights (..., m), or class indices (...).

        On a grid the bins are (..., *shape), and a class index is a cell in row-major order.
        """
        input, target = from_array(input), from_array(target)
        cost = PointCloud(self.x, self.y, self.metric) if self._on_points else self.cost
        bins = ground_cost(cost).bins()
        if is_divided(group := self.group):
            return eagerly(self._loss_across, group, cost, bins, input, target)
        _check_sides(input, target, *bins)
        return self._loss(cost, bins, input, target, ALONE)

    def _loss_across(
        self, group: ProcessGroup, cost: AnyCost, bins: Bins, input: Tensor, target: Tensor
    ) -> Tensor:
        """``forward`` for this rank's rows."""
        together(group, _check_sides, input, target, *bins)
        form = tuple(input.shape[: -len(bins[0])]), input.dtype, input.requires_grad
        options = self.from_logits, self.normalize, self.ignore_index
        shared = {"the call": "SinkhornLoss", "input": form, "the options": options}
        agree(group, lambda: (None, shared))
        return self._loss(cost, bins, input, target, GroupRanks(group, ()))  # sums need no shards

    def _loss(
        self, cost: AnyCost, bins: Bins, input: Tensor, target: Tensor, ranks: Ranks
    ) -> Tensor:
        bins_a, bins_b = bins
        if self.from_logits:
            flat = _softmax(input.flatten(-len(bins_a)), ranks)
            input = flat if len(bins_a) == 1 else flat.view(input.shape)
        counted = None
        if _holds_classes(target):
            counted = target != self.ignore_index
            target = self._one_hot(target, input, bins_b)
            input = input.masked_fill(~counted[(..., *[None] * len(bins_a))], 0)
        if self.normalize:
            input = _normalized(input, bins_a, ranks)
            target = _normalized(target, bins_b, ALONE) if counted is None else target
            if self._balanced and not self._is_partial:  # two empty sides go unreported
                filled = target.flatten(-len(bins_b)).any(-1)
                input = input * filled[(..., *[None] * len(bins_a))]
        losses = self._losses(cost, input, target)
        if counted is None or self.reduction != "mean":
            return self._reduce(losses)
        return losses.sum() / counted.expand(losses.shape).sum().clamp_min(1)

    def _one_hot(self, target: Tensor, input: Tensor, bins_b: tuple[int, ...]) -> Tensor:
        """Empty for an ignored sample, and ``INVALID`` for an index out of range."""
        index = target[..., None].long()
        counted = index != self.ignore_index
        hot = (index == torch.arange(math.prod(bins_b), device=index.device)) & counted
        weights = hot.to(input.dtype if input.is_floating_point() else torch.float32)
        is_out_of_range = counted & ~hot.any(-1, keepdim=True)
        return weights.masked_fill(is_out_of_range, NO_SUCH_CLASS).unflatten(-1, bins_b)

    def extra_repr(self) -> str:
        names = ("x", "y") if self._on_points else ("cost",)
        return self._describe(**{k: getattr(self, k) for k in (*names, "from_logits", "normalize")})


def _holds_classes(target: Any) -> bool:
    is_whole = isinstance(target, Tensor) and not target.is_floating_point()
    return is_whole and target.dtype != torch.bool


def _check_sides(
    input: Tensor, target: Tensor, bins_a: tuple[int, ...], bins_b: tuple[int, ...]
) -> None:
    _check_bins("input", input, bins_a)
    batch = input.shape[: -len(bins_a)]
    if not _holds_classes(target):
        if getattr(target, "shape", None) == batch and batch[-len(bins_b) :] != bins_b:
            raise ValueError(
                f"target has one {target.dtype} for each sample. For class indices, pass "
                "target.long()."
            )
        _check_bins("target", target, bins_b)
    elif target.shape != batch:
        raise ValueError(
            f"target holds integers and has shape {tuple(target.shape)}. Pass class indices of "
            f"shape {tuple(batch)}, or target.float() for counts."
        )


def _check_bins(name: str, value: Any, bins: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a tensor of real numbers.")
    if value.shape[-len(bins) :] != bins:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, which does not fit the cost. Pass "
            f"(..., {', '.join(map(str, bins))}), with the bins last; movedim puts them there."
        )


def _at_least_single(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _softmax(logits: Tensor, ranks: Ranks) -> Tensor:
    """A softmax over all the ranks' bins, whose NaN samples pass no gradient."""
    logits = _at_least_single(logits)
    if ranks is ALONE:
        shares = logits.softmax(-1)
        if (values := peek(shares)) is not None and not math.isnan(values.sum()):
            return shares
        broken = shares.detach()[..., :1].isnan()
        return logits.masked_fill(broken, 0).softmax(-1).masked_fill(broken, math.nan)
    padded = nn.functional.pad(logits.detach(), (0, 1), value=-math.inf)  # a rank may have no bins
    peak = ranks.maximum(padded.amax(-1, keepdim=True))
    terms = (logits - peak).masked_fill(~peak.isfinite(), 0).exp()
    return (terms / ranks.sum(terms.sum(-1, keepdim=True))).masked_fill(~peak.isfinite(), math.nan)


def _normalized(weights: Tensor, bins: tuple[int, ...], ranks: Ranks) -> Tensor:
    if not weights.is_floating_point():
        return weights
    flat = _at_least_single(weights).flatten(-len(bins))
    broken = ~ranks.sum(flat.detach().sum(-1, keepdim=True)).isfinite()
    flat = flat.masked_fill(broken, 0)
    shares = divide(flat, ranks.sum(flat.sum(-1, keepdim=True)))
    return shares.masked_fill(broken, math.nan).unflatten(-1, bins)


class PointCloudLoss(_Loss):
    """The loss between clouds of points. It keeps its tensors and ``status`` as ``SinkhornLoss``.

    Args:
        reg: The regularisation, in the cost's units. An ``nn.Parameter`` is learned.
        metric: As for ``PointCloud``. The parameters of an ``nn.Module`` are learned.
        objective: "divergence", "regularized" or "linear".
        reduction: "mean", "sum" or "none", over all leading dimensions.
        **options: Further keywords of ``solve``.

    Examples:
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> PointCloudLoss(0.5, reduction="none")([x, x[:1]], [2 * x, x[1:]])
        tensor([0.5227, 1.0000])
    """

    def __init__(
        self,
        reg: float | Tensor,
        *,
        metric: Metric = "sqeuclidean",
        objective: str = "divergence",
        reduction: str = "mean",
        **options: Any,
    ) -> None:
        super().__init__(reg, objective, reduction, options)
        check_metric(metric)
        self.metric = metric

    def forward(
        self,
        x: TensorLike | Sequence[TensorLike],
        y: TensorLike | Sequence[TensorLike],
        a: TensorLike | Sequence[TensorLike] | None = None,
        b: TensorLike | Sequence[TensorLike] | None = None,
    ) -> Tensor:
        """The loss from points ``x`` (..., n, d) with weights ``a`` to ``y`` with weights ``b``.

        Either side may instead be a list of clouds of different sizes, with a list of weights.
        """
        if self._group is None:
            return self._reduce(self._losses(*self._checked(x, y, a, b)))
        checked = eagerly(together, self.group, self._checked, x, y, a, b)
        return self._reduce(self._losses(*checked))

    def _checked(
        self, x: Any, y: Any, a: Any, b: Any
    ) -> tuple[PointCloud, Tensor | None, Tensor | None]:
        (x, a), (y, b) = _stacked("x", x, "a", a), _stacked("y", y, "b", b)
        return PointCloud(x, y, self.metric), a, b

    def extra_repr(self) -> str:
        own = {} if isinstance(self.metric, nn.Module) else {"metric": self.metric}
        return self._describe(**own)


def _stacked(
    name: str, clouds: Any, weights_name: str, weights: Any
) -> tuple[Tensor, Tensor | None]:
    """Pad a list of clouds to one tensor, whose weights are zero on the padding."""
    if not isinstance(clouds, (list, tuple)):
        return clouds, from_array(weights)
    clouds = list(map(from_array, clouds))
    shapes = [tuple(getattr(cloud, "shape", ())) for cloud in clouds]
    if not shapes or any(len(shape) != 2 or shape[1] != shapes[0][1] for shape in shapes):
        raise ValueError(f"{name} lists the shapes {shapes}. Pass tensors (points, d) with one d.")
    if weights is None:
        weights = [cloud.new_ones(len(cloud), dtype=torch.bool) for cloud in clouds]
    arrived = [tuple(getattr(own, "shape", ())) for own in weights]
    if arrived != [shape[:1] for shape in shapes]:
        raise ValueError(
            f"{weights_name} lists the shapes {arrived}. Pass one weight for each point of {name}: "
            f"{[shape[:1] for shape in shapes]}."
        )
    pad, size = nn.functional.pad, max([shape[0] for shape in shapes])
    return (
        torch.stack([pad(cloud, (0, 0, 0, size - len(cloud))) for cloud in clouds]),
        torch.stack([pad(from_array(own), (0, size - len(own))) for own in weights]),
    )
