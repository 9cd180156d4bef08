"""Fast, batched, vmap-able Sinkhorn losses for PyTorch.

The names in ``__all__`` are the public interface. Every submodule is private.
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
