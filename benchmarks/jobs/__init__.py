"""Everyday jobs that are large or unusual: cells, clusters, heatmaps, partial matching and more."""

import torch

from .. import cells
from ..cliffs import print_comparisons
from ..measure import progress
from ..tables import against, print_header, print_row
from . import barycenters, clouds, heatmaps, interrupts, matches, partial


def run(device: torch.device) -> None:
    progress("-- jobs")
    groups = (own.comparisons for own in (clouds, partial, heatmaps, barycenters))
    print_comparisons("Everyday jobs", groups, device)
    matches.run(device)
    if device.type == "cpu":
        cells.run()
        print_header("Seconds from Ctrl-C to the end of a call", ["Route", "Longest"])
        for label, seconds in interrupts.delays():
            print_row([label, against(seconds, 1, at_most=True)])
