"""Fast, batched, vmap-able Sinkhorn losses for PyTorch.

The names in ``__all__`` are the whole public interface, with ``__version__``. Every submodule is
private. Unless a call says otherwise:

- Leading dimensions broadcast, and a shared cost is never copied for each sample.
- A NumPy array may stand for a tensor. It is copied, and keeps its dtype. The results are tensors,
  except that POT's functions return arrays as POT does.
- float16 and bfloat16 give float32 results, and gradients in the input's dtype.
- A wrong shape, dtype, device or option raises at once. A bad value affects only its own sample,
  which gets a ``Status``.

A call beyond one of these fixed limits raises a ``ValueError`` before the work begins. They are set
for the largest machines, so a smaller call can still exhaust your memory. Batches count, and so do
the dimensions of ``vmap``, except in the reference engine and for a callable metric.

| What | Limit |
|---|---|
| ``plan`` or ``log_plan`` of clouds or a grid | 2^31 entries in the batch |
| The cost of clouds or a grid in ``exact`` and ``assign`` | 2^31 entries in a sample |
| The reference engine, ``gromov``, and derivatives that form the plan | 2^31 entries |
| The matrices of a callable metric | 2^33 entries in the batch |
| The pairs that an iteration visits in a sample | 2^38 on a CPU, and 2^42 elsewhere |
| An axis of a ``Grid`` | 65,536 cells |
| ``n m (n + m)`` in ``gromov`` without ``init`` | 2^42, or 13,000 points a side |
| The memory that a call is known to need | 256 GiB |

2^38 pairs are 520,000 points a side. At a small ``reg``, ``engine="auto"`` on a CPU visits only
pairs within a cost of about ``25 reg``, and so takes larger clouds and longer axes. ``barycenter``
never does.
"""

from .compat.geomloss import SamplesLoss
from .compat.pot import sinkhorn, sinkhorn2
from .compat.pot_exact import emd, emd2
from .compat.pot_unbalanced import sinkhorn_unbalanced, sinkhorn_unbalanced2
from .core.status import OTError, OTWarning, Status
from .costs import Grid, PointCloud
from .debiased import divergence
from .methods.barycenter import barycenter
from .methods.gromov_wasserstein import gromov
from .methods.line import exact_1d, sliced
from .methods.normalization import normalize
from .methods.unregularized import assign, exact
from .nn import PointCloudLoss, SinkhornLoss
from .solution import Solution
from .solver import solve

__version__ = "0.3.0"

__all__ = [
    "Grid",
    "OTError",
    "OTWarning",
    "PointCloud",
    "PointCloudLoss",
    "SamplesLoss",
    "SinkhornLoss",
    "Solution",
    "Status",
    "assign",
    "barycenter",
    "divergence",
    "emd",
    "emd2",
    "exact",
    "exact_1d",
    "gromov",
    "normalize",
    "sinkhorn",
    "sinkhorn2",
    "sinkhorn_unbalanced",
    "sinkhorn_unbalanced2",
    "sliced",
    "solve",
]
