"""The text that summarizes a report of `check` or `attach`, shared by the terminal output and the HTML report."""

from typing import Literal

from ddprepro.check.report import CheckReport, TableRow
from ddprepro.evidence.failure_order import describe_exit
from ddprepro.text import counted, one_line

Severity = Literal["passed", "warning", "failed"]
_MIN_SHARE_PASSED = 0.75  # of the checks, for the severity "passed"
_MAX_PATH_CHARACTERS = 600
_STATUS_ORDER = ("failed", "advice", "passed", "ignored", "not checked", "limitation")


def describe_ending(report: CheckReport) -> str:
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


def verdict(report: CheckReport) -> tuple[str, Severity]:
    """Return the first line of the summary, which says what was found and how much was checked, and its severity.

    That is "passed" only if the job ended normally, nothing was reported, no limitation applies, and most checks ran.
    """
    is_clean = not (report.failed or report.returncode or report.recovered_from)
    is_clean = is_clean and not any(row.status in ("advice", "limitation") for row in report.table)
    if report.ending == "attached":
        scope = f"checked only {' and '.join(report.checked)}"
        if report.is_stuck:
            return f"stuck; {scope}", "failed"
        if report.is_stuck is None:
            return f"cannot tell whether the job is stuck; {scope}", "warning"
        return f"progressing; {scope}", "passed" if is_clean else "warning"
    ran = _checks_with(report, "failed", "advice", "passed")
    not_run = _checks_with(report, "not checked")
    ignored = _checks_with(report, "ignored") - ran - not_run
    total = len(ran | not_run | ignored)
    if report.findings:
        return f"{counted(len(report.findings), 'finding')}; {len(ran)} of {total} checks ran", "failed"
    if not ran:
        return f"nothing checked; 0 of {total} checks ran", "warning"
    others = {"gave advice": _checks_with(report, "advice"), "could not run": not_run, "ignored": ignored}
    counts = "".join(f"; {len(checks)} {status}" for status, checks in others.items() if checks)
    has_passed = is_clean and report.ending in ("exit", "steps") and len(ran) >= _MIN_SHARE_PASSED * total
    return f"no findings in {len(ran)} of {total} checks{counts}", "passed" if has_passed else "warning"


def notices(report: CheckReport) -> list[tuple[str, str]]:
    """Return a label and a text for each restart of the job, and for each process and open file that it left."""
    paths = (one_line(path, _MAX_PATH_CHARACTERS) for path in report.left_open)
    return [
        *(("Recovered", f"torchrun restarted the job after this failure: {each}") for each in report.recovered_from),
        *(("Left running", f"process {each.pid}, {one_line(each.command)}") for each in report.left_running),
        *(("Left open", f"{path} was still open for writing when the job was stopped.") for path in paths),
    ]


def table_rows(report: CheckReport) -> list[TableRow]:
    """Return the rows in the order shown. For `attach`, the checks that need the probe are not named."""
    rows = sorted(report.table, key=lambda row: _STATUS_ORDER.index(row.status))
    is_attached = report.ending == "attached"
    return [
        TableRow(row.status, row.explanation, []) if is_attached and row.status == "not checked" else row
        for row in rows
    ]


def strict_failure(report: CheckReport) -> str | None:
    """Return the sentences that say why --strict fails the job, or None if it does not."""
    if not (report.strict and report.not_checked):
        return None
    rules = ", ".join(report.unchecked_rules)
    hint = f" To accept that these rules could not run, pass each to --ignore: {rules}" if rules else ""
    return f"Not everything was checked.{hint}"


def problems(report: CheckReport) -> list[str]:
    """Return the errors of ddprepro itself, for which the command exits with status 2."""
    found = [report.recording_problem] if report.recording_problem else []
    if report.probe_error:
        error = one_line(report.probe_error)
        found.append(f"an error in ddprepro's probe ended the job; run the job without ddprepro check: {error}")
    return found
