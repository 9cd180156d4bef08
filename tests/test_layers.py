"""The structure of the package: which file may import or use what."""

import ast
import graphlib
import importlib.util
import itertools
import re
from pathlib import Path

import pytest

import otbatch

PACKAGE = Path(otbatch.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}

# From the top down. The first two only keep old pickles loading.
LAYERS = (
    *("problem", "status", "__main__", "compile", "compat", "nn", "methods", "debiased"),
    *(
        "solver",
        "last_status",
        "direct",
        "warm_start",
        "solution",
        "sharding",
        "partial",
        "arguments",
    ),
    *("ops", "routing", "kernels", "algorithm", "costs", "core"),
)


def imported_modules(path, source):
    package = ".".join(["otbatch", *path.parent.parts])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def upward_imports(path, source):
    own = LAYERS.index(Path(path.parts[0]).stem)
    ours = [name for name in imported_modules(path, source) if name.startswith("otbatch.")]
    return [name for name in ours if LAYERS.index(name.split(".")[1]) < own]


def test_imports_run_downwards_only():
    layered = {path: text for path, text in SOURCES.items() if path != Path("__init__.py")}
    assert {Path(path.parts[0]).stem for path in layered} == set(LAYERS)
    assert [found for item in layered.items() for found in upward_imports(*item)] == []


def module_name(path):
    return ".".join(["otbatch", *path.with_suffix("").parts]).removesuffix(".__init__")


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and for type checking count too."""
    modules = {module_name(path) for path in SOURCES}
    imports = {
        module_name(path): {
            name if name in modules else name.rpartition(".")[0]
            for name in imported_modules(path, source)
        }
        for path, source in SOURCES.items()
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())  # which raises on a cycle
    assert order.index("otbatch.core.problem") < order.index("otbatch.solver")


def test_an_upward_import_is_noticed():
    source = "def late():\n    from ...routing import forward"
    assert upward_imports(Path("kernels/numba/new.py"), source) == ["otbatch.routing.forward"]


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (
            r"torch(\.\w+)*\._[A-Za-z]|from torch\S* import _|\._version\b|\._apply\(fn",
            ["ops/private.py"],
        ),
        (r"numba\.core|_nrt|make_array", ["kernels/numba/internals/"]),
        (r"\.rho_[ab]\b", ["algorithm/marginals.py", "core/problem.py"]),
        (r"\.pointee\b|as_pointer", []),
    ],
    ids=["private torch", "Numba's internals", "rho", "typed pointers"],
)
def test_what_is_confined_stays_so(pattern, homes):
    found = [path.as_posix() for path, text in SOURCES.items() if re.search(pattern, text)]
    in_homes = {home: [path for path in found if path.startswith(home)] for home in homes}
    assert all(in_homes.values())
    assert sorted(found) == sorted(itertools.chain(*in_homes.values()))


def test_no_module_hides_a_public_name():
    assert not {Path(path.parts[0]).stem for path in SOURCES} & set(otbatch.__all__)
