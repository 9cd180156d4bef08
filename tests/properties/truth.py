"""The solution of a batch and its derivatives, from the definitions alone.

A plan of the form ``a b exp((f + g - C) / reg)`` is optimal if it has the right marginals. Newton's
method here makes them right to ``CERTIFIED``, so the guess that it starts from is not trusted.
Derivatives are autograd's, through one more Newton step.
"""

import math
from typing import NamedTuple

import torch

CERTIFIED = 1e-11  # the L1 error of the marginals, over the mass
FIELDS = ("linear", "regularized", "plan", "apply")

# A plan has a kink if its parts trade less than this share of their mass. A change of the weights
# by fifty roundings of float64 then moves the gradient of `linear` by a hundredth.
KINK = 1e-11

_STEPS = 100
_DEPTH = 600  # exponents are clamped to this; only an empty bin's can be so large


class Truth(NamedTuple):
    error: torch.Tensor
    """Of the marginals. The truth is certified where this is below ``CERTIFIED``."""
    plan: torch.Tensor
    log_plan: torch.Tensor
    f: torch.Tensor
    g: torch.Tensor
    free_modes: torch.Tensor
    """In how many ways the potentials can shift at a ``KINK``. A balanced plan has at least one."""
    values: dict
    """Each field as one number per sample; see ``scalar``."""
    gradients: dict
    """Of each field, in the geometry, ``a`` and ``b``."""


def probe(*shape):
    """Fixed numbers of order 1, all different."""
    return torch.arange(1, math.prod(shape) + 1).square().sin().view(shape)


def scalar(output):
    """One number per sample that depends on every entry of an output."""
    return (output * probe(*output.shape[1:]).to(output)).flatten(1).sum(1)


def _two_sum(x, y):
    """The rounded sum and its rounding error."""
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _reduced(cost, f, g):
    """``C - f - g`` to the last digit, however large the potentials are."""
    partial, first_error = _two_sum(cost.detach(), -f[:, :, None])
    total, second_error = _two_sum(partial, -g[:, None])
    return total + (first_error + second_error) + (cost - cost.detach())


def _log_mean(exponent, weights):
    """``log sum_j weights_j exp(exponent_ij)``, with a finite slope in a zero weight."""
    weights = weights[:, None]
    peak = exponent.detach().where(weights > 0, -math.inf).amax(-1, keepdim=True)
    terms = weights * (exponent - peak).clamp_max(_DEPTH).exp()
    return peak[..., 0] + terms.sum(-1).log()


class Dual:
    """The problem about a guess ``(f0, g0)``. The unknowns are ``(g - g0) / reg``, called v."""

    def __init__(self, cost, a, b, reg, rho, f0, g0):
        self.a, self.b, self.reg, self.f0, self.g0 = a, b, reg[:, None], f0, g0
        self.soft_a, self.soft_b = self.reg / rho[0], self.reg / rho[1]
        self.gains = -_reduced(cost, f0, g0) / reg[:, None, None]
        self.decay_a, self.decay_b = f0 / rho[0], g0 / rho[1]

    def rows(self, v):
        """``u = (f - f0) / reg`` that makes the row sums right."""
        return -(_log_mean(self.gains + v[:, None], self.b) + self.decay_a) / (1 + self.soft_a)

    def targets(self, u, v):
        """The optimal plan's marginals."""
        rows = self.a * (-self.decay_a - self.soft_a * u).clamp_max(_DEPTH).exp()
        return rows, self.b * (-self.decay_b - self.soft_b * v).clamp_max(_DEPTH).exp()

    def residual(self, v):
        """The logarithm of each column's sum over its target."""
        received = _log_mean(self.gains.mT + self.rows(v)[:, None], self.a)
        return received + self.decay_b + (1 + self.soft_b) * v

    def error(self, v):
        residual = self.residual(v)
        shares = self.b / self.b.sum(-1, keepdim=True)
        # A column whose mass is destroyed has a residual that is only the rounding of its decay.
        residual = residual.where(self.decay_b + self.soft_b * v - residual.abs() < _DEPTH, 0)
        return (shares * residual.clamp_max(_DEPTH).expm1().abs()).sum(-1)

    def jacobian(self, v, damping):
        rows = (self.gains + (v + self.b.log())[:, None]).softmax(-1)
        columns = (self.gains.mT + (self.rows(v) + self.a.log())[:, None]).softmax(-1)
        diagonal = (1 + self.soft_b + damping)[..., None] * torch.eye(v.shape[1])
        return diagonal - columns @ rows / (1 + self.soft_a[..., None])

    def newton(self, v, damping):
        jacobian = self.jacobian(v, damping)
        return v - torch.linalg.solve_ex(jacobian, self.residual(v)[..., None])[0][..., 0]

    def differentiable(self, v, damping):
        """The solution ``v``, with the derivative of a Newton step from there.

        The Jacobian is symmetric under the columns' masses. Using that here keeps the rounding in
        a light column's part of the gradient as small as its mass.
        """
        masses = self.targets(self.rows(v), v)[1].detach()
        has_mass = masses > 1e-200
        right = (masses * self.residual(v)).where(has_mass, 0)
        step = torch.linalg.solve_ex(self.jacobian(v, damping).detach().mT, right[..., None])[0]
        step = (step[..., 0] / masses.where(has_mass, 1)).where(has_mass, 0)
        return v - (step - step.detach())

    def free_modes(self, v):
        """The number of the Jacobian's eigenvalues that are below ``KINK``."""
        jacobian = self.jacobian(v, 0.0)
        # It is symmetric under the columns' masses, and this is its symmetric form.
        diagonal = jacobian.diagonal(dim1=1, dim2=2)
        links = (jacobian - diagonal.diag_embed()).abs().sqrt()
        symmetric = diagonal.diag_embed() - links * links.mT
        return (torch.linalg.eigvalsh(symmetric.nan_to_num(0.0)) < KINK).sum(-1)

    def plain(self, v):
        return v - self.residual(v) / (1 + self.soft_b)


