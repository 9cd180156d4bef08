"""What users stored with a release loads whole, and gives the loss that it gave then."""

from pathlib import Path

import pytest
import torch

from .checkpoints import cost_loss, make_costs, make_modules
from .helpers import close

pytestmark = pytest.mark.cpu

MODULES, COSTS = list(make_modules()), list(make_costs())


@pytest.fixture
def stored():
    return torch.load(Path(__file__).parent / "checkpoints" / "format_1.pt", weights_only=False)


@pytest.mark.parametrize("name", MODULES)
def test_a_pickled_module_gives_the_released_loss(stored, name):
    record = stored["modules"][name]
    module, (fresh, _) = record["whole"], make_modules()[name]
    close(module(*record["inputs"]), record["loss"], 1e-8)
    assert repr(module) == repr(fresh)
    assert dict(module.named_parameters()).keys() == dict(fresh.named_parameters()).keys()


@pytest.mark.parametrize("name", MODULES)
def test_a_state_dict_gives_a_new_module_the_released_loss(stored, name):
    record = stored["modules"][name]
    module, _ = make_modules()[name]
    module.load_state_dict(record["state_dict"], strict=True)
    close(module(*record["inputs"]), record["loss"], 1e-8)


@pytest.mark.parametrize("name", COSTS)
def test_a_pickled_cost_gives_the_released_loss(stored, name):
    record = stored["costs"][name]
    assert type(record["whole"]) is type(make_costs()[name])
    close(cost_loss(record["whole"]), record["loss"], 1e-8)
