"""What a converged sample claims, and the check of those claims against the truth.

The bounds on the error are::

    linear, regularized              1e-3 of the loss plus reg times the mass
    Their gradients                  1e-2 of the gradient
    f, g                             1e-2 of their norm, without the constant that they can trade
    log_plan                         1e-2 in each entry, or of its size if that is above 1
    A divergence; its gradients      1e-3 of it; 1e-2 of them
    Gradients of plan and apply      1e-2, plus 5 tol / reg times the mass for those in the cost

A gradient in which terms cancel counts as at least 3% of those terms. For a loss's gradient in the
cost, they are the plan. For that in the weights, they are ``reg`` plus the loss over the mass.

A sample is at a *kink* if parts of its plan trade less than 1e-11 of their mass, or if a change of
its weights by about 1e-13 of the mass moves the truth. Only that exempts ``f``, ``g``, ``log_plan``
or a gradient in the weights. Nothing exempts the others.
"""

import contextlib
import itertools
import warnings
from collections import Counter
from typing import NamedTuple

import torch

from otbatch import OTWarning, Status, divergence, solve

from ..helpers import small_working_set
from .problems import balance_blocks
from .truth import CERTIFIED, FIELDS, find_truth, probe, scalar

LOSSES = FIELDS[:2]
LOSS_RTOL = 1e-3  # of the loss's own size plus reg times the mass
GRADIENT_RTOL = 1e-2
NEGLIGIBLE = 3e-2  # a gradient below this share of the terms that cancel in it counts as that large
FLOW_ERRORS = 5  # times tol: what a misplaced flow can change, around a cycle of pairs
LIGHTEST = 1e-13  # of the mass: a sum over a few hundred bins does not resolve less in float64
DEFAULT_TOL = {torch.float32: 1e-4, torch.float64: 1e-9}


class Answer(NamedTuple):
    """What an engine gives, in float64."""

    converged: torch.Tensor
    tol: torch.Tensor
    """The default, or the larger error that is reported where large potentials round."""
    plan: torch.Tensor
    log_plan: torch.Tensor
    f: torch.Tensor
    g: torch.Tensor
    values: dict
    gradients: dict


def truth_of(problems):
    """otbatch supplies the guess, which ``find_truth`` corrects and certifies."""
    arguments = problems.matrix(problems.geometry), problems.a, problems.b
    options = {"unbalanced": problems.rho, "n_iter": 3000, "engine": "torch", "check": "ignore"}
    guess = solve(*arguments, reg=problems.reg, **options)
    return find_truth(problems, guess.f, guess.g)


def answer(problems, engine, dtype, streamed):
    b = problems.b if dtype == torch.float64 else problems.rounded_b
    tensors = (*problems.geometry, problems.a, b)
    leaves = [t.to(dtype, copy=True).requires_grad_() for t in tensors]
    *geometry, a, b = leaves
    options = {"reg": problems.reg, "unbalanced": problems.rho, "engine": engine, "check": "ignore"}
    pairs = a.shape[1] * b.shape[1]
    with small_working_set(pairs - 1) if streamed else contextlib.nullcontext():
        solution = solve(*problems.arguments(geometry, a, b), **options)
        product = solution.apply(probe(b.shape[1], 2).to(dtype))
        outputs = solution.linear, solution.regularized, scalar(solution.plan), scalar(product)
        gradients = [torch.autograd.grad(t.sum(), leaves, retain_graph=True) for t in outputs]
        log_plan, f, g = solution.log_plan, solution.f.flatten(1), solution.g.flatten(1)
    return Answer(
        solution.converged,
        solution.error.double().clamp_min(DEFAULT_TOL[dtype]),
        *(t.detach().double() for t in (solution.plan, log_plan, f, g)),
        {field: t.detach().double() for field, t in zip(FIELDS, outputs, strict=True)},
        {field: [t.double() for t in own] for field, own in zip(FIELDS, gradients, strict=True)},
    )


def norm(tensor):
    return tensor.flatten(1).norm(dim=1)