def _converge(dual):
    """Damped Newton steps, each kept only if it does not raise the error by much.

    They go on past ``CERTIFIED`` for as long as they gain, since a near kink magnifies the error.
    """
    v = dual.plain(torch.zeros_like(dual.b))
    error, damping = dual.error(v), torch.full_like(dual.reg, 1e-6)
    running = torch.ones_like(error, dtype=torch.bool)
    for _ in range(_STEPS):
        if not running.any():
            break
        proposal = dual.plain(dual.newton(v, damping))
        new_error = dual.error(proposal)
        kept = running & (new_error < 1.001 * error)
        is_last = (error < CERTIFIED / 10) & ~(new_error < 0.7 * error) & (damping[:, 0] <= 1e-15)
        running = running & ~is_last
        v, error = proposal.where(kept[:, None], v), new_error.where(kept, error)
        damping = damping * torch.where(kept, 0.1, 30)[:, None]
        damping = damping.masked_fill(error[:, None] < CERTIFIED / 10, 0).clamp(1e-15, 1e3)
    return v, error


def find_truth(problems, f, g):
    """The truth of these problems, from a guess of their potentials."""
    leaves = [t.clone().requires_grad_() for t in (*problems.geometry, problems.a, problems.b)]
    *geometry, a, b = leaves
    if problems.balanced:
        b = b * (a.sum(-1, keepdim=True) / b.sum(-1, keepdim=True))
    cost, (rho_a, rho_b) = problems.matrix(geometry), problems.rho
    with torch.no_grad():  # a first solve corrects the guess, so that the second has small unknowns
        rough = Dual(cost, a, b, problems.reg, problems.rho, f, g)
        step, _ = _converge(rough)
        f, g = f + rough.reg * rough.rows(step), g + rough.reg * step
    dual = Dual(cost, a, b, problems.reg, problems.rho, f, g)
    with torch.no_grad():
        solved, error = _converge(dual)
    # A balanced system is singular along the constant of each block, which moves no plan.
    v = dual.differentiable(solved, 1e-15 if problems.balanced else 0.0)
    u, reg = dual.rows(v), dual.reg

    exponent = dual.gains + u[:, :, None] + v[:, None]
    plan = a[:, :, None] * (b[:, None] * exponent.clamp_max(_DEPTH).exp())
    rows, columns = dual.targets(u, v)
    f, g = f + reg * u, g + reg * v
    # The value is the plain sum. Its derivative is taken through C = f + g - reg * exponent, in
    # which the costs that the plan pays do not cancel.
    entropy = (plan * exponent.clamp(-2 * _DEPTH, _DEPTH)).sum((1, 2))
    # Both sides move the same mass, so the opposite constants of a large rho can be taken out.
    both = torch.cat([f, -g], 1).detach()
    offset = both.gather(1, both.abs().argmin(1, keepdim=True))
    worth = (rows * (f - offset)).sum(-1) + (columns * (g + offset)).sum(-1)
    linear = worth - problems.reg * entropy
    linear = (plan * cost).sum((1, 2)).detach() + (linear - linear.detach())
    regularized = linear + problems.reg * (entropy - rows.sum(-1) + a.sum(-1) * b.sum(-1))
    for rho, weights, marginal, potential in ((rho_a, a, rows, f), (rho_b, b, columns, g)):
        if rho < math.inf:  # rho KL(marginal, weights), where their ratio is exp(-potential / rho)
            lost = -(-potential / rho).clamp_max(_DEPTH).expm1() * weights
            regularized = regularized + (rho * lost - marginal * potential).sum(-1)

    outputs = linear, regularized, scalar(plan), scalar(plan @ probe(plan.shape[2], 2))
    values = dict(zip(FIELDS, outputs, strict=True))
    gradients = {
        field: torch.autograd.grad(value.sum(), leaves, retain_graph=True)
        for field, value in values.items()
    }
    misplaced = (plan.sum(2) - rows).abs().sum(-1) + (plan.sum(1) - columns).abs().sum(-1)
    error = error.maximum(misplaced.detach() / (a + rows).detach().sum(-1))
    values = {field: value.detach() for field, value in values.items()}
    with torch.no_grad():
        log_plan = exponent + a.log()[:, :, None] + b.log()[:, None]
        free_modes = dual.free_modes(solved)
    f, g = f.detach(), g.detach()
    return Truth(error, plan.detach(), log_plan, f, g, free_modes, values, gradients)
