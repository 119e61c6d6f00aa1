"""The output of `ddprepro explain`: the page of a case, a known error or a rule."""

import textwrap

from ddprepro.catalog.case import Case, Script
from ddprepro.catalog.fix_diff import launch_diff, script_diff
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import CatalogItem, is_built_in
from ddprepro.check.rule import Rule
from ddprepro.check.rule_docs import rule_page
from ddprepro.cli.printer import Printer
from ddprepro.reproduce.results.stored_runs import HardwareSetup, describe_stored_runs
from ddprepro.text import printable

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def _wrap_diff_line(line: str, width: int | None) -> list[str]:
    """Wrap a line of a diff. Each piece keeps the "+" or "-", so that it does not look like an unchanged line."""
    if width is None or len(line) <= width:
        return [line]
    code = line[1:]
    indent = line[0] + " " * min(len(code) - len(code.lstrip()) + 4, width // 2)
    return textwrap.wrap(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _show_fix(printer: Printer, broken: Script, fix: Script) -> None:
    printer.print("\n", ("The fix", "bold"), f": {fix.does}" if fix.does else "")
    for line in launch_diff(broken, fix) + script_diff(broken, fix):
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
