"""Prints the summary of `check` and `attach`: the verdict, the findings, and the table of checks."""

import textwrap
from collections.abc import Iterator

from ddprepro.check import summary_text
from ddprepro.check.hangs.collective_table import TABLE_ROW_PREFIX
from ddprepro.check.report import CheckReport, Finding, TableRow
from ddprepro.cli.line_wrapping import Styled
from ddprepro.cli.printer import Printer
from ddprepro.text import one_line

_MAX_LINE_CHARACTERS = 600
_MAX_COMMAND_CHARACTERS = 4000
_MAX_TABLE_COLUMNS = 80
_STATUS_COLUMNS = 15
_VERDICT_STYLES = {"passed": "bold green", "warning": "bold yellow", "failed": "bold red"}
_STATUS_STYLES = {"failed": "bold red", "advice": "yellow", "passed": "green", "ignored": "dim"}
_STATUS_STYLES |= {"not checked": "yellow", "limitation": "yellow"}
_NO_BREAK_SPACE = "\xa0"


def finding_lines(finding: Finding, is_advice: bool = False) -> Iterator[list[Styled]]:
    """Yield the lines that show one finding. Each line is a list of (text, style) pairs."""
    name = (f"Advice: {finding.rule}", "bold yellow") if is_advice else (finding.rule, "bold red")
    yield [name, (f" at {one_line(finding.location, _MAX_LINE_CHARACTERS)}" if finding.location else "", "")]
    for line in [finding.message, *finding.evidence]:
        yield [(f"  {line if line.startswith(TABLE_ROW_PREFIX) else one_line(line, _MAX_LINE_CHARACTERS)}", "")]
    if finding.case:
        yield [("  Case: ", "bold"), (finding.case, "")]
    for number, line in enumerate(finding.fix.splitlines()):
        yield [("       " if number else "  Fix: ", "bold"), (line, "")]


def _show_row(printer: Printer, row: TableRow) -> None:
    """Print one row of the table. A list of checks is wrapped even in a log, but a label or a reason stays whole."""
    checks = ", ".join(check.replace(" ", _NO_BREAK_SPACE) for check in row.checks)
    explanation = one_line(row.explanation, _MAX_LINE_CHARACTERS).replace(" ", _NO_BREAK_SPACE)
    text = ": ".join(filter(None, [checks, explanation]))
    width = min(printer.width or _MAX_TABLE_COLUMNS, _MAX_TABLE_COLUMNS) - _STATUS_COLUMNS
    for number, line in enumerate(textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)):
        status = "" if number else f"  {row.status}"
        printer.print((status.ljust(_STATUS_COLUMNS), _STATUS_STYLES[row.status]), line.replace(_NO_BREAK_SPACE, " "))


def show_report(printer: Printer, report: CheckReport, command: str = "check") -> None:
    """Print the whole summary."""
    text, severity = summary_text.verdict(report)
    style, ending = _VERDICT_STYLES[severity], f"({summary_text.describe_ending(report)})"
    is_too_long = printer.width and len(f"ddprepro {command}: {text} {ending}") > printer.width
    printer.print((f"\nddprepro {command}: ", "bold"), (text, style), "\n  " if is_too_long else " ", ending)
    for line in report.last_places:
        printer.print("  ", one_line(line, _MAX_LINE_CHARACTERS))
    for finding in report.findings + report.advice:
        printer.print()
        for parts in finding_lines(finding, is_advice=finding in report.advice):
            printer.print(*parts)
        printer.print((f"  More: ddprepro explain {report.references.get(finding.case or '', finding.rule)}", "dim"))
    printer.print()
    for label, notice in summary_text.notices(report):
        printer.print((f"{label}: ", "bold yellow"), notice)
    printer.print(("Checks:", "bold"))
    for row in summary_text.table_rows(report):
        _show_row(printer, row)
    if report.compare_command and not report.findings:
        printer.print("check cannot judge the loss or the scale of the gradients. This command can:")
        printer.print("  ", one_line(report.compare_command, _MAX_COMMAND_CHARACTERS))
    if failure := summary_text.strict_failure(report):
        printer.print(("--strict: ", "bold red"), failure)