def unit_of(problems):
    """What a loss is judged against, besides its own size."""
    return problems.reg * problems.a.sum(-1)


def pull_lengths(problems, plan, field, side):
    """The size of a squared distance's gradient in each point: the mean, or for a plan the most."""
    cost = problems.matrix(problems.geometry)
    shares = (plan / plan.sum(2 - side, keepdim=True)).nan_to_num(0.0)
    if field in LOSSES:
        costs = (shares * cost).sum(2 - side)
    else:
        costs = cost.where(shares > 1e-6, 0).amax(2 - side)
    return 2 * (costs + problems.reg[:, None]).sqrt()[..., None]


def geometry_error(problems, truth, field, gradients, tol):
    """The relative error of a gradient in the cost or the points, per sample."""
    errors = [torch.zeros_like(problems.reg)]
    # A plan's gradient is a sum of flows over reg, and any flow may be off by tol.
    excused = 0 if field in LOSSES else FLOW_ERRORS * tol * truth.plan.sum((1, 2)) / problems.reg
    for side in range(len(problems.geometry)):
        actual, expected = gradients[side], truth.gradients[field][side]
        terms = truth.plan if problems.form == "dense" else truth.plan.sum(2 - side)
        if problems.form == "sqeuclidean":  # an outlier's long pull must not hide the others
            lengths = pull_lengths(problems, truth.plan, field, side)
            actual, expected = actual / lengths, expected / lengths
        least = NEGLIGIBLE * norm(terms).clamp_min(1e-9) / (1 if field in LOSSES else problems.reg)
        errors.append((norm(actual - expected) - excused) / norm(expected).maximum(least))
    return torch.stack(errors).amax(0)


def block_means(values, weights, blocks):
    """For each bin, the weighted mean over its block."""
    members = (blocks[:, :, None] == blocks[:, None]) * weights[:, None]
    return (members @ values[..., None])[..., 0] / members.sum(-1)


def comparable(gradient, weights, blocks, field, balanced):
    """A gradient in the weights, less what the kinks between blocks leave undetermined."""
    if field not in LOSSES or not balanced:  # the slope into an empty bin can be astronomical
        gradient = gradient.where(weights > 1e-20, 0)
    gradient = gradient - block_means(gradient, weights, blocks) * blocks.any(-1, keepdim=True)
    return gradient if field in LOSSES else gradient * weights / weights.amax(-1, keepdim=True)


def weights_error(problems, truth, field, gradients):
    """The relative error of a gradient in the weights, per sample."""

    def both_sides(all_gradients):
        in_a = comparable(
            all_gradients[-2], problems.a, problems.blocks_a, field, problems.balanced
        )
        in_b = comparable(
            all_gradients[-1], problems.b, problems.blocks_b, field, problems.balanced
        )
        return torch.cat([in_a, in_b], 1)

    actual, expected = both_sides(gradients), both_sides(truth.gradients[field])
    per_mass = truth.values[field].abs() / problems.a.sum(-1) + problems.reg
    size = per_mass if field in LOSSES else 1
    return norm(actual - expected) / norm(expected).clamp_min(NEGLIGIBLE * size)


def potentials_error(problems, truth, given):
    """The relative error of ``f`` and ``g``, less the constants that they can trade."""

    def both_sides(f, g):
        sides = (f, problems.a, problems.blocks_a), (g, problems.b, problems.blocks_b)
        own_bins = [
            (p.where(weights > 0, 0), 1.0 * (weights > 0), own) for p, weights, own in sides
        ]
        if not problems.balanced:
            return torch.cat([potential for potential, _, _ in own_bins], 1)
        return torch.cat([(p - block_means(p, live, own)) * live for p, live, own in own_bins], 1)

    actual, expected = both_sides(given.f, given.g), both_sides(truth.f, truth.g)
    rounding = torch.finfo(torch.float32).eps * (norm(truth.f) + norm(truth.g))
    return (norm(actual - expected) - rounding) / norm(expected).clamp_min(1e-6 * problems.reg)


