"""What `explain` shows."""

import difflib
import textwrap

from ddprepro.catalog.case import Case, Script
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import CatalogItem, is_built_in
from ddprepro.check.rule import Rule
from ddprepro.check.rule_docs import rule_page
from ddprepro.cli.printer import Printer
from ddprepro.reproduce.results.history import describe_trials, settings_for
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


def _show_case(printer: Printer, case: Case) -> None:
    printer.say_markdown(case.page())
    broken, fix = case.scripts[0], case.recommended_fix
    printer.say("\n", ("The fix", "bold"), f": {fix.does}" if fix.does else "")
    starts = [line for line in difflib.ndiff(_how_started(broken), _how_started(fix)) if line[0] in "+-"]
    for line in starts + diff(broken, fix):
        for piece in _folded(printable(line), printer.width):
            printer.say((piece, _DIFF_STYLES.get(line[:1], "")))
    printer.say()
    for script in case.scripts[1:]:
        if script is not fix:
            printer.say((script.name, "bold"), f" ({script.path.name}): {script.does}")
    printer.say(f"The scripts are in {case.folder}")
    if case.record.why_cpu:
        printer.say("\n", ("On the CPU only", "bold"), f": {case.record.why_cpu}")
    if is_built_in(case):
        printer.say("\n", ("Where it has been run", "bold"))
        for setting in settings_for(case):
            printer.say(f"  {setting.value}: {describe_trials(case, setting)}")


def show_page(printer: Printer, subject: CatalogItem | Rule) -> None:
    match subject:
        case Case():
            _show_case(printer, subject)
        case KnownError():
            printer.say_markdown(subject.page())
            printer.say("\nThis can be recognised in a log, but has no scripts to run.")
        case Rule():
            printer.say_markdown(f"# {subject.id}\n\n{rule_page(subject)}")
