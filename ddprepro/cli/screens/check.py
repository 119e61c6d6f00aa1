"""Prints the summary of `check` and `attach`: the verdict, the findings, and the table of checks."""

import textwrap
from collections.abc import Iterator

from ddprepro.check.hangs.collective_table import TABLE_ROW_PREFIX
from ddprepro.check.report import CheckReport, Finding, TableRow
from ddprepro.cli.line_wrapping import Styled
from ddprepro.cli.printer import Printer
from ddprepro.evidence.failure_order import describe_exit
from ddprepro.text import counted, one_line

_MAX_LINE_CHARACTERS = 600
_MAX_COMMAND_CHARACTERS = 4000
_MAX_TABLE_COLUMNS = 80
_STATUS_COLUMNS = 15
_MIN_SHARE_PASSED = 0.75  # of the checks, for a green verdict
_STATUS_STYLES = {"failed": "bold red", "advice": "yellow", "passed": "green", "ignored": "dim"}
_STATUS_STYLES |= {"not checked": "yellow", "limitation": "yellow"}
_NO_BREAK_SPACE = "\xa0"


def _describe_ending(report: CheckReport) -> str:
    outcome = describe_exit(report.returncode or 0)
    return {
        "exit": f"the command {outcome}",
        "interrupted": f"interrupted; the command {outcome}",
        "steps": "the job was stopped by --steps",
        "timeout": "the job was stopped by --timeout",
        "deadlock": "the job was killed because of a deadlock",
        "cut_off": "the recording was cut off, or the job is still running",
        "attached": "the job was left running",
    }[report.ending]


def _checks_with(report: CheckReport, *statuses: str) -> set[str]:
    return {check for row in report.table if row.status in statuses for check in row.checks}


def verdict(report: CheckReport) -> Styled:
    """Return the first line of the summary, which says what was found and how much was checked, and its style.

    It is green only if the job ended normally, nothing was reported, no limitation applies, and most checks passed.
    """
    is_clean = not (report.failed or report.returncode or report.recovered_from)
    is_clean = is_clean and not any(row.status in ("advice", "limitation") for row in report.table)
    if report.ending == "attached":
        scope = f"checked only {' and '.join(report.checked)}"
        if report.is_stuck:
            return f"stuck; {scope}", "bold red"
        if report.is_stuck is None:
            return f"cannot tell whether the job is stuck; {scope}", "bold yellow"
        return f"progressing; {scope}", "bold green" if is_clean else "bold yellow"
    ran = _checks_with(report, "failed", "advice", "passed")
    not_run = _checks_with(report, "not checked")
    ignored = _checks_with(report, "ignored") - ran - not_run
    total = len(ran | not_run | ignored)
    if report.findings:
        return f"{counted(len(report.findings), 'finding')}; {len(ran)} of {total} checks ran", "bold red"
    if not ran:
        return f"nothing checked; 0 of {total} checks ran", "bold yellow"
    others = {"gave advice": _checks_with(report, "advice"), "could not run": not_run, "ignored": ignored}
    counts = "".join(f"; {len(checks)} {status}" for status, checks in others.items() if checks)
    is_green = is_clean and report.ending in ("exit", "steps") and len(ran) >= _MIN_SHARE_PASSED * total
    return f"no findings in {len(ran)} of {total} checks{counts}", "bold green" if is_green else "bold yellow"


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


def _show_row(printer: Printer, row: TableRow, with_checks: bool) -> None:
    """Print one row of the table. A list of checks is wrapped even in a log, but a label or a reason stays whole."""
    checks = ", ".join(check.replace(" ", _NO_BREAK_SPACE) for check in row.checks) if with_checks else ""
    explanation = one_line(row.explanation, _MAX_LINE_CHARACTERS).replace(" ", _NO_BREAK_SPACE)
    text = ": ".join(filter(None, [checks, explanation]))
    width = min(printer.width or _MAX_TABLE_COLUMNS, _MAX_TABLE_COLUMNS) - _STATUS_COLUMNS
    for number, line in enumerate(textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)):
        status = "" if number else f"  {row.status}"
        printer.print((status.ljust(_STATUS_COLUMNS), _STATUS_STYLES[row.status]), line.replace(_NO_BREAK_SPACE, " "))


def show_report(printer: Printer, report: CheckReport, command: str = "check") -> None:
    """Print the whole summary. For `attach`, the checks that need the probe are not listed one by one."""
    text, style = verdict(report)
    ending = f"({_describe_ending(report)})"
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
    for failure in report.recovered_from:
        printer.print(("Recovered: ", "bold yellow"), f"torchrun restarted the job after this failure: {failure}")
    for process in report.left_running:
        printer.print(("Left running: ", "bold yellow"), f"process {process.pid}, {one_line(process.command)}")
    for path in (one_line(path, _MAX_LINE_CHARACTERS) for path in report.left_open):
        printer.print(("Left open: ", "bold yellow"), f"{path} was still open for writing when the job was stopped.")
    printer.print(("Checks:", "bold"))
    for row in sorted(report.table, key=lambda row: list(_STATUS_STYLES).index(row.status)):
        _show_row(printer, row, with_checks=report.ending != "attached" or row.status != "not checked")
    if report.compare_command and not report.findings:
        printer.print("check cannot judge the loss or the scale of the gradients. This command can:")
        printer.print("  ", one_line(report.compare_command, _MAX_COMMAND_CHARACTERS))
    if report.strict and report.not_checked:
        rules = ", ".join(report.unchecked_rules)
        hint = f" To accept that these rules could not run, pass each to --ignore: {rules}" if rules else ""
        printer.print(("--strict: ", "bold red"), f"Not everything was checked.{hint}")
