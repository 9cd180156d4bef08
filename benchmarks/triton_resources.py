"""Compile the Triton kernels for a GPU that need not be present, and print what they use."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from otbatch.core.problem import Result
from otbatch.kernels.triton import backward, distances, forward, jit, streamed, tiles, unrolled

from .tables import print_table, write

ARCHITECTURES = (80, 90)

# The pointers that are not to float32. The other arguments' annotations give their types.
_POINTERS = {
    **dict.fromkeys(("regs", "inits", "potentials_f", "potentials_g", "residuals"), "*fp64"),
    **dict.fromkeys(("rights", "solutions", "in_regs"), "*fp64"),
    **dict.fromkeys(("declined", "is_tuned"), "*i1"),
    "results": Result("*fp64", "*fp64", "*fp64", "*fp64", "*fp64", "*i32", "*i32", "*i1"),
}


def variants(sizes: tuple[int, ...]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Between them, these take every compile-time branch."""
    for size in sizes:
        tile = {**tiles.sample_tile(size, size), "SOFT": False}
        yield f"forward, {size} x {size}", forward.solve_samples, tile
        yield f"backward, {size} x {size}", backward.pull_back_samples, tile
    for size in sizes[:3]:
        tile = {**tiles.sample_tile(size, size), "SOFT": True}
        yield f"unbalanced forward, {size} x {size}", forward.solve_samples, tile
        yield f"unbalanced backward, {size} x {size}", backward.pull_back_samples, tile
    for size, field in ((4, "plan"), (32, "log_plan"), (64, "linear"), (128, "plan")):
        tile, shape = tiles.unrolled_tile(size, size), f"{size} x {size}"
        kernel = unrolled.unroll_tiles if field == "linear" else unrolled.normalize_tiles
        yield f"unrolled {field}, {shape}", kernel, tile
        yield f"its gradient, {shape}", unrolled.pull_back_tiles, {**tile, "FIELD": field}
    options = {**tiles.unrolled_tile(64, 64), "FIELD": "regularized"}
    yield "gradient of unrolled regularized, 64 x 64", unrolled.pull_back_tiles, options

    for metric in ("sqeuclidean", "euclidean", "cityblock"):
        yield f"{metric} costs", distances.pair_costs, {"METRIC": metric, **tiles.PAIR_TILE}
        options = {"METRIC": metric, "OWN_ARE_ROWS": metric != "euclidean", **tiles.PULL_TILE}
        yield f"{metric} gradient", distances.pull_points, options
    reduce = streamed.reduce_pairs
    yield "large clouds, log-sum-exp", reduce, {"POWER": 0, **tiles.streamed_tile(1)}
    yield "large clouds, plan product", reduce, {"POWER": 1, **tiles.streamed_tile(8)}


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
        for name, kernel, options in variants((32, 64, 256, 1024))
    ]
    header = ["Kernel", "Warps", *(f"sm_{sm}" for sm in ARCHITECTURES)]
    print_table("Registers / spilled bytes / shared bytes", header, rows)
    if "--write" in sys.argv:
        write("triton_resources", f"No device. Triton {triton.__version__}.")
