"""Exact, one-dimensional, sliced and kernel losses, against the calls that they replace."""

import torch

from ..cliffs import print_comparisons
from ..measure import progress
from . import discrepancy, line, loops


def run(device: torch.device) -> None:
    progress("-- exact")
    groups = (own.comparisons for own in (loops, line, discrepancy))
    print_comparisons("Without regularisation", groups, device)
