"""Prints the summary of `reduce`: the size of the result, what is known about it, and what to do next."""

import os

from ddprepro.cli.printer import Printer
from ddprepro.reduce.report import ReduceReport
from ddprepro.text import counted

_ENDINGS = {
    "budget": "The budget ran out, so this is the best result so far. A larger --budget may make it smaller.",
    "interrupted": "The reduction was interrupted, so this is the best result so far.",
}


def show_reduction(printer: Printer, report: ReduceReport) -> None:
    before = f"{counted(report.original_lines, 'line')} in {counted(report.original_files, 'file')}"
    after = f"{counted(report.lines, 'line')} in {counted(len(report.files), 'file')}"
    style = "bold green" if report.confirmed else "bold yellow"
    effort = f" ({counted(report.trials, 'trial')}, {report.seconds:.0f} s)"
    printer.print(("\nddprepro reduce: ", "bold"), (f"from {before} to {after}", style), effort)
    lines = [report.failure["summary"], _ENDINGS.get(report.ending)]
    lines += ["The real launcher gives the same failure."] if report.confirmed else []
    lines += report.notes
    if report.not_confirmed_because:
        lines.append(f"It did this instead: {report.not_confirmed_because}")
    if report.needs_packages:
        lines.append(f"It needs these packages: {', '.join(report.needs_packages)}.")
    if report.needs_files:
        lines.append(f"It needs these files, which were not copied into the case: {', '.join(report.needs_files)}.")
    for line in filter(None, lines):
        printer.print("  ", line)
    printer.print(f"\nThe page to share is {os.path.join(report.folder, 'README.md')}. Read it before you post it.")
    printer.print("To run the case:")
    printer.print_command("  ", report.run_command)
