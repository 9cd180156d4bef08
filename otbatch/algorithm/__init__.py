"""The mathematics, in plain torch: the reference engine and the torch engine.

With weights ``a`` and ``b``, the plan of the potentials ``f`` and ``g`` is ``P = a K b``, where
``K = exp((f + g - C) / reg)`` is the *kernel*. An iteration at the regularisation ``eps`` is::

    f_i   = -d_a eps log sum_j b_j exp((g_j - C_ij) / eps)      the row sums are now exact
    g'_j  = -d_b eps log sum_i a_i exp((f_i - C_ij) / eps)
    error = sum_j b_j |exp((g_j - g'_j) / eps) - 1| / sum_j b_j

The damping ``d`` is 1 under a hard constraint, and ``rho / (rho + eps)`` under a penalty. In a
balanced problem, ``error`` is the L1 error of the column sums over the mass. The move from ``g`` to
``g'`` is the *plain step*.

``reference`` repeats exactly this, and so defines the results. The other engines reach the same
fixed point sooner, as ``schedule`` describes. ``torch_engine`` is that method in torch, and
``unrolled`` runs a fixed number of the reference's iterations. ``outputs`` computes the plan and
its cost from the potentials, and ``derivatives`` differentiates every output.
"""
