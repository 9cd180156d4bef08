"""Keep Dynamo out of the ``autograd.Function``s, whose ``jvp`` and ``vmap`` it cannot trace.

Registering loads the compiler, which takes seconds. So this module is imported only from code that
is being traced.
"""

import torch

from .autograd import attach_flat

torch.compiler.allow_in_graph(attach_flat)
