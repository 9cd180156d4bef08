"""Compile the Triton kernels for a GPU that need not be present, and print what they use."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from otbatch.core.problem import Result
from otbatch.kernels.triton import backward, forward, jit, tiles, unrolled

from .tables import print_table

ARCHITECTURES = (80, 90)

# The pointers that are not to float32. The other arguments' annotations give their types.
_POINTERS = {
    **dict.fromkeys(("regs", "inits", "potentials_f", "potentials_g", "residuals"), "*fp64"),
    "in_regs": "*fp64",
    "declined": "*i1",
    "results": Result("*fp64", "*fp64", "*fp64", "*fp64", "*fp64", "*i32", "*i32", "*i1"),
}


def variants() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each kernel, from its smallest tiles to its largest."""
    for size in (32, 64, 256, 1024):
        tile = tiles.sample_tile(size, size)
        yield f"forward, {size} x {size}", forward.solve_samples, tile
        yield f"backward, {size} x {size}", backward.pull_back_samples, tile
    for size in (4, 32, 64, 128):
        tile = tiles.unrolled_tile(size, size)
        yield f"`normalize`, {size} x {size}", unrolled.normalize_tiles, tile
        yield f"its gradient, {size} x {size}", unrolled.pull_back_tiles, tile


def _type_of(parameter: Any) -> Any:
    if parameter.is_constexpr:
        return "constexpr"
    return parameter.annotation_type or _POINTERS.get(parameter.name, "*fp32")


def resources(kernel: Any, options: dict[str, Any], architecture: int) -> tuple[int, int, int]:
    """Registers per thread, and bytes of spills and of shared memory."""
    constants = {name: value for name, value in options.items() if name in kernel.arg_names}
    flags = {name: value for name, value in options.items() if name not in constants}
    signature = {parameter.name: _type_of(parameter) for parameter in kernel.params}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    target = GPUTarget("cuda", architecture, 32)
    compiled = triton.compile(source, target, {**flags, **jit.COMPILER_OPTIONS})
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
    header = ["Kernel", "Warps", *(f"sm_{sm}" for sm in ARCHITECTURES)]
    print_table("Registers / spilled bytes / shared bytes", header, rows)
