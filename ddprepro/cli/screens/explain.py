"""The output of `ddprepro explain`: the page of a case, a known error or a rule."""

import difflib
import shlex
import textwrap

from ddprepro.catalog.case import Case, Script
from ddprepro.catalog.case_files import read_text
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import CatalogItem, is_built_in
from ddprepro.check.rule import Rule
from ddprepro.check.rule_docs import rule_page
from ddprepro.cli.printer import Printer
from ddprepro.errors import UsageError
from ddprepro.reproduce.results.stored_runs import HardwareSetup, describe_stored_runs
from ddprepro.text import printable

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def script_diff(broken: Script, fixed: Script) -> list[str]:
    """Return the diff of the two scripts, or of each file that the fix replaces."""
    folder = broken.path.parent
    pairs = [(broken.path, fixed.path)]
    if changed := fixed.changed_files:
        paths = (path for path in sorted(changed.rglob("*")) if path.is_file() and path.suffix != ".pyc")
        pairs += [(folder / path.relative_to(changed), path) for path in paths]
    lines: list[str] = []
    for pair in pairs:
        old_name, new_name = (str(path.relative_to(folder)) for path in pair)
        try:
            old, new = (read_text(path).splitlines() if path.exists() else [] for path in pair)
        except UsageError:
            if pair is pairs[0]:
                raise
            lines.append(f"{new_name} replaces {old_name}, and cannot be shown as text")
        else:
            lines += difflib.unified_diff(old, new, old_name, new_name, lineterm="")
    return lines


def _launch_settings(script: Script) -> list[str]:
    """Return lines that describe how a script is launched. A fix can change these instead of the source."""
    settings = {
        "launcher": script.launcher,
        "cells": "; ".join(script.cells or []),
        "arguments": shlex.join(script.args),
        "variables": shlex.join(f"{name}={value}" for name, value in script.env.items()),
        "/dev/shm": script.shm_size,
        "ranks": script.ranks or "as many as --gpus",
    }
    return [f"{name}: {value}" for name, value in settings.items() if value]


def _wrap_diff_line(line: str, width: int | None) -> list[str]:
    """Wrap a line of a diff. Each piece keeps the "+" or "-", so that it does not look like an unchanged line."""
    if width is None or len(line) <= width:
        return [line]
    code = line[1:]
    indent = line[0] + " " * min(len(code) - len(code.lstrip()) + 4, width // 2)
    return textwrap.wrap(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _show_fix(printer: Printer, broken: Script, fix: Script) -> None:
    printer.print("\n", ("The fix", "bold"), f": {fix.does}" if fix.does else "")
    launch_diff = [line for line in difflib.ndiff(_launch_settings(broken), _launch_settings(fix)) if line[0] in "+-"]
    for line in launch_diff + script_diff(broken, fix):
        for piece in _wrap_diff_line(printable(line), printer.width):
            printer.print((piece, _DIFF_STYLES.get(line[:1], "")))


def _show_case(printer: Printer, case: Case) -> None:
    printer.print_markdown(case.page())
    if fix := case.recommended_fix:
        _show_fix(printer, case.scripts[0], fix)
    else:
        printer.print("\nThis case has no fix yet.")
    printer.print()
    for script in case.scripts[1:]:
        if script is not fix:
            printer.print((script.name, "bold"), f" ({script.path.name}): {script.does}")
    printer.print(f"The scripts are in {case.folder}")
    if case.record.why_cpu:
        printer.print("\n", ("This case runs on the CPU only", "bold"), f": {case.record.why_cpu}")
    if is_built_in(case):
        printer.print("\n", ("Where this case has been run", "bold"))
        for setup in [HardwareSetup.CPU] if case.record.device == "cpu" else list(HardwareSetup):
            printer.print(f"  {setup.value}: {describe_stored_runs(case, setup)}")


def show_page(printer: Printer, subject: CatalogItem | Rule) -> None:
    match subject:
        case Case():
            _show_case(printer, subject)
        case KnownError():
            printer.print_markdown(subject.page())
            printer.print("\nThis is a known error: ddprepro recognises it in a log, but it has no scripts to run.")
        case Rule():
            printer.print_markdown(f"# {subject.id}\n\n{rule_page(subject)}")
