"""Float32 GPU kernels for balanced dense costs, and for ``normalize``. It is a ``base.Engine``.

- Dense costs of up to 1024 columns and 2**21 pairs, without ``unroll``. One program solves one
  sample from start to end, so a batch takes one launch forward, and one backward for a loss. Torch
  computes the other outputs and the gradient in ``reg``, and checks that the potentials are
  accurate enough for a gradient in the weights.
- ``normalize`` up to 128 x 128, with its gradients in the scores and the temperature, but not in
  the weights. A program holds one small sample, or many tiny ones; see ``unrolled``.

The kernels compile at first use, once for each shape in ``tiles``.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...algorithm import looseness
from ...algorithm.batch import Batch, Table, Targets
from ...algorithm.derivatives import LOSSES, Gradients, Needs
from ...core.precision import TIGHTEST_TOL
from ...core.problem import Optimum
from ..base import NO_OFFER, Attempt, Facts, Offer, PulledBack, Vjp, lacks_potentials
from . import launch, unrolled
from .tiles import WIDEST

_MOST_PAIRS = 2**21  # of a sample: an estimate of where torch, on the whole GPU, overtakes it
# Ctrl-C cannot stop a program, so these two are meant to end it within about a second.
_MOST_VISITED_PAIRS = 2**34
_MOST_ITERATIONS = 10**5
# The adjoint system of a gradient in the weights is solved at least this far. A sample that needs
# a smaller residual gets those gradients from torch.
_SENSITIVE_SYSTEM_TOL = 1e-5


def offer(facts: Facts) -> Offer:
    settings = facts.settings
    if settings.dtype != torch.float32 or not settings.balanced():
        return NO_OFFER
    if settings.unroll:
        return Offer(settings.n_iter) if unrolled.supports(facts) else NO_OFFER
    # The solver declines some samples, and handing those to torch takes a read.
    if settings.kind != "dense" or not settings.may_hand_on(facts.device):
        return NO_OFFER
    if facts.m > WIDEST or facts.pairs > min(_MOST_PAIRS, facts.working_set):
        return NO_OFFER
    return Offer(_most_iterations(facts.pairs))


def _most_iterations(pairs: int) -> int:
    return min(_MOST_ITERATIONS, _MOST_VISITED_PAIRS // pairs)


def solve(batch: Batch, init: Tensor | None, budget: int) -> Attempt:
    return Attempt(*launch.solve(batch, init, budget))


def normalize(batch: Batch, output: str, out: Tensor) -> Tensor:
    """It declines no sample."""
    unrolled.normalize(batch, output, out)
    return out.new_zeros(len(batch), dtype=torch.bool)


def pull_back(
    batch: Batch, vjp: Vjp, needs: Needs, targets: Targets, tighter_tols: tuple[float, ...]
) -> PulledBack | None:
    if batch.settings.unroll:
        return None if needs.a or needs.b else _pull_back_normalized(batch, vjp, targets[0])
    if vjp.output not in LOSSES or needs.reg:
        return None
    return _pull_back_loss(batch, vjp, needs, targets[0])


def _pull_back_normalized(batch: Batch, vjp: Vjp, target: Table | None) -> PulledBack:
    in_reg = unrolled.pull_back(batch, vjp, target)
    declined = torch.zeros_like(in_reg, dtype=torch.bool)
    return PulledBack(Gradients(reg=in_reg), torch.zeros_like(in_reg), declined, None)


def _pull_back_loss(batch: Batch, vjp: Vjp, needs: Needs, target: Table | None) -> PulledBack:
    settings = batch.settings
    is_sensitive = looseness.is_sensitive(settings, vjp.output, needs)
    tol = min(settings.tol, _SENSITIVE_SYSTEM_TOL) if is_sensitive else settings.tol
    tol = max(tol, TIGHTEST_TOL[torch.float32])
    budget = min(settings.n_iter, _most_iterations(batch.pairs))
    in_a, in_b, residual, declined = launch.pull_back(batch, vjp, target, tol, budget)

    incomplete = lacks_potentials(vjp, needs)
    if is_sensitive:
        # The kernel needs the tolerance, which a factorised check would leave out.
        iterative = replace(batch, is_lean=False)
        is_loose, needed_tol = looseness.check_batch(
            iterative, vjp.f, vjp.g, vjp.output, has_rounded_f=True
        )
        if vjp.output == "linear":
            is_loose |= needed_tol < tol
        incomplete = is_loose if incomplete is None else incomplete | is_loose
    gradients = Gradients(a=in_a if needs.a else None, b=in_b if needs.b else None)
    return PulledBack(gradients, residual, declined, incomplete)


def evaluate(
    batch: Batch, output: str, f: Tensor, g: Tensor, values: Tensor | None, out: Tensor
) -> None:
    """There is no kernel for this."""


def unpadded(batch: Batch) -> None:
    """There is no kernel for this."""


def extend(batch: Batch, f: Tensor, g: Tensor) -> None:
    """There is no kernel for this."""


def find_loose(
    batch: Batch, optimum: Optimum, output: str, tighter_tols: tuple[float, ...]
) -> None:
    """There is no kernel for this."""
