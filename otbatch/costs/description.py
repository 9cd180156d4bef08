"""How a kind of cost describes itself, so that the algorithm need not know the kinds.

A user passes a ``GroundCost``. The custom operators can carry only tensors and plain numbers, so it
is taken apart into a ``Description``. Inside them its class builds a ``Cost`` from that: the *form*
in which the solver applies the kernel.

A new cost gets every output and derivative on the torch and reference engines. The tuned engines
take only the kinds that they list. These classes are private, and may change.
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..core.problem import Problem, Settings
from ..core.ranks import Ranks
from .base import Cost, CostGradients, Passes
from .coarse import Coarser

Bins = tuple[tuple[int, ...], tuple[int, ...]]
"""The trailing dimensions of ``a`` and of ``b``."""

CostTensors = tuple[Tensor | None, Tensor | None]
"""``Problem.x`` and ``Problem.y``. Each has two dimensions after the batch's. A dense cost travels
as ``x``, and a grid has neither."""


class Description(NamedTuple):
    kind: str
    """One of the ``kinds`` of the class that is to build the forms."""
    x: Tensor | None = None
    y: Tensor | None = None
    integers: tuple[int, ...] = ()
    floats: tuple[float, ...] = ()


class Given(NamedTuple):
    """A cost's tensors and the weights, all with the same number of batch dimensions."""

    tensors: list[Tensor]
    a: Tensor
    b: Tensor
    dtype: torch.dtype
    """Of the results."""


class Request(NamedTuple):
    """Samples that need a form of their cost. The problem has one batch dimension."""

    problem: Problem
    stored: bool
    """Whether the form must hold a matrix for each sample."""
    passes: Passes | None
    is_lean: bool = False
    """Whether the form is to use few operator calls rather than little arithmetic, as on a GPU."""


class GroundCost:
    """A cost as the user passes it.

    The defaults suit a cost between points ``x`` (..., n, d) and ``y`` (..., m, d). Such a subclass
    needs only ``kinds``, ``tensors`` and ``general_form``. One with fewer tensors overrides more.
    One that is too large for ``Cost.matrix`` has forms of its own, as ``Grid`` has ``Separable``,
    and picks among them in ``shared_form`` and ``chunk_form``.

    The modules in ``nn`` store a new cost as a plain attribute, and do not register its parameters.
    """

    kinds: ClassVar[tuple[str, ...]] = ()
    """The names under which the class is found again. No other class may use them."""
    reg_name: ClassVar[str] = "reg"
    """What an error message is to call the regularisation."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for kind in vars(cls).get("kinds", ()):
            owner = CLASSES.get(kind, cls)
            if owner.__qualname__ != cls.__qualname__:  # a class may be defined again
                raise TypeError(f"The kind {kind!r} belongs to {owner.__name__}. Choose another.")
            CLASSES[kind] = cls

    def tensors(self) -> dict[str, Tensor]:
        """At most two, under the names that an error message is to use."""
        raise NotImplementedError

    def bins(self) -> Bins:
        x, y = self.tensors().values()
        return (x.shape[-2],), (y.shape[-2],)

    def padded(self, tensors: list[Tensor], rows: int, columns: int) -> list[Tensor]:
        """The tensors, with this many more bins on each side."""
        x, y = tensors
        pad = torch.nn.functional.pad
        return [pad(x, (0, 0, 0, rows)), pad(y, (0, 0, 0, columns))]

    def describe(self, given: Given) -> Description:
        """Autograd follows whatever this does to the tensors."""
        x, y = given.tensors
        return Description(self.kinds[0], x, y)

    def against_itself(
        self, problem: Problem, side: int, weights: Tensor, ranks: Ranks
    ) -> CostTensors:
        """The tensors of the cost from the rows (side 0) or the columns to themselves.

        ``weights`` are those of the whole side, which ``ranks`` divide among them.
        """
        points = (problem.x, problem.y)[side]
        if points is None:
            return None, None
        points = ranks.gather(points, -2) if side == 0 else points
        return ranks.own(points, -2), points

    @classmethod
    def general_form(cls, problem: Problem) -> Cost:
        """A form that is right for any input, and whose ``matrix`` autograd can follow."""
        raise NotImplementedError

    @classmethod
    def to_tensors(cls, problem: Problem, gradients: CostGradients) -> CostGradients:
        """From the result of a form's ``pullback`` to the gradients in the problem's tensors."""
        return gradients

    @classmethod
    def matrix_rows(cls, problem: Problem, rows: slice) -> Tensor:
        """These rows of the general form's matrix, at no more than their own memory."""
        assert problem.x is not None
        return cls.general_form(problem._replace(x=problem.x[..., rows, :])).matrix()

    @classmethod
    def shared_form(cls, request: Request) -> Cost | None:
        """One form for a whole batch that shares the cost's tensors, if there is an exact one."""
        return None

    @classmethod
    def chunk_form(cls, request: Request) -> Cost:
        """The fastest exact form for a *chunk*: as many samples as may be held at once."""
        return cls.general_form(request.problem)

    @classmethod
    def fine_samples(cls, problem: Problem) -> Tensor | None:
        """The samples of a flat batch that are best solved from ``coarser``, or None."""
        return None

    @classmethod
    def coarser(cls, problem: Problem) -> Coarser:
        raise NotImplementedError


CLASSES: dict[str, type[GroundCost]] = {}
"""By kind."""


def cost_class(settings: Settings) -> type[GroundCost]:
    return CLASSES[settings.kind]


def general_form(problem: Problem) -> Cost:
    return cost_class(problem.settings).general_form(problem)
