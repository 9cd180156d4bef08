"""Compile the Triton kernels for a GPU that need not be present, and print what they use."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from otbatch.engines import triton as engine

from .measure import print_table

ARCHITECTURES = (80, 90)

_DOUBLES = (
    "regs",
    "init",
    "potentials_f",
    "potentials_g",
    "out_f",
    "out_g",
    "out_linear",
    "out_regularized",
    "out_error",
    "out_residual",
)
_TYPES = {
    **dict.fromkeys(_DOUBLES, "*fp64"),
    **dict.fromkeys(("cost_index", "in_cost_index"), "*i64"),
    **dict.fromkeys(("out_n_iter", "out_status"), "*i32"),
    **dict.fromkeys(("n", "m", "d", "k", "budget", "patience", "trial_patience"), "i32"),
    **dict.fromkeys(("tol", "trial_tol", "loss_tol", "mass_rtol"), "fp32"),
}


def variants() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Between them, these take every compile-time branch."""
    backward = {"MUST_CONVERGE": True, "LINEAR": True, "IN_COST": True, "SHARED": False}
    for size in (32, 64, 128):
        options = engine.small_options(size, size)
        yield (
            f"small, forward, {size} x {size}",
            engine.solve_samples,
            {"WARM": False, "SYMMETRIC": False, **options},
        )
        yield f"small, backward, {size} x {size}", engine.pull_back_samples, {**backward, **options}
    options = engine.small_options(32, 32)
    yield (
        "small, warm self term, 32 x 32",
        engine.solve_samples,
        {"WARM": True, "SYMMETRIC": True, **options},
    )
    shared = {**backward, "LINEAR": False, "SHARED": True, **options}
    yield "small, backward of regularized, shared cost, 32 x 32", engine.pull_back_samples, shared
    yield "cloud, log-sum-exp", engine.reduce_pairs, {"POWER": 0, **engine.cloud_options(1)}
    yield "cloud, plan product", engine.reduce_pairs, {"POWER": 1, **engine.cloud_options(8)}


def resources(kernel: Any, options: dict[str, Any], architecture: int) -> tuple[int, int, int]:
    """Registers per thread, and bytes of spills and of shared memory."""
    constants = {name: value for name, value in options.items() if name != "num_warps"}
    signature = {
        k: "constexpr" if k in constants else _TYPES.get(k, "*fp32") for k in kernel.arg_names
    }
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(
        source,
        GPUTarget("cuda", architecture, 32),
        {"num_warps": options["num_warps"], "enable_fp_fusion": True},
    )
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True
        )
    registers, spills = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(spills), compiled.metadata.shared


if __name__ == "__main__":
    rows = [
        [name, str(options["num_warps"])]
        + [" / ".join(map(str, resources(kernel, options, sm))) for sm in ARCHITECTURES]
        for name, kernel, options in variants()
    ]
    title = f"Registers / spilled bytes / shared bytes, with Triton {triton.__version__}"
    print_table(title, ["Kernel", "Warps", *(f"sm_{sm}" for sm in ARCHITECTURES)], rows)
