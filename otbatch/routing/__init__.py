"""Which engine does what, in every call but those of the reference, which needs no routing.

An *engine* finds the potentials. The *tuned* engines are Numba and Triton, whose kernels are
compiled. One of those *declines* a sample that is outside the range in which it is accurate, and so
do the torch engine's float32 products. The torch engine then solves that sample in float64, and
also computes its outputs and derivatives; see ``Result.is_tuned``.

``route`` makes the decision. ``forward`` follows it to solve, ``reading`` to compute the other
outputs, and ``backward`` for their gradients. ``sensitive`` and ``tighter`` solve some samples
beyond ``tol``. ``multiscale`` and ``grids`` pose a problem in another way, where that is faster.
"""
