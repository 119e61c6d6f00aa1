"""Showing what `check` found."""

import re
from typing import Any

from rich.console import Console

from ddprepro.catalog.case import Case
from ddprepro.check.coverage import coverage
from ddprepro.check.errors import recovered_from
from ddprepro.check.observation import Finding, Observation
from ddprepro.evidence.model import describe_returncode
from ddprepro.evidence.waits import describe_waits
from ddprepro.report.console import say
from ddprepro.text import counted, one_line


def _fix(finding: Finding, cases: list[Case]) -> str:
    case = next((case for case in cases if case.id == finding.case), None)
    if finding.fix or not case:
        return finding.fix
    paragraph = re.search(r"(?ms)^## Fix\s+(.+?)(\n\n|\Z)", case.page())
    return one_line(paragraph[1], 600) if paragraph else case.recommended_fix.does


def as_report(observation: Observation, findings: list[Finding], cases: list[Case]) -> dict[str, Any]:
    checked, not_checked = coverage(observation)
    return {
        "schema": 1,
        "findings": [vars(finding) | {"fix": _fix(finding, cases)} for finding in findings],
        "checked": checked,
        "not_checked": not_checked,
        "ending": observation.ending,
        "returncode": observation.returncode,
        "recovered_from": recovered_from(observation),
        "left_running": [vars(leftover) for leftover in observation.left_running],
    }


def show_report(console: Console, report: dict[str, Any], observation: Observation) -> None:
    own_end = f"the command ended with {describe_returncode(observation.returncode or 0)}"
    ending = {
        "exit": own_end,
        "steps": "stopped by --steps",
        "deadlock": "ended in a deadlock",
        "timeout": "stopped by --timeout",
        "interrupted": f"interrupted; {own_end}",
    }[observation.ending]
    findings = report["findings"]
    if findings:
        headline = counted(len(findings), "finding")
    elif observation.evidence_lost:
        headline = "no findings in what was recorded"
    else:
        headline = "no findings" if report["checked"] else "nothing checked"
    style = "bold red" if findings else "bold green" if report["checked"] else "bold yellow"
    say(console, ("\nddprepro check: ", "bold"), (headline, style), f" ({ending})")
    for finding in findings:
        where = f" at {finding['location']}" if finding["location"] else ""
        say(console, "\n", (finding["case"] or "unknown failure", "bold red"), where)
        for line in [finding["message"], *finding["evidence"]]:
            say(console, "  ", one_line(line, 600))
        if finding["fix"]:
            say(console, ("  Fix: ", "bold"), finding["fix"])
        if finding["case"]:
            say(console, (f"  More: ddprepro explain {finding['case']}", "dim"))
    if observation.ending == "interrupted" and not observation.deadlock:
        for line in describe_waits(observation.waits):
            say(console, "  ", line)
    console.print()
    for failure in report["recovered_from"]:
        say(console, ("Recovered: ", "bold yellow"), f"torchrun restarted the job after this: {failure}")
    for leftover in observation.left_running:
        say(console, ("Left running: ", "bold yellow"), f"process {leftover.pid}, {leftover.command}")
    if report["checked"]:
        say(console, ("Checked: ", "bold"), "; ".join(report["checked"]))
    for line in report["not_checked"]:
        say(console, ("Not checked: ", "bold yellow"), line)
