"""The benchmark writes its figures into the docs, and fails if one misses its target."""

from unittest import mock

import pytest

from benchmarks import __main__ as command
from benchmarks import tables

PAGE = """Before
<!-- table: Times (a) -->
| Size | Ratio |
| --- | --- |
| large | stale |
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


def measure(label="large"):
    rows = [["small", "1", "7"], [label, "2", tables.against(2.5, 3)]]
    tables.print_table("Times (a)", ["Size", "Seconds", "Ratio"], rows)


def test_a_page_gets_its_own_rows_and_columns_without_the_targets(page, capsys):
    measure()
    tables.write("race", "one")
    assert "| large | 2 | 2.50 (misses 3) |" in capsys.readouterr().out
    table = "| Size | Ratio |\n| --- | --- |\n| large | 2.50 |\n"
    assert page.read_text().startswith(f"Before\n<!-- table: Times (a) -->\n\n{table}\n<!-- end")


def test_each_section_keeps_its_own_machine(page):
    for section, machine in (("race", "one"), ("scan", "one"), ("fine", "one"), ("scan", "two")):
        tables.write(section, machine)
    assert "| `race`, `fine` | one |\n| `scan` | two |\n" in page.read_text()


def test_a_table_that_is_on_no_page_is_only_printed(page, capsys):
    tables.print_table("New", ["Seconds"], [["1"]])
    tables.write("race", "one")
    assert "Seconds" in capsys.readouterr().out and "Seconds" not in page.read_text()


def test_a_row_that_was_not_measured_is_an_error(page):
    measure("huge")
    with pytest.raises(LookupError, match="large"):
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
