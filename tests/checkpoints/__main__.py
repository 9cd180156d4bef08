"""Write the checkpoints of the otbatch that is imported, with the losses that it gives."""

import sys

import torch

from . import cost_loss, make_costs, make_modules, make_solutions, read_all

torch.manual_seed(1)
torch.set_default_dtype(torch.float64)
modules = {
    name: {
        "whole": module,
        "state_dict": module.state_dict(),
        "inputs": inputs,
        "loss": module(*inputs).detach(),
    }
    for name, (module, inputs) in make_modules().items()
}
costs = {name: {"whole": cost, "loss": cost_loss(cost)} for name, cost in make_costs().items()}
solutions = {
    name: {"whole": solution, "outputs": read_all(solution)}
    for name, solution in make_solutions().items()
}
torch.save({"modules": modules, "costs": costs, "solutions": solutions}, sys.argv[1])