def log_plan_error(problems, truth, given):
    """The largest error of an entry within the blocks. It is relative for those below -1."""
    same_block = problems.blocks_a[:, :, None] == problems.blocks_b[:, None]
    counts = same_block & (truth.log_plan > -1e30)
    errors = (given.log_plan - truth.log_plan).abs() / truth.log_plan.abs().clamp_min(1)
    return errors.where(counts, 0).amax((1, 2))


def sensitive_errors(problems, truth, given):
    """Those of the outputs that follow the potentials, by name."""
    errors = {
        "f or g": potentials_error(problems, truth, given),
        "log_plan": log_plan_error(problems, truth, given),
    }
    for field in FIELDS:
        error = weights_error(problems, truth, field, given.gradients[field])
        errors[f"the gradient of {field} in the weights"] = error
    return errors


def has_kink(problems, truth, samples):
    """Which of these samples have a kink that float64 does not resolve.

    Either the plan splits into more parts than it has blocks, or else the truth itself moves when
    each weight changes by up to twice ``LIGHTEST`` of the mass.
    """
    at_kink = truth.free_modes > (problems.blocks_b.amax(-1) + 1 if problems.balanced else 0)
    for change_a, change_b in itertools.product((raised, lowered, evened), repeat=2):
        others = (samples & ~at_kink).nonzero()[:, 0]
        if len(others) == 0:
            break
        own = problems.select(others)
        a, b = change_a(own.a), change_b(own.b)
        b = balance_blocks(a, b, own.blocks_a, own.blocks_b) if own.balanced else b
        moved = truth_of(own._replace(a=a, b=b))
        same_weights = (own.a / a).log()[:, :, None] + (own.b / b).log()[:, None]
        moved = moved._replace(log_plan=moved.log_plan + same_weights)
        errors = torch.stack(list(sensitive_errors(own, select(truth, others), moved).values()))
        at_kink[others] = (errors > GRADIENT_RTOL).any(0) & (moved.error < CERTIFIED)
    return at_kink


def evened(weights):
    return weights.maximum(1e-6 * LIGHTEST * weights.sum(-1, keepdim=True)).where(weights > 0, 0)


def lowered(weights):
    return weights.where(weights > LIGHTEST * weights.sum(-1, keepdim=True), 1e-12 * weights)


def raised(weights):
    floored = weights.maximum(2 * LIGHTEST * weights.sum(-1, keepdim=True)).where(weights > 0, 0)
    return floored * (1 + LIGHTEST * probe(weights.shape[1]))


def select(record, samples):
    def pick(value):
        if isinstance(value, dict):
            return {key: pick(entry) for key, entry in value.items()}
        return value[samples] if torch.is_tensor(value) else [pick(entry) for entry in value]

    return type(record)(*pick(record))


def check_claims(problems, truth, engine, dtype, streamed=False):
    """Return the counts of the outcomes, and the samples that break each claim."""
    given = answer(problems, engine, dtype, streamed)
    claimed, unit = given.converged, unit_of(problems)
    cost = problems.matrix(problems.geometry)
    linear = given.values["linear"]
    broken = {
        "a loss is not finite": ~(linear + given.values["regularized"]).isfinite(),
        "linear is negative": linear < 0,
        "linear is not the plan's cost": (linear - (given.plan * cost).sum((1, 2))).abs()
        > LOSS_RTOL * (linear + unit),
        "there is no certified truth": claimed & ~(truth.error < CERTIFIED),
    }
    for field in LOSSES:
        error, size = (given.values[field] - truth.values[field]).abs(), truth.values[field].abs()
        broken[f"{field} is off"] = claimed & ~(error <= LOSS_RTOL * (size + unit))
    for field in FIELDS:
        error = geometry_error(problems, truth, field, given.gradients[field], given.tol)
        broken[f"the gradient of {field} in the cost is off"] = claimed & ~(error <= GRADIENT_RTOL)

    errors = sensitive_errors(problems, truth, given)
    is_off = {output: claimed & ~(error <= GRADIENT_RTOL) for output, error in errors.items()}
    is_any_off = torch.stack(list(is_off.values())).any(0)
    exempt = is_any_off & has_kink(problems, truth, is_any_off)
    broken |= {f"{output} is off": samples & ~exempt for output, samples in is_off.items()}

    counts = Counter(problems=len(claimed), converged=int(claimed.sum()), exempt=int(exempt.sum()))
    return counts, {
        claim: mask.nonzero()[:, 0].tolist() for claim, mask in broken.items() if mask.any()
    }


