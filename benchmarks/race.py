"""Each solver at its loosest setting that is accurate enough."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import contenders
from .contenders import Contender
from .measure import best_in_rounds, best_times, milliseconds, progress, timed
from .tables import against, print_table
from .workloads import GRADIENT_RTOL, LOSS_RTOL, WORKLOADS, Workload, errors

# Over the fastest peer, for linear and regularized; over the POT loop; and the torch engine's own.
TARGETS = {
    "digits": (30, 12, 700, 3),
    "small": (None, None, None, None),
    "sets": (30, 25, 1000, 1),
    "colours": (30, 20, None, 3),
    "sharp": (None, 20, None, 1),
    "images": (80, 80, 80, 3),
    "grid": (None, None, 250, None),
    "odd": (10, 20, None, 1),
    "oblong": (10, 10, None, 1),
    "64d": (10, 12, None, 1),
}
_WITHOUT_LOOP = ("odd", "oblong", "64d")  # it takes minutes, and is far from the fastest peer
QUICK = ("digits", "sets")
_HEADLINES = {
    "digits": "256 histograms of 64 bins",
    "small": "8 histograms of 64 bins",
    "sets": "1024 costs of 32 x 32",
    "colours": "32 pairs of 256-point clouds",
    "grid": "64 images of 28 x 28, as a `Grid`",
}

_PROBE = 12  # a setting is tried first on one sample in this many
_QUICK_SHARE = 16  # in quick mode the POT loop runs on one sample in this many
_BEHIND = 1.3  # times the fastest peer so far: a tighter setting would only be slower
_ROUNDS, _TURN = 4, 0.5  # of the final timing, and the seconds that each solver gets in one
_WORTH_REPEATING = 4.0  # seconds
LONGEST = 30.0  # seconds: a step that takes longer is not pursued


class Outcome(NamedTuple):
    contender: Contender
    setting: float
    samples: int
    seconds: float
    loss_error: float
    gradient_error: float

    @property
    def accurate(self) -> bool:
        return self.loss_error <= LOSS_RTOL and self.gradient_error <= GRADIENT_RTOL


def attempts(
    contender: Contender, work: Workload, truth: tuple[Tensor, Tensor], probe: bool = True
) -> Iterator[Outcome]:
    """One run at each setting. A setting that the first samples rule out runs on those alone."""
    parts = (
        [work.head(max(2, len(work) // _PROBE)), work] if contender.separable and probe else [work]
    )
    for setting in contender.settings:
        for part in parts:
            seconds, result = timed(contender.prepare(part, setting))
            outcome = Outcome(contender, setting, len(part), seconds, *errors(result, truth))
            if not outcome.accurate:
                break
        yield outcome


def qualify(
    contender: Contender, work: Workload, truth: tuple[Tensor, Tensor], limit: float
) -> Outcome:
    """The first accurate setting, timed; or the one that gave NaN or passed ``limit``."""
    for outcome in attempts(contender, work, truth):
        if (outcome.accurate or outcome.seconds > limit) and outcome.seconds < _WORTH_REPEATING:
            # A first run can be far slower than the next.
            step = contender.prepare(work.head(outcome.samples), outcome.setting)
            seconds = best_times(step)[0] if outcome.accurate else timed(step)[0]
            outcome = outcome._replace(seconds=min(seconds, outcome.seconds))
        lost = math.isnan(outcome.loss_error + outcome.gradient_error) or outcome.seconds > limit
        if outcome.accurate or lost:
            break
    progress(
        f"{contender.library} ({contender.variant}) at {outcome.setting:g}: "
        f"{milliseconds(outcome.seconds)} ms, errors {_errors(outcome)}"
        + ("" if outcome.accurate else ", not accurate")
    )
    return outcome


def fastest(
    field: Iterable[Contender], work: Workload, truth: tuple[Tensor, Tensor], limit: float
) -> Outcome | None:
    """The best accurate variant. One that falls behind before it is accurate drops out."""
    best = None
    for contender in field:
        outcome = qualify(
            contender, work, truth, min(limit, _BEHIND * best.seconds) if best else limit
        )
        if outcome.accurate and (best is None or outcome.seconds < best.seconds):
            best = outcome
    return best


def side_by_side(outcomes: Sequence[Outcome], work: Workload) -> list[Outcome]:
    """Time these again in turns, since the machine's speed drifts between their trials."""
    steps = [outcome.contender.prepare(work, outcome.setting) for outcome in outcomes]
    times = best_in_rounds(steps, _ROUNDS, _TURN)
    return [o._replace(seconds=min(t, o.seconds)) for o, t in zip(outcomes, times, strict=True)]


