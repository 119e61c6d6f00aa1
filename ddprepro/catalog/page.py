"""The README of a case or an entry."""

import re
from pathlib import Path

from ddprepro.catalog.reading import read_case_file


def read_page(folder: Path, title: str) -> str:
    try:
        return read_case_file(folder / "README.md")
    except OSError:  # a user's own need not have one
        return f"# {title}\n"


def section(page: str, heading: str) -> str:
    """Its text, without the links to other pages, which mean nothing on a screen."""
    found = re.search(rf"^## {heading}\s*\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL)
    return re.sub(r"\[([^\]]+)\]\(\.\./[^)]+\)", r"\1", found[1].strip()) if found else ""
