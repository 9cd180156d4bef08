import pytest
import torch


@pytest.fixture(autouse=True)
def as_a_user_would(device):
    torch.set_default_dtype(torch.float32)
