"""Every use of Numba's internals. A new release of Numba can break this folder, and no other.

If it fails, so does loading or compiling a kernel, and ``engine="auto"`` runs on torch.
"""