def _errors(outcome: Outcome) -> str:
    return f"{outcome.loss_error:.0e}, {outcome.gradient_error:.0e}"


def _cell(outcome: Outcome | None) -> str:
    return milliseconds(outcome.seconds) if outcome else "-"


def _loop(work: Workload, quick: bool) -> Outcome | None:
    part = work.head(max(2, len(work) // _QUICK_SHARE)) if quick else work
    truth, outcome = part.truth("linear"), None
    for contender in contenders.pot_loop():  # each variant is slower than the one before
        if outcome := fastest([contender], part, truth, LONGEST):
            return outcome._replace(seconds=outcome.seconds * len(work) / len(part))
    return None


def run(names: Sequence[str], device: torch.device, quick: bool, peers: bool) -> None:
    engines = ["auto", contenders.plain_engine(device)] + ["triton"] * (
        device.type == "cuda" and contenders.installed("triton")
    )
    libraries = {
        "OTT": contenders.ott,
        "ot.solve_batch": contenders.pot_batch,
        "GeomLoss": contenders.geomloss,
    }
    has_pot = contenders.installed("ot")
    times, accuracies, ratios, headlines, loops = [], [], [], [], {}
    for name in names:
        if name in ("images", "grid") and not contenders.installed("mlxtend"):
            progress(f"{name} is skipped: it needs mlxtend")
            continue
        work = WORKLOADS[name]().to(device)
        for column, objective in enumerate(("linear", "regularized")):
            progress(f"-- {work.name}, {objective}")
            truth = work.truth(objective)
            for engine in engines:
                contenders.ours(objective, engine).prepare(work, 1e-4)()  # compiles
            own = [fastest([contenders.ours(objective, e)], work, truth, LONGEST) for e in engines]

            loop = None
            if objective == "linear" and has_pot and peers and name not in _WITHOUT_LOOP:
                loop = loops[name] = loops.get("images") if work.as_grid else _loop(work, quick)
            rivals = dict.fromkeys(libraries)
            for library, variants in libraries.items() if peers else ():
                if (work.as_grid and library != "OTT") or (
                    library == "ot.solve_batch" and not has_pot
                ):
                    continue
                field = list(variants(objective, work))[: 1 if quick else None]
                so_far = [o.seconds for o in (loop, *rivals.values()) if o]
                limit = min([LONGEST, *(_BEHIND * s for s in so_far)])
                rivals[library] = fastest(field, work, truth, limit)

            accurate = [o for o in (loop, *rivals.values()) if o]
            best = min(accurate, key=lambda outcome: outcome.seconds, default=None)
            if best and best is not loop and all(own) and not quick:
                best, *own = side_by_side([best, *own], work)
                rivals[best.contender.library] = best
            outcomes = *own, loop, *rivals.values()
            times.append([work.name, objective, *map(_cell, outcomes)])
            accuracies.append([work.name, objective, *(_errors(o) if o else "-" for o in outcomes)])
            if objective == "linear" and name in _HEADLINES:
                batched = min(filter(None, rivals.values()), key=lambda o: o.seconds, default=None)
                headlines.append([_HEADLINES[name], *map(_cell, (own[0], loop, batched))])
            row = [work.name, objective, "none is accurate"]
            if best:
                row[2] = f"{best.contender.library} ({best.contender.variant})"
            for rival, outcome, target in (
                (best, own[0], column),
                (loop, own[0], 2),
                (best, own[1], 3),
            ):
                shown = rival and outcome
                row.append(
                    against(rival.seconds / outcome.seconds, TARGETS[name][target])
                    if shown
                    else "-"
                )
            ratios.append(row)

    header = ["Workload", "Loss", *(f"otbatch, {e}" for e in engines), "POT loop", *libraries]
    print_table("Milliseconds per step", header, times)
    print_table("Their errors, in the loss and in the gradient", header, accuracies)
    header = [
        "Workload",
        "Loss",
        "Fastest peer",
        "Over that peer",
        "Over the POT loop",
        "torch engine over that peer",
    ]
    print_table("Speed-ups", header, ratios)
    header = [
        "Workload",
        "otbatch",
        "POT loop",
        "Fastest of `ot.solve_batch`, OTT-JAX and GeomLoss",
    ]
    print_table("Headline milliseconds", header, headlines)
    if quick:
        print(f"\nQuick mode: one variant per peer, and the loop from 1 sample in {_QUICK_SHARE}.")
