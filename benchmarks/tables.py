"""Tables, which are printed as they grow and can be written into the docs.

A page holds a table between the lines ``<!-- table: its title -->`` and ``<!-- end -->``.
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


def _place_of(title: str) -> tuple[Path, re.Match[str]]:
    pattern = rf"<!-- table: {re.escape(title)} -->\n(.*?)<!-- end -->"
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        if found := re.search(pattern, page.read_text(), re.DOTALL):
            return page, found
    raise LookupError(f"No page has the line '<!-- table: {title} -->'. Add it.")


def _replace(title: str, rows: Sequence[Row]) -> None:
    page, found = _place_of(title)
    cells = ([cell.measured if isinstance(cell, Figure) else cell for cell in row] for row in rows)
    table = "".join(line(row) + "\n" for row in cells)
    page.write_text(f"{found.string[: found.start(1)]}\n{table}\n{found.string[found.end(1) :]}")


def write(section: str, machine: str) -> None:
    """Put the tables since the last call into the docs, and note where they were measured."""
    while _unwritten:
        _replace(*_unwritten.popitem())
    known = re.findall(r"^\| (`.*`) \| (.*) \|$", _place_of("Machines")[1][1], re.MULTILINE)
    machines = {name: where for names, where in known for name in names.split(", ")}
    machines[f"`{section}`"] = machine
    rows = [
        [", ".join(name for name, own in machines.items() if own == where), where]
        for where in dict.fromkeys(machines.values())
    ]
    _replace("Machines", [["Sections", "Measured on"], ["---", "---"], *rows])
