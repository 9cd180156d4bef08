"""Tables, which are printed as they grow and can be written into the docs.

A page holds a table between the lines ``<!-- table: its title -->`` and ``<!-- end -->``. Its
header and first column choose the columns and rows that it shows. Most tables only guard against
regressions, and are on no page.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Figure(NamedTuple):
    """A cell whose target is printed beside it, and left out of the docs."""

    measured: str
    target: float
    is_met: bool

    def __str__(self) -> str:
        return f"{self.measured} ({'' if self.is_met else 'misses '}{self.target:g})"


Row = Sequence[str | Figure]

misses: list[str] = []
"""The printed rows in which a figure misses its target."""

_unwritten: dict[str, list[Row]] = {}


def against(value: float, target: float | None, at_most: bool = False) -> str | Figure:
    """A figure beside its target, marked if it misses."""
    text = f"{value:.{0 if value >= 20 else 1 if value >= 3 else 2}f}"
    if target is None:
        return text
    return Figure(text, target, value <= target if at_most else value >= target)


def line(cells: Row) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def print_header(title: str, header: Sequence[str]) -> None:
    """Start a Markdown table."""
    print(f"\n### {title}\n")
    _unwritten.pop(title, None)
    _unwritten[title] = []
    print_row(header)
    print_row(["---"] * len(header))


def print_row(cells: Row) -> None:
    """Add to the latest table."""
    print(line(cells), flush=True)
    title, rows = next(reversed(_unwritten.items()))
    rows.append(cells)
    if any(isinstance(cell, Figure) and not cell.is_met for cell in cells):
        misses.append(f"{title}: {line(cells)}")


def print_table(title: str, header: Sequence[str], rows: Sequence[Row]) -> None:
    print_header(title, header)
    for row in rows:
        print_row(row)


class _Place(NamedTuple):
    page: Path
    found: re.Match[str]

    def rows(self) -> list[list[str]]:
        lines = self.found[1].strip().splitlines()
        return [[cell.strip() for cell in own.split("|")[1:-1]] for own in lines]

    def fill(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = "".join(line(row) + "\n" for row in (header, ["---"] * len(header), *rows))
        text, (start, end) = self.found.string, self.found.span(1)
        self.page.write_text(f"{text[:start]}\n{table}\n{text[end:]}")


def _place_of(title: str) -> _Place | None:
    pattern = rf"<!-- table: {re.escape(title)} -->\n(.*?)<!-- end -->"
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        if found := re.search(pattern, page.read_text(), re.DOTALL):
            return _Place(page, found)
    return None


def _refresh(place: _Place, table: Sequence[Row]) -> None:
    """Put the new figures into the columns and rows that the page has."""
    header, _, *rows = (
        [cell.measured if isinstance(cell, Figure) else cell for cell in row] for row in table
    )
    shown_header, _, *shown_rows = place.rows()
    labels = list(dict.fromkeys(row[0] for row in shown_rows))
    if missing := (set(shown_header) - set(header)) | (set(labels) - {row[0] for row in rows}):
        raise LookupError(f"{place.page.name} shows {sorted(missing)}, which was not measured.")
    columns = [header.index(name) for name in shown_header]
    chosen = [row for label in labels for row in rows if row[0] == label]
    place.fill(shown_header, [[row[column] for column in columns] for row in chosen])


def _note_machine(section: str, machine: str) -> None:
    place = _place_of("Machines")
    assert place is not None
    machines = {name: where for names, where in place.rows()[2:] for name in names.split(", ")}
    machines[f"`{section}`"] = machine
    rows = [
        [", ".join(name for name, own in machines.items() if own == where), where]
        for where in dict.fromkeys(machines.values())
    ]
    place.fill(["Sections", "Measured on"], rows)


def write(section: str, machine: str) -> None:
    """Put the tables since the last call into the docs, and note where they were measured."""
    while _unwritten:
        title, table = _unwritten.popitem()
        if place := _place_of(title):
            _refresh(place, table)
    _note_machine(section, machine)
