"""What users stored with a release loads whole, and gives the loss that it gave then."""

from pathlib import Path

import pytest
import torch

from .checkpoints import cost_loss, make_costs, make_modules, read_all
from .helpers import close

pytestmark = pytest.mark.cpu


def load(version):
    path = Path(__file__).parent / "checkpoints" / f"format_{version}.pt"
    return torch.load(path, weights_only=False)


def each_stored(kind):
    """Runs a test on every object of this kind in every format, freshly loaded."""
    cases = [(version, name) for version in (1, 2) for name in load(version).get(kind, ())]
    return pytest.mark.parametrize(("version", "name"), cases)


@each_stored("modules")
def test_a_pickled_module_gives_the_released_loss(version, name):
    record = load(version)["modules"][name]
    module, (fresh, _) = record["whole"], make_modules()[name]
    close(module(*record["inputs"]), record["loss"], 1e-8)
    fresh.load_state_dict(module.state_dict())
    assert repr(module) == repr(fresh)
    assert dict(module.named_parameters()).keys() == dict(fresh.named_parameters()).keys()


@each_stored("modules")
def test_a_state_dict_gives_a_new_module_the_released_loss(version, name):
    record = load(version)["modules"][name]
    module, _ = make_modules()[name]
    module.load_state_dict(record["state_dict"], strict=True)
    close(module(*record["inputs"]), record["loss"], 1e-8)


@each_stored("costs")
def test_a_pickled_cost_gives_the_released_loss(version, name):
    record = load(version)["costs"][name]
    assert type(record["whole"]) is type(make_costs()[name])
    close(cost_loss(record["whole"]), record["loss"], 1e-8)


@pytest.mark.parametrize("version", [1, 2])
def test_a_pickled_grid_has_the_default_options(version):
    assert load(version)["costs"]["grid"]["whole"] == make_costs()["grid"]


@each_stored("solutions")
def test_a_pickled_solution_gives_the_released_outputs(version, name):
    record = load(version)["solutions"][name]
    close(read_all(record["whole"]), record["outputs"], 1e-8)
