"""Every Python block of the manual runs, and so does every example in a docstring."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import otbatch

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def default_dtype(device):
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_page(name):
    """A page's blocks share their variables, and assert what the text claims."""
    for module in re.findall(r"^(?:import|from) (\w+)", PAGES[name], re.MULTILINE):
        pytest.importorskip(module)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL):
        exec(compile(block, name, "exec"), namespace)
    assert {"otbatch", "normalize"} & set(namespace)


@pytest.mark.parametrize(
    "name",
    [
        "solver",
        "compat.pot",
        "nn",
        "costs.grid",
        "methods.normalization",
        "methods.barycenters",
        "methods.gromov_wasserstein",
    ],
)
def test_docstrings(name):
    failed, tried = doctest.testmod(importlib.import_module(f"otbatch.{name}"))
    assert (failed, tried > 0) == (0, True)


def test_the_api_page_has_every_public_name():
    assert [name for name in otbatch.__all__ if f"`{name}" not in PAGES["api.md"]] == []
