"""A case's page and its diffs."""

import difflib
import textwrap

from rich.markdown import Markdown

from ddprepro.catalog.case import Case, Script
from ddprepro.catalog.selection import is_built_in
from ddprepro.report.console import open_console, say, width_of
from ddprepro.report.history import describe_trials, settings_for
from ddprepro.text import printable

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def diff(broken: Script, fixed: Script) -> list[str]:
    before, after = broken.source().splitlines(), fixed.source().splitlines()
    return list(difflib.unified_diff(before, after, broken.path.name, fixed.path.name, lineterm=""))


def _how_started(script: Script) -> list[str]:
    """What a fix can change besides the text of the script."""
    facts = {
        "launcher": script.launcher,
        "cells": "; ".join(script.cells or []),
        "/dev/shm": script.shm_size,
        "ranks": script.ranks or "as many as --gpus",
    }
    return [f"{name}: {fact}" for name, fact in facts.items() if fact]


def _folded(line: str, width: int | None) -> list[str]:
    """Each piece keeps the line's mark, or it would read as unchanged."""
    if width is None or len(line) <= width:
        return [line]
    code = line[1:]
    indent = line[0] + " " * min(len(code) - len(code.lstrip()) + 4, width // 2)
    return textwrap.wrap(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def show_page(case: Case) -> None:
    console = open_console()
    console.print(Markdown(printable(case.page()), hyperlinks=False))
    broken, fix = case.scripts[0], case.recommended_fix
    say(console, "\n", ("The fix", "bold"), f": {fix.does}" if fix.does else "")
    starts = [line for line in difflib.ndiff(_how_started(broken), _how_started(fix)) if line[0] in "+-"]
    for line in starts + diff(broken, fix):
        for piece in _folded(printable(line), width_of(console)):
            say(console, (piece, _DIFF_STYLES.get(line[:1], "")))
    console.print()
    for script in case.scripts[1:]:
        if script is not fix:
            say(console, (script.name, "bold"), f" ({script.path.name}): {script.does}")
    say(console, f"The scripts are in {case.folder}")
    if case.record.why_cpu:
        say(console, "\n", ("On the CPU only", "bold"), f": {case.record.why_cpu}")
    if is_built_in(case):
        say(console, "\n", ("Where it has been run", "bold"))
        for setting in settings_for(case):
            say(console, f"  {setting.value}: {describe_trials(case, setting)}")
