"""Race otbatch against other libraries, and measure its overheads and memory.

The exit status is 1 if a figure misses its target.
"""

import argparse
import sys
from pathlib import Path

import torch

from . import (
    cliffs,
    compilation,
    exact,
    family,
    fine,
    jobs,
    kernels,
    large,
    launches,
    memory,
    overheads,
    plots,
    race,
    ranks,
    scan,
    sensitive,
    steps,
    tables,
    unrolled,
)
from .measure import describe, keep_freed_memory
from .workloads import WORKLOADS

SHORT = ("compilation", "steps", "launches", "sensitive", "overheads", "kernels")
"""The default run is the quick race and then these."""
LONG = (
    "race",
    "unrolled",
    "family",
    "exact",
    "fine",
    "jobs",
    "cliffs",
    "scan",
    "large",
    "memory",
    "ranks",
    "plots",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHORT + LONG, help="sections, by name")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), help="for the race")
    parser.add_argument("--quick", action="store_true", help="a short race, within two minutes")
    parser.add_argument("--no-peers", action="store_true", help="race otbatch alone")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--plots", type=Path, default="build", help="the folder for the plots")
    parser.add_argument("--write", action="store_true", help="put tables and plots into the docs")
    options = parser.parse_args()
    is_quick = options.quick or not options.only
    if options.write and (is_quick or options.workloads or options.no_peers):
        parser.error("--write takes whole sections: give --only, and no option for the race")

    device = options.device
    names = options.workloads or (race.QUICK if is_quick else WORKLOADS)
    sections = {
        "race": lambda: race.run(list(names), device, is_quick, not options.no_peers),
        "compilation": compilation.run,
        "steps": lambda: steps.run(device),
        "sensitive": lambda: sensitive.run(device),
        "unrolled": lambda: unrolled.run(device),
        "family": lambda: family.run(device),
        "exact": lambda: exact.run(device),
        "fine": lambda: fine.run(device),
        "jobs": lambda: jobs.run(device),
        "cliffs": lambda: cliffs.run(device),
        "scan": lambda: scan.run(device),
        "overheads": lambda: overheads.run(device),
        "launches": lambda: launches.run(device),
        "large": lambda: large.run(device),
        "memory": lambda: memory.run(device),
        "ranks": lambda: ranks.run(device),
        "kernels": lambda: kernels.run(device),
        "plots": lambda: plots.run(
            device, tables.ROOT / "docs" / "pictures" if options.write else options.plots
        ),
    }
    keep_freed_memory()
    print(describe(device), "In brackets beside a ratio is its target.", flush=True)
    for name in options.only or (["race"] if options.quick else ["race", *SHORT]):
        sections[name]()
        if options.write:
            tables.write(name, describe(device))
    if tables.misses:
        sys.exit("\n".join(["\nThese miss a target:", *tables.misses]))


if __name__ == "__main__":
    main()
