"""The manual's pages, and their blocks of code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks_of(name):
    """Each block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name], re.DOTALL | re.MULTILINE)


def code_of(name, language="python"):
    return [text for own, text in blocks_of(name) if own == language]
