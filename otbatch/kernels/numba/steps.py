"""Whole steps on arrays, for the direct route. Each gives None where the general route must act."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...algorithm.derivatives import LOSSES, MATRICES, Needs
from ...algorithm.schedule import CLOSE_WEIGHTS, LARGE_DIVERGENCE, checks_close_weights
from ...core.problem import Settings
from ..base import SmallCall, Step
from . import derivatives, solving, unrolled
from .cotangents import loss_cotangents, matrix_cotangents
from .launch import NUMPY, Launch
from .sharp import WideDistances, is_sharp
from .targets import Destination

_CLOSE = 1.01 * CLOSE_WEIGHTS  # the general route rounds that distance differently

_Array = np.ndarray | None
_Gradients = list[Any] | None
"""In x, y, a and b, each of its input's shape; or None if the kernels did not give them all."""


def run_step(call: SmallCall, x: np.ndarray, y: _Array, a: _Array, b: _Array) -> Step | None:
    """See ``SmallCall.run``."""
    if call.output in MATRICES:
        return _normalize(call, x)
    dtype = NUMPY[call.settings.dtype]
    a = np.full((1, call.n), 1 / call.n, dtype) if a is None else a
    b = np.full((1, call.m), 1 / call.m, dtype) if b is None else b
    if call.output not in LOSSES:
        return _divergence(call, x, y, a, b)

    loss = _solver_for(call, x, y)(call, call.settings, call.output, x, y, a, b)
    if not loss.is_final:
        return None

    def pull_back(cotangent: np.ndarray, needs: Sequence[bool]) -> _Gradients:
        return _like(loss.pull_back(cotangent, Needs(*needs)), (x, y, a, b))

    return Step(loss.value.astype(dtype).reshape(call.shape), pull_back)


class _SolvedLoss:
    """One launch of the forward kernel, and then one of the backward kernel."""

    def __init__(
        self,
        call: SmallCall,
        settings: Settings,
        output: str,
        x: np.ndarray,
        y: _Array,
        a: np.ndarray,
        b: np.ndarray,
    ) -> None:
        self._output, self._tighter_tols = output, call.tighter_tols
        self._launch = Launch.of_arrays(settings, math.prod(call.shape), x, y, a, b)
        self._solved = solved = solving.run_solver(self._launch, call.budget)
        self.value = solved.linear if output == "linear" else solved.regularized
        self.is_final = not np.count_nonzero(solved.status)
        if checks_close_weights(settings):
            distances = solved.weight_distance.tolist()
            self.is_final &= not any(0 < d < _CLOSE for d in distances)

    def pull_back(self, cotangent: np.ndarray, needs: Needs) -> _Gradients:
        """The gradients in the weights are each sample's own, in float64."""
        launch, solved = self._launch, self._solved
        in_x = _destination(launch, launch.inputs.x, launch.inputs.x_index) if needs.x else None
        in_y = _destination(launch, launch.inputs.y, launch.inputs.y_index) if needs.y else None
        job = derivatives.make_job(
            launch,
            self._output,
            solved.f,
            solved.g,
            np.zeros(launch.samples, np.bool_),
            loss_cotangents(cotangent, launch.dtype),
            needs,
            self._tighter_tols,
        )
        incomplete = derivatives.run_job(launch, job, needs, (in_x, in_y))
        if np.count_nonzero(job.outputs.declined) or (incomplete is not None and incomplete.any()):
            return None
        return [
            in_x and in_x.entries,
            in_y and in_y.entries,
            job.rows.gradient if needs.a else None,
            job.columns.gradient if needs.b else None,
        ]


class _SharpLoss(_SolvedLoss):
    """The same for the clouds of ``sharp``."""

    def __init__(
        self,
        call: SmallCall,
        settings: Settings,
        output: str,
        x: np.ndarray,
        y: _Array,
        a: np.ndarray,
        b: np.ndarray,
    ) -> None:
        assert y is not None
        self._distances = WideDistances(x, y)
        wide = settings._replace(kind="dense", dtype=torch.float64)
        a, b = a.astype(np.float64), b.astype(np.float64)
        super().__init__(call, wide, output, self._distances.matrix, None, a, b)

    def pull_back(self, cotangent: np.ndarray, needs: Needs) -> _Gradients:
        gradients = super().pull_back(cotangent, needs._replace(x=needs.x or needs.y, y=False))
        if gradients is None:
            return None
        in_cost, _, in_a, in_b = gradients
        in_x = self._distances.pullback(in_cost, 0) if needs.x else None
        in_y = self._distances.pullback(in_cost, 1) if needs.y else None
        return [in_x, in_y, in_a, in_b]


def _solver_for(call: SmallCall, x: np.ndarray, y: _Array) -> type[_SolvedLoss]:
    return _SharpLoss if is_sharp(call.settings, x, y) else _SolvedLoss


def _destination(launch: Launch, like: np.ndarray, index: np.ndarray) -> Destination:
    return Destination(np.zeros(like.shape, like.dtype), index, len(like) == launch.samples)


