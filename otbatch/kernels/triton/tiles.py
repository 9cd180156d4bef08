"""The shapes of the kernels' tiles."""

import functools

import triton

WIDEST = 1024  # columns: each thread keeps several numbers for one in 32 of them
MOST_UNROLLED_PAIRS = 2**14  # of a sample, with each side rounded up to a power of two

_WARP = 32  # threads
_ENTRIES_PER_THREAD = 16  # of a tile, unless a single row has more
_UNROLLED_ENTRIES_PER_THREAD = 8  # unless that takes too many warps
_LEAST_UNROLLED_TILE = 512  # entries
_PAIRS_PER_WARP = 1024
_THREAD_REGISTERS = 255  # the hardware's limits
_PROGRAM_REGISTERS = 2**16


def _registers(warps: int) -> int:
    """Left to itself, the assembler spills registers in order to fit more programs on the chip."""
    return min(_THREAD_REGISTERS, _PROGRAM_REGISTERS // (warps * _WARP))


@functools.lru_cache(maxsize=1024)
def sample_tile(n: int, m: int) -> dict[str, int]:
    """The options of the kernels that take one sample to a program.

    Each distinct result is compiled once, which takes seconds. So there are few of them: for each
    width, rounded up to a power of two, up to three heights.
    """
    width = max(16, triton.next_power_of_2(m))
    lanes = min(_WARP, max(8, width // 8))
    groups = width // lanes
    wanted_warps = n * width / _PAIRS_PER_WARP
    most_warps = 8 if width == WIDEST else 16  # the widest tile needs every register
    warps = 1 if wanted_warps <= 2 else 4 if wanted_warps <= 16 else most_warps
    rows = warps * (_WARP // lanes) * max(1, _ENTRIES_PER_THREAD // groups)
    return {
        "GROUPS": groups,
        "ROWS": rows,
        "LANES": lanes,
        "num_warps": warps,
        "maxnreg": _registers(warps),
    }


@functools.lru_cache(maxsize=1024)
def unrolled_tile(n: int, m: int) -> dict[str, int]:
    """The options of the kernels that hold whole samples: many tiny ones, or one small one."""
    rows, columns = (max(2, triton.next_power_of_2(size)) for size in (n, m))
    samples = max(1, _LEAST_UNROLLED_TILE // (rows * columns))
    entries = samples * rows * columns
    most_warps = 16 if entries == MOST_UNROLLED_PAIRS else 8  # which leaves each every register
    warps = min(most_warps, entries // (_WARP * _UNROLLED_ENTRIES_PER_THREAD))
    return {
        "SAMPLES": samples,
        "ROWS": rows,
        "COLUMNS": columns,
        "num_warps": warps,
        "maxnreg": _registers(warps),
    }
