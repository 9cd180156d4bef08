"""The code that kernels share, or that only some calls need. ``jit`` explains components.

A kernel may call a component's function only if the launch has loaded that component. Each one is
compiled on its own, so a first cloud after a dense cost compiles only ``CLOUDS``.
"""

from .jit import FLOAT64, Component

# A kernel lists those of these that it needs.
KERNEL_MATRIX = Component("the kernel matrix")
ITERATION = Component("the iteration")
ADJOINT = Component("the adjoint system")
UNROLLED = Component("fixed iterations")

# `Launch.run` adds these, from the cost and the marginals. It loads a product's values as points.
CLOUDS = Component("point clouds and products")
GRIDS = Component("grids", [FLOAT64])
UNBALANCED = Component("unbalanced marginals")
PARTIAL = Component("partial transport")

# The call that launches a kernel adds these.
WARM_START = Component("warm starts")
OTHER_GRADIENTS = Component("potentials and gradients in the weights or reg")
