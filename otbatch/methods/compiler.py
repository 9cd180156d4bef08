"""As ``ops.compiler``, for the methods' ``autograd.Function``s. Only traced code imports it."""

import torch

from .barycenter.operator import attach_barycenter
from .first_order import pass_once

torch.compiler.allow_in_graph([attach_barycenter, pass_once])