def true_divergence(problems):
    """Its value, its gradients in the points and the weights, and whether those are certain."""
    (x, y), a, b = problems.geometry, problems.a, problems.b
    cross = truth_of(problems)
    value, gradients = cross.values["regularized"], list(cross.gradients["regularized"])
    if problems.balanced:  # it is rescaled, which the gradients in the weights ignore
        b = b * (a.sum(-1, keepdim=True) / b.sum(-1, keepdim=True))
    is_certified = cross.error < CERTIFIED
    for side, (points, weights) in enumerate(((x, a), (y, b))):
        own = truth_of(problems._replace(geometry=(points, points), a=weights, b=weights))
        in_x, in_y, in_a, in_b = own.gradients["regularized"]
        value = value - own.values["regularized"] / 2
        gradients[side] = gradients[side] - (in_x + in_y) / 2
        gradients[2 + side] = gradients[2 + side] - (in_a + in_b) / 2
        is_certified &= own.error < CERTIFIED
    if not problems.balanced:
        excess = a.sum(-1) - b.sum(-1)
        value = value + problems.reg / 2 * excess**2
        gradients[2] = gradients[2] + (problems.reg * excess)[:, None]
        gradients[3] = gradients[3] - (problems.reg * excess)[:, None]
    return value, gradients, is_certified, has_kink(problems, cross, ~is_certified)


def check_divergence(problems, truth, engine, dtype):
    """Return how many samples are reported as inaccurate, and the others that break each claim."""
    value, expected, is_certified, at_kink = truth
    tensors = (*problems.geometry, problems.a, problems.b)
    *geometry, a, b = leaves = [t.to(dtype, copy=True).requires_grad_() for t in tensors]
    options = {"reg": problems.reg, "unbalanced": problems.rho, "engine": engine}
    with warnings.catch_warnings(record=True) as reports:
        warnings.simplefilter("always", OTWarning)
        given = divergence(*problems.arguments(geometry, a, b), **options)
        actual = [t.double() for t in torch.autograd.grad(given.sum(), leaves)]
    claimed = torch.ones_like(is_certified)
    for report in reports:
        if getattr(report.message, "status", None) == Status.NOT_CONVERGED:
            claimed[[index for (index,) in report.message.samples]] = False

    def in_weights(gradients):
        sides = zip(gradients[2:], (problems.a, problems.b), strict=True)
        parts = []
        for gradient, weights in sides:
            gradient = gradient.where(weights > 0, 0)
            mean = gradient.sum(-1, keepdim=True) / (weights > 0).sum(-1, keepdim=True)
            parts.append((gradient - mean * problems.balanced).where(weights > 0, 0))
        return torch.cat(parts, 1)

    def is_off(actual, expected, rounding):
        return ~(norm(actual - expected) <= GRADIENT_RTOL * norm(expected) + rounding)

    eps = torch.finfo(torch.float32).eps
    in_points = (torch.cat(gradients[:2], 1) for gradients in (actual, expected))
    broken = {
        "there is no certified truth": ~is_certified,
        "the value is off": (given - value).abs() > LOSS_RTOL * value + 1e-11 * unit_of(problems),
        "the gradient in the points is off": is_off(*in_points, eps * norm(problems.a)),
        "the gradient in the weights is off": ~at_kink
        & is_off(in_weights(actual), in_weights(expected), eps * norm(actual[2])),
    }
    broken = {claim: (mask & claimed).nonzero()[:, 0].tolist() for claim, mask in broken.items()}
    return int((~claimed).sum()), {claim: samples for claim, samples in broken.items() if samples}
