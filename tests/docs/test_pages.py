"""Every block of code in the manual runs, and so does every example in a docstring."""

import contextlib
import doctest
import importlib
import io
import re
import runpy
import subprocess
import sys

import pytest
import torch

import otbatch

from .pages import PAGES, ROOT, blocks_of, code_of

OPTIONAL = {"ot": "import ot$", "geomloss": "import geomloss$", "ott": "from ott"}
OPTIONAL |= dict.fromkeys(["onnxscript", "onnxruntime"], r".*torch\.onnx\.export")
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("otbatch/**/*.py"))
    if ">>> " in path.read_text()
]

pytestmark = pytest.mark.cpu


def needed_by(code):
    return [name for name, line in OPTIONAL.items() if re.search(f"^{line}", code, re.MULTILINE)]


def without_numbers(text):
    return re.sub(r"\d+", "0", text)


def run_page(name, subtests):
    """A page's blocks assert what its text claims. This returns the variables that they share."""
    variables, printed = {}, io.StringIO()
    for number, code in enumerate(code_of(name)):
        with subtests.test(block=number):
            for package in needed_by(code):
                pytest.importorskip(package)
            with contextlib.redirect_stdout(printed):
                exec(compile(code, name, "exec"), variables)
    for output in code_of(name, "output"):
        assert without_numbers(output) in without_numbers(printed.getvalue())
    return variables


@pytest.mark.parametrize(
    "name", [name for name in PAGES if code_of(name) and name != "tutorial.md"]
)
def test_page(name, subtests, numba):
    for package in needed_by(code_of(name)[0]):  # the later blocks build on the first
        pytest.importorskip(package)
    run_page(name, subtests)


def test_the_tutorial_and_its_pictures(subtests, numba, tmp_path):
    pytest.importorskip("matplotlib")
    draw = runpy.run_path(str(ROOT / "docs/pictures/draw.py"))["draw"]
    draw(run_page("tutorial.md", subtests), tmp_path)
    shown = re.findall(r"\(pictures/(.*?)\)", PAGES["tutorial.md"])
    assert sorted(shown) == sorted(path.name for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    "command", [code for name in PAGES if name != "README.md" for code in code_of(name, "sh")]
)
def test_command(command, numba):
    """The README's two commands make an environment. CI runs one, and a test the other's script."""
    program, *arguments = command.split()
    assert program == "python"
    subprocess.run([sys.executable, *arguments], check=True, cwd=ROOT)


def test_no_block_is_in_a_language_that_is_not_run():
    languages = {language for name in PAGES for language, _ in blocks_of(name)}
    assert languages == {"python", "output", "sh", "text"}


def test_every_table_that_the_benchmark_writes_is_filled():
    tables = re.findall(r"<!-- table: (.*?) -->(.*?)<!-- end", "".join(PAGES.values()), re.DOTALL)
    source = "".join(path.read_text() for path in ROOT.glob("benchmarks/**/*.py"))
    assert tables and [title for title, _ in tables if f'"{title}"' not in source] == []
    for title, table in tables:
        header, _, *rows = table.strip().splitlines()
        assert rows and {row.count("|") for row in rows} == {header.count("|")}, title


def test_the_links_that_mkdocs_does_not_check_lead_somewhere():
    text = "".join((ROOT / name).read_text() for name in ("README.md", "CHANGELOG.md"))
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text)
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (ROOT / path).read_text().lower()
    scripts = re.findall(r"`(examples/.*?)`", "".join(PAGES.values()))
    assert scripts and [name for name in scripts if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstrings(name):
    module = importlib.import_module(name)
    failed, tried = doctest.testmod(module, extraglobs={"torch": torch})
    assert (failed, tried > 0) == (0, True)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: otbatch\.(\w+)$", PAGES["reference.md"], re.MULTILINE)
    assert sorted(listed) == sorted(otbatch.__all__)
