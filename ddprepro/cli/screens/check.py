"""Showing what `check` found."""

from collections.abc import Iterator

from ddprepro.check.hangs.collective_table import MARK
from ddprepro.check.report import CheckReport, Finding
from ddprepro.cli.printer import Printer
from ddprepro.cli.wrapping import Styled
from ddprepro.evidence.model import describe_returncode
from ddprepro.text import counted, one_line


def _ending(report: CheckReport) -> str:
    own_end = f"the command ended with {describe_returncode(report.returncode or 0)}"
    match report.ending:
        case "exit":
            return own_end
        case "steps":
            return "stopped by --steps"
        case "deadlock":
            return "ended in a deadlock"
        case "timeout":
            return "stopped by --timeout"
        case "interrupted":
            return f"interrupted; {own_end}"
        case "cut_off":
            return "the recording was cut off, or the job is still running"
        case "attached":
            return "the job was left as it was"


def _headline(report: CheckReport) -> Styled:
    if report.is_stuck is not None:
        return ("stuck", "bold red") if report.is_stuck else ("progressing", "bold green")
    if report.findings:
        return counted(len(report.findings), "finding"), "bold red"
    if not report.is_complete or report.probe_error:
        return "no findings in what was recorded", "bold yellow"
    if not report.checked:
        return "nothing checked", "bold yellow"
    return "no findings", "bold yellow" if report.failed else "bold green"


def finding_lines(finding: Finding, is_advice: bool = False) -> Iterator[list[Styled]]:
    name = (f"Advice: {finding.rule}", "bold yellow") if is_advice else (finding.rule, "bold red")
    yield [name, (f" at {one_line(finding.location, 600)}" if finding.location else "", "")]
    for line in [finding.message, *finding.evidence]:
        yield [(f"  {line if line.startswith(MARK) else one_line(line, 600)}", "")]
    if finding.case:
        yield [("  Case: ", "bold"), (finding.case, "")]
    for number, line in enumerate(finding.fix.splitlines()):
        yield [("       " if number else "  Fix: ", "bold"), (line, "")]


def _show_coverage(printer: Printer, report: CheckReport) -> None:
    if report.checked:
        printer.say(("Checked: ", "bold"), "; ".join(report.checked))
    for line in report.not_checked:
        printer.say(("Not checked: ", "bold yellow"), one_line(line, 600))
    if report.ignored:
        printer.say(("Ignored: ", "bold"), ", ".join(report.ignored))
    if report.strict and report.not_checked:
        rules = f"; these rules could not be applied, and --ignore accepts that: {', '.join(report.unchecked_rules)}"
        printer.say(("--strict: ", "bold red"), "not everything was checked", rules if report.unchecked_rules else "")


def show_report(printer: Printer, report: CheckReport, command: str = "check") -> None:
    printer.say((f"\nddprepro {command}: ", "bold"), _headline(report), f" ({_ending(report)})")
    for line in report.last_places:
        printer.say("  ", one_line(line, 600))
    for findings in (report.findings, report.advice):
        for finding in findings:
            printer.say()
            for parts in finding_lines(finding, is_advice=findings is report.advice):
                printer.say(*parts)
            printer.say((f"  More: ddprepro explain {report.references.get(finding.case or '', finding.rule)}", "dim"))
    printer.say()
    for failure in report.recovered_from:
        printer.say(("Recovered: ", "bold yellow"), f"torchrun restarted the job after this: {failure}")
    for leftover in report.left_running:
        printer.say(("Left running: ", "bold yellow"), f"process {leftover.pid}, {one_line(leftover.command)}")
    for path in report.left_open:
        printer.say(("Left open: ", "bold yellow"), f"the job had not closed {one_line(path, 600)} when it was ended")
    _show_coverage(printer, report)
