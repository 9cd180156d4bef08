"""How the tests divide a problem, and compare its parts with the whole."""

import torch
import torch.distributed as dist

from ..helpers import close

# By the number of ranks: the shares of the rows that come before each rank, and after the last.
BOUNDS = {
    "uneven": {2: (0, 0.3, 1), 3: (0, 0.5, 0.6, 1)},
    "empty": {2: (0, 0, 1), 3: (0, 0.3, 0.3, 1)},
}


def own_rows(n, division="uneven"):
    bounds, rank = BOUNDS[division][dist.get_world_size()], dist.get_rank()
    return slice(round(n * bounds[rank]), round(n * bounds[rank + 1]))


def along(values, dim, rows):
    """These rows, which are in ``dim``; everything if it is None."""
    return values if dim is None else values[(..., rows, *[slice(None)] * (-1 - dim))]


def compare(function, inputs, rows, atol=1e-7, rtol=1e-6):
    """Check each output of ``function(group, **tensors)``, and its gradients, against one process.

    An input or output is a tensor and the dimension of its rows, which is None if it has none.
    """

    def run(group, rows):
        tensors = {name: along(t, dim, rows).clone() for name, (t, dim) in inputs.items()}
        leaves = {name: t.requires_grad_() for name, t in tensors.items() if t.is_floating_point()}
        return leaves, function(group, **tensors)

    def gradients(output, seed, leaves):
        return torch.autograd.grad(
            output, list(leaves.values()), seed, retain_graph=True, materialize_grads=True
        )

    whole_leaves, wholes = run(None, slice(None))
    own_leaves, owns = run(dist.group.WORLD, rows)
    size = dist.get_world_size()
    for field, (whole, dim) in wholes.items():
        own, _ = owns[field]
        check = {"atol": atol, "rtol": rtol, "equal_nan": True}
        torch.testing.assert_close(own, along(whole, dim, rows), **check, msg=_about(field))
        if not whole.requires_grad:
            continue
        seed = torch.rand_like(whole).where(whole.isfinite(), 0)
        copies = size if dim is None else 1  # of this output, in the sum of the ranks' losses
        expected = gradients(whole, copies * seed, whole_leaves)
        actual = gradients(own, along(seed, dim, rows), own_leaves)
        for name, got, wanted in zip(own_leaves, actual, expected, strict=True):
            own_dim = inputs[name][1]
            tolerance = atol + rtol * float(wanted.abs().max())
            wanted = wanted / size if own_dim is None else along(wanted, own_dim, rows)
            message = _about(f"{field} in {name}")
            torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0, msg=message)
        if dim is None:
            assert_same_on_all_ranks(own.detach())


def _about(what):
    return lambda message: f"{what}: {message}"


def assert_same_on_all_ranks(values):
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, values)
    close([copy.nan_to_num() for copy in copies], [values.nan_to_num()] * len(copies), 0)
