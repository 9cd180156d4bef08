"""A checked problem and its result: what passes between the layers.

Pickles hold these tuples by position. So a new field goes last, and has a default.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .precision import DEFAULT_TOL


class Settings(NamedTuple):
    """All that is not a tensor. Each field is an argument of the custom operators."""

    kind: str
    """Of the cost. This and the next two fields are those of its ``costs.Description``."""
    cost_integers: tuple[int, ...]
    cost_floats: tuple[float, ...]
    dtype: torch.dtype
    """Of the results."""
    n_iter: int
    tol: float
    rho_a: float
    """The algorithm sees this and ``rho_b`` only through ``algorithm.marginals``."""
    rho_b: float
    engine: str
    check: str
    mass_rtol: float
    known_reg: float
    """``reg`` if it was given as a number, and so is known without a read; otherwise 0."""
    role: str
    """ "alone", or the term of a divergence: "self", "cross", or "checked cross" if its cost must
    be checked for symmetry."""
    reported_error: float = math.inf
    """With ``tol=0``, ``NOT_CONVERGED`` is reported only above this error."""
    working_dtype: torch.dtype = torch.float64
    """Of the potentials, and of all plain-torch arithmetic."""
    unroll: bool = False
    """Whether to run exactly ``n_iter`` textbook iterations, and to differentiate those."""
    weights: str = "any"
    """What is known of them without a read: "uniform" if none were given, "masks" if each side is
    uniform on the bins that have mass, and otherwise "any"."""
    group: str = ""
    """The key of the process group among which the rows are divided, if any; see ``ranks``."""
    shards: tuple[int, ...] = ()
    """How many rows each of its ranks has."""
    partial: bool = False
    """Whether the plan moves a mass of 1, and at most each weight. ``regularized`` then lacks the
    term ``reg sum(a) sum(b)``; see ``otbatch.partial``."""

    def in_role(self, role: str) -> "Settings":
        return _changed(self, {"role": role})

    def with_engine(self, engine: str) -> "Settings":
        return _changed(self, {"engine": engine})

    def as_partial(self) -> "Settings":
        """Its unrolled iterations are the reference engine's."""
        engine = "reference" if self.unroll else self.engine
        return _changed(self, {"engine": engine, "partial": True})

    def with_masks(self) -> "Settings":
        return _changed(self, {"weights": "masks"})

    def widen(self, tensor: Tensor) -> Tensor:
        """Cast to the working dtype."""
        return tensor.to(self.working_dtype)

    def balanced(self) -> bool:
        return self.rho_a == math.inf and self.rho_b == math.inf and not self.partial

    def symmetric(self) -> bool:
        """Whether both sides are the same, so that ``f = g`` is a solution."""
        return self.role == "self" and self.rho_a == self.rho_b

    def is_reference(self) -> bool:
        """Whether autograd follows the iterations, so that no operator or rule is involved."""
        return self.engine == "reference"

    def stopping_tol(self) -> float:
        """The error at which a sample may stop; 0 if none does."""
        return 0.0 if self.unroll else self.tol

    def trial_tol(self) -> float:
        """The error at which a start counts as good, even if no sample is to stop there."""
        return self.tol or DEFAULT_TOL[self.dtype]

    def may_read(self) -> bool:
        """Whether a tensor's value may be *read*: brought to the host, which CUDA graphs forbid.

        Nothing is read with ``tol=0, check="ignore"``, so the shortcuts that depend on a value are
        off. All products are in the working dtype. A shared dense cost gets a matrix per sample, a
        chunk at a time. A grid needs ``reg`` as a number for its fast products. Clouds take their
        distances from differences, and on a GPU large ones run on the torch engine's tiles.
        """
        return self.stopping_tol() > 0 or self.check != "ignore" or self.group != ""

    def may_hand_on(self, device: torch.device) -> bool:
        """Whether values may be read to give samples to another solver. On a CPU that is free."""
        return self.may_read() or device.type == "cpu"


_FIELDS = Settings._fields


def _changed(settings: Settings, changes: dict[str, Any]) -> Settings:
    """As ``_replace``. Older compilers can trace neither that nor a slice."""
    return Settings(*[changes.get(name, getattr(settings, name)) for name in _FIELDS])


class Problem(NamedTuple):
    """Tensors with the same number of leading dimensions, each of size 1 or the batch's.

    An index into those dimensions is a *sample*. A *bin* is a row or a column of its cost, and is
    *empty* if its weight is 0. A *pair* is an entry of the cost.
    """

    x: Tensor | None
    """This and ``y`` are the tensors of the cost. Only its ``costs.GroundCost`` knows what they
    mean: a dense cost is ``x``, two clouds are ``x`` and ``y``, and a grid has neither."""
    y: Tensor | None
    a: Tensor
    b: Tensor
    reg: Tensor
    settings: Settings

    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor, Tensor]:
        return self.x, self.y, self.a, self.b, self.reg

    def widened(self) -> "Problem":
        """With weights and reg in the working dtype, so that their gradients cancel unrounded."""
        widen = self.settings.widen
        return Problem(self.x, self.y, widen(self.a), widen(self.b), widen(self.reg), self.settings)

    def detached(self) -> "Problem":
        """The problem as the operators take it."""
        x = None if self.x is None else self.x.detach()
        y = None if self.y is None else self.y.detach()
        return Problem(x, y, self.a.detach(), self.b.detach(), self.reg.detach(), self.settings)


class Optimum(NamedTuple):
    """What the outputs and the derivatives need of a ``Result``."""

    f: Tensor
    g: Tensor
    is_tuned: Tensor
    start: Tensor | None = None
    """The ``f`` of a warm start under ``unroll``, whose derivative repeats the iterations."""


class Result(NamedTuple):
    """What an engine returns, per sample. Floats have the working dtype.

    A sample that failed has NaN potentials. A bin that moves no mass has the potential +inf, and an
    engine may give that to every empty bin.
    """

    f: Tensor
    g: Tensor
    linear: Tensor
    regularized: Tensor
    error: Tensor
    n_iter: Tensor
    status: Tensor
    is_tuned: Tensor = None  # type: ignore[assignment]
    """Whether a tuned engine solved the sample. The others were beyond its accuracy, so the rest of
    the work on them is torch's too. The torch engine leaves their ``linear`` until it is read.
    ``Solution`` fills this in for a pickle of format 1."""

    def overwrite(self, samples: slice | Tensor, update: "Result") -> None:
        """Replace these samples' results, in place."""
        for field, new in zip(self, update, strict=True):
            field[samples] = new