def _like(gradients: _Gradients, inputs: Sequence[Any]) -> _Gradients:
    """In the inputs' dtype, and summed over the samples that share an input."""
    if gradients is None:
        return None
    for k, (gradient, like) in enumerate(zip(gradients, inputs, strict=True)):
        if gradient is not None:
            summed = gradient if len(gradient) == len(like) else gradient.sum(0)
            gradients[k] = summed.astype(like.dtype, copy=False)
    return gradients


def _divergence(
    call: SmallCall, x: np.ndarray, y: _Array, a: np.ndarray, b: np.ndarray
) -> Step | None:
    """As ``debiased``: the mass of ``a`` times the three terms at unit mass."""
    settings, dtype = call.settings, x.dtype
    mass_a, mass_b = (weights.sum(-1, np.float64, keepdims=True) for weights in (a, b))
    has_masses = all(0 < mass < math.inf for mass in (*mass_a.flat, *mass_b.flat))
    is_symmetric = y is not None or (call.n == call.m and (x == x.swapaxes(1, 2)).all())
    if not (settings.balanced() and has_masses and is_symmetric):
        return None
    unit_a, unit_b = (a / mass_a).astype(dtype), (b / mass_b).astype(dtype)
    as_cross, as_self = settings.in_role("cross"), settings.in_role("self")
    x_a, y_a, x_b, y_b = (x, None, x, None) if y is None else (x, x, y, y)
    solved = _solver_for(call, x, y)
    cross = solved(call, as_cross, "regularized", x, y, unit_a, (b / mass_a).astype(dtype))
    if not cross.is_final:
        return None
    self_a = solved(call, as_self, "regularized", x_a, y_a, unit_a, unit_a)
    self_b = solved(call, as_self, "regularized", x_b, y_b, unit_b, unit_b)
    difference = cross.value - (self_a.value + self_b.value) / 2
    is_large = difference.min() > LARGE_DIVERGENCE * settings.known_reg
    if not (self_a.is_final and self_b.is_final and is_large):
        return None

    def pull_back(cotangent: np.ndarray, needs: Sequence[bool]) -> _Gradients:
        needs_x, needs_y, needs_a, needs_b = needs
        if needs_x and y is None:  # the gradient in a matrix has to be made symmetric
            return None
        weight = cotangent.reshape(-1) * mass_a[:, 0]
        of_cross = cross.pull_back(weight, Needs(*needs))
        of_a = _self_gradients(self_a, -weight / 2, needs_x, needs_a)
        of_b = _self_gradients(self_b, -weight / 2, needs_y, needs_b)
        if of_cross is None or of_a is None or of_b is None:
            return None
        in_x, in_y, in_a, in_b = of_cross
        if needs_x:
            in_x = in_x + of_a.points
        if needs_y:
            in_y = in_y + of_b.points
        if needs_a:
            in_mass = cotangent.reshape(-1, 1) * difference[:, None]
            in_a = _through_unit_mass(in_a + of_a.weights, a, mass_a) + in_mass
        if needs_b:
            in_b = in_b / mass_a + _through_unit_mass(of_b.weights, b, mass_b)
        return _like([in_x, in_y, in_a, in_b], (x, y, a, b))

    return Step((mass_a[:, 0] * difference).astype(dtype).reshape(call.shape), pull_back)


class _SelfGradients(NamedTuple):
    """Those of a self term, in which both sides are the same points and weights."""

    points: Any
    weights: Any


def _self_gradients(
    term: _SolvedLoss, cotangent: np.ndarray, in_points: bool, in_weights: bool
) -> _SelfGradients | None:
    if not (in_points or in_weights):
        return _SelfGradients(None, None)
    gradients = term.pull_back(cotangent, Needs(in_points, in_points, in_weights, in_weights))
    if gradients is None:
        return None
    in_x, in_y, in_a, in_b = gradients
    return _SelfGradients(in_x + in_y if in_points else None, in_a + in_b if in_weights else None)


def _through_unit_mass(gradient: np.ndarray, weights: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """From a gradient in ``weights / mass`` to that in the weights."""
    return (gradient - (gradient * (weights / mass)).sum(-1, keepdims=True)) / mass


def _normalize(call: SmallCall, scores: np.ndarray) -> Step | None:
    """For scores without padding, and uniform weights."""
    if not scores.min() > np.finfo(scores.dtype).min:
        return None
    ones = (np.ones((1, size), scores.dtype) for size in (call.n, call.m))
    launch = Launch.of_arrays(call.settings, len(scores), scores, None, *ones)
    matrices = np.empty_like(scores)
    if np.count_nonzero(unrolled.write_matrices(launch, call.output, matrices)):
        return None

    def pull_back(cotangent: np.ndarray, needs: Sequence[bool]) -> _Gradients:
        in_scores = Destination(np.empty_like(scores), launch.inputs.x_index, is_whole=True)
        cotangents = matrix_cotangents(np.ascontiguousarray(cotangent).reshape(scores.shape))
        is_wanted = np.ones(len(scores), np.bool_)
        found = unrolled.reverse(
            launch, call.output, cotangents, is_wanted, Needs(x=True), (in_scores, None)
        )
        return None if np.count_nonzero(found.is_left) else [in_scores.entries, None, None, None]

    return Step(matrices.reshape(*call.shape, call.n, call.m), pull_back)
