"""Prints the summary of `compare`: the result, the first difference, the findings, and what was compared."""

from ddprepro.cli.printer import Printer
from ddprepro.cli.screens.check import finding_lines
from ddprepro.compare.report import CompareReport
from ddprepro.text import one_line

_STYLES = {"same": "bold green", "different": "bold red", "not_comparable": "bold yellow"}
_MAX_LINE_CHARACTERS = 2000


def _show_list(printer: Printer, title: str, lines: list[str]) -> None:
    if lines:
        printer.print()
        printer.print((title, "bold"))
    for line in lines:
        printer.print("  ", one_line(line, _MAX_LINE_CHARACTERS))


def show_comparison(printer: Printer, report: CompareReport) -> None:
    _show_list(printer, "The end of the run's standard error:", report.unexplained_stderr())
    printer.print(("\nddprepro compare: ", "bold"), (report.result.replace("_", " "), _STYLES[report.result]))
    printer.print("  ", one_line(report.headline(), _MAX_LINE_CHARACTERS))
    for finding in report.findings + report.advice:
        printer.print()
        for parts in finding_lines(finding, is_advice=finding in report.advice):
            printer.print(*parts)
    _show_list(printer, "Compared:", report.compared)
    _show_list(printer, "Changed for the comparison:", report.alterations)
    _show_list(printer, "Not compared:", [line for line in report.not_compared if line != report.reason])
