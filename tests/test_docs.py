"""Every Python block of the manual runs, and so does every example in a docstring."""

import doctest
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch

import otbatch

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
PEERS = ("ot", "geomloss", "ott")

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def default_dtype(device):
    torch.set_default_dtype(torch.float32)


def blocks_of(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)


def run_blocks(name, subtests):
    """A page's blocks share their variables, and assert what the text claims. Count those run."""
    namespace, count = {}, 0
    for number, block in enumerate(blocks_of(name)):
        with subtests.test(block=number):
            for peer in peers_of(block):
                pytest.importorskip(peer)
            exec(compile(block, name, "exec"), namespace)
            count += 1
    return count


def peers_of(text):
    return [peer for peer in PEERS if re.search(rf"^(import|from) {peer}\b", text, re.MULTILINE)]


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_page(name, subtests):
    assert run_blocks(name, subtests) > 0


@pytest.mark.parametrize("name", ["README.md", "migrating.md"])
def test_a_missing_peer_skips_only_its_own_block(name, subtests, monkeypatch):
    for peer in PEERS:
        monkeypatch.setitem(sys.modules, peer, None)
    without_peers = [block for block in blocks_of(name) if not peers_of(block)]
    assert 0 < run_blocks(name, subtests) == len(without_peers) < len(blocks_of(name))


def test_every_table_that_the_benchmark_writes_is_filled():
    tables = re.findall(r"<!-- table: (.*?) -->(.*?)<!-- end", "".join(PAGES.values()), re.DOTALL)
    assert tables and [title for title, rows in tables if rows.count("|\n") < 3] == []


@pytest.mark.parametrize(
    "name",
    [
        "solver",
        "compat.pot",
        "compat.pot_exact",
        "compat.pot_unbalanced",
        "compat.geomloss",
        "nn",
        "costs.grid",
        "methods.line",
        "methods.unregularized",
        "methods.normalization",
        "methods.barycenter",
        "methods.gromov_wasserstein",
    ],
)
def test_docstrings(name):
    module = importlib.import_module(f"otbatch.{name}")
    failed, tried = doctest.testmod(module, extraglobs={"torch": torch})
    assert (failed, tried > 0) == (0, True)


def test_the_api_page_has_every_public_name():
    assert [name for name in otbatch.__all__ if f"`{name}" not in PAGES["api.md"]] == []
