"""The text that describes results, shared by the terminal output and the JUnit and Markdown reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from ddprepro.reproduce.results.model import AnyReport, CaseResult, ScriptResult, Verdict
from ddprepro.reproduce.results.version_changes import CHANGE_HEADINGS, VersionComparison
from ddprepro.text import one_line


def placement_label(case: CaseResult, with_torch: bool = False) -> str:
    """Return a short label for where a case ran, such as "cuda/nccl"."""
    if not case.device:
        return "not run"
    torch = f"torch {case.torch}, " if with_torch else ""
    return f"{torch}{case.device}/{case.backend}" + (" only" if case.cpu_only else "")


def cell_status(case: CaseResult | None) -> str:
    """Return how a verdict stands out in a table: as "passed", "failed", "warning" or "neutral"."""
    if not case:
        return "neutral"
    if case.failed:
        return "failed"
    return {Verdict.SKIPPED: "warning", Verdict.UNAFFECTED: "neutral"}.get(case.verdict, "passed")


def seconds_taken(case: CaseResult) -> float:
    """Return the wall-clock time of a case, or the sum of its scripts' times in a report that lacks it."""
    return case.seconds if case.elapsed is None else case.elapsed


@dataclass(frozen=True)
class ResultLine:
    """One line of the detailed result of a case."""

    label: str  # the script's name, or spaces of the same width
    text: str
    is_command: bool = False

    def __str__(self) -> str:
        return f"{self.label}{'$ ' if self.is_command else ''}{self.text}"


def _script_lines(script: ScriptResult) -> list[str]:
    if script.outcome in ("not_run", "error"):
        return [f"not run: {script.seen}"]
    timing = f"({script.seconds:.1f} s)"
    first, *rest = script.seen.split("\n")
    if script.outcome == "unexpected":
        lines = [f"expected: {script.expected}", f"seen:     {first} {timing}", *(f"{'':10}{line}" for line in rest)]
    else:
        prefix = f"{script.does}: " if script.does else ""
        lines = [f"{prefix}{first} {timing}", *rest]
    if script.warm_disagreement:
        lines.append("The warm and cold starts gave different results. The cold start, shown above, decides.")
        lines += f"Warm start (forked after importing torch): {script.warm_disagreement}".splitlines()
    if script.logs:
        lines.append(f"logs: {' '.join(script.logs)}")
    return lines


def case_lines(case: CaseResult, all_commands: bool = False) -> list[ResultLine]:
    """Describe each script of a case. By default, show the command only of the first and of unexpected results."""
    indent = " " * (max((len(script.name) for script in case.scripts), default=0) + 2)
    first_run = next((script for script in case.scripts if script.start), None)
    lines = [ResultLine("", f"--strict: {case.strict_failure}")] if case.strict_failure else []
    for script in case.scripts:
        first, *rest = _script_lines(script)
        lines += [ResultLine(script.name.ljust(len(indent)), first), *(ResultLine(indent, text) for text in rest)]
        has_run = script.outcome not in ("not_run", "error")
        if has_run and (all_commands or script is first_run or script.outcome == "unexpected"):
            lines.append(ResultLine(indent, script.command, is_command=True))
    return lines


def case_text(case: CaseResult) -> str:
    return "\n".join(map(str, case_lines(case)))


def cell_text(case: CaseResult | None) -> str:
    """Return the text for one case on one torch version in the matrix table."""
    if not case:
        return "not run"
    if case.strict_failure:
        return f"{case.verdict.value} (--strict)"
    if case.fixed_upstream_in:
        return "fixed upstream"
    wrong_result = case.verdict is Verdict.REPRODUCED and any(s.returncode == 0 for s in case.scripts[:1])
    return "reproduced (silent)" if wrong_result else case.verdict.value


def matrix_cells(report: AnyReport, order: Sequence[str] = ()) -> dict[str, list[CaseResult | None]]:
    """Return, by case id, the result of the case in each run. The ids in `order` come first."""
    runs = [{case.id: case for case in run.cases} for run in report.runs]
    return {case_id: [run.get(case_id) for run in runs] for case_id in chain(order, *runs)}


def matrix_rows(report: AnyReport, order: Sequence[str] = ()) -> list[list[str]]:
    """Return the matrix table: a header row, and then one row for each case."""
    rows = [[case_id, *map(cell_text, cells)] for case_id, cells in matrix_cells(report, order).items()]
    return [["case", *(run.environment.torch for run in report.runs)], *rows]


def comparison_groups(comparison: VersionComparison) -> dict[str, list[str]]:
    """Return the lines that describe a comparison, by heading. Headings with no lines are left out."""
    groups: dict[str, list[str]] = {heading: [] for heading in CHANGE_HEADINGS.values()}
    for change in comparison.changes:
        groups[CHANGE_HEADINGS[change.kind]].append(f"{change.case}: {one_line(change.seen, 160)}")
    groups["Cases that did not run on both versions"] = [", ".join(comparison.not_compared)]
    if comparison.changes:
        groups["Other differences that may have caused these changes"] = comparison.also_differs
    return {heading: lines for heading, lines in groups.items() if any(lines)}


def comparison_title(comparison: VersionComparison) -> str:
    return f"From torch {comparison.before} to {comparison.after}" + ("" if comparison.changes else ": no change seen")
