"""The benchmark writes its figures into the docs, and fails if one misses its target."""

from unittest import mock

import pytest

from benchmarks import __main__ as command
from benchmarks import tables

PAGE = """Before
<!-- table: Times (a) -->
stale
<!-- end -->
<!-- table: Machines -->
<!-- end -->
"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    monkeypatch.setattr(tables, "misses", [])
    monkeypatch.setattr(tables, "_unwritten", {})
    (tmp_path / "README.md").write_text(PAGE)
    return tmp_path / "README.md"


def test_targets_are_printed_but_not_written(page, capsys):
    tables.print_table("Times (a)", ["Ratio"], [[tables.against(2.5, 3)]])
    tables.write("race", "one")
    assert "| 2.50 (misses 3) |" in capsys.readouterr().out
    assert page.read_text().startswith(
        "Before\n<!-- table: Times (a) -->\n\n| Ratio |\n| --- |\n| 2.50 |\n\n<!-- end -->\n"
    )


def test_each_section_keeps_its_own_machine(page):
    for section, machine in (("race", "one"), ("scan", "one"), ("fine", "one"), ("scan", "two")):
        tables.write(section, machine)
    assert "| `race`, `fine` | one |\n| `scan` | two |\n" in page.read_text()


def test_a_table_without_a_place_is_an_error(page):
    tables.print_table("New", ["Ratio"], [["1"]])
    with pytest.raises(LookupError, match="table: New"):
        tables.write("race", "one")


def run_a_section_that_measures(seconds):
    def section():
        tables.print_table("Waits", ["Seconds"], [[tables.against(seconds, 8, at_most=True)]])

    with (
        mock.patch("sys.argv", ["benchmarks", "--only", "compilation"]),
        mock.patch.object(command, "keep_freed_memory"),
        mock.patch.object(command.compilation, "run", section),
    ):
        command.main()


def test_only_a_miss_ends_the_run_with_an_error(page):
    run_a_section_that_measures(8.0)
    with pytest.raises(SystemExit, match=r"Waits: \| 8.1 \(misses 8\)"):
        run_a_section_that_measures(8.1)
