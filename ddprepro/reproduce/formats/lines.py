"""The wording of a result, shared by the terminal, JUnit and Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from ddprepro.reproduce.results.changes import KINDS, Comparison
from ddprepro.reproduce.results.model import AnyReport, CaseResult, ScriptResult, Verdict
from ddprepro.text import one_line


def placement_label(case: CaseResult, with_torch: bool = False) -> str:
    if not case.device:
        return "not run"
    torch = f"torch {case.torch}, " if with_torch else ""
    return f"{torch}{case.device}/{case.backend}" + (" only" if case.cpu_only else "")


def seconds_taken(case: CaseResult) -> float:
    return case.seconds if case.elapsed is None else case.elapsed


@dataclass(frozen=True)
class Line:
    label: str  # the script's name, or as many spaces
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
        lines = [f"{script.does + ': ' if script.does else ''}{first} {timing}", *rest]
    if script.warm_disagreement:
        lines.append("warm and cold disagree. Cold, by the real command, decides and is shown above.")
        lines += f"Warm, in a fork of a process that had imported torch: {script.warm_disagreement}".splitlines()
    if script.logs:
        lines.append(f"logs: {' '.join(script.logs)}")
    return lines


def case_lines(case: CaseResult, all_commands: bool = False) -> list[Line]:
    indent = " " * (max((len(script.name) for script in case.scripts), default=0) + 2)
    first_run = next((script for script in case.scripts if script.start), None)
    lines = [Line("", f"--strict: {case.strict_failure}")] if case.strict_failure else []
    for script in case.scripts:
        first, *rest = _script_lines(script)
        lines += [Line(script.name.ljust(len(indent)), first), *(Line(indent, text) for text in rest)]
        has_run = script.outcome not in ("not_run", "error")
        if has_run and (all_commands or script is first_run or script.outcome == "unexpected"):
            lines.append(Line(indent, script.command, is_command=True))
    return lines


def case_text(case: CaseResult) -> str:
    return "\n".join(map(str, case_lines(case)))


def cell_text(case: CaseResult | None) -> str:
    if not case:
        return "not run"
    if case.strict_failure:
        return f"{case.verdict.value} (--strict)"
    if case.fixed_upstream_in:
        return "fixed upstream"
    wrong_result = case.verdict is Verdict.REPRODUCED and any(s.returncode == 0 for s in case.scripts[:1])
    return "reproduced (silent)" if wrong_result else case.verdict.value


def matrix_cells(report: AnyReport, order: Sequence[str] = ()) -> dict[str, list[CaseResult | None]]:
    """Each case's result in each run."""
    runs = [{case.id: case for case in run.cases} for run in report.runs]
    return {case_id: [run.get(case_id) for run in runs] for case_id in chain(order, *runs)}


def matrix_rows(report: AnyReport, order: Sequence[str] = ()) -> list[list[str]]:
    """A header, then one row for each case."""
    rows = [[case_id, *map(cell_text, cells)] for case_id, cells in matrix_cells(report, order).items()]
    return [["case", *(run.environment.torch for run in report.runs)], *rows]


def comparison_groups(comparison: Comparison) -> dict[str, list[str]]:
    """Lines under each heading that has any."""
    groups = {
        heading: [
            f"{change.case}: {one_line(change.seen, 160)}" for change in comparison.changes if change.kind == kind
        ]
        for kind, heading in KINDS.items()
    }
    groups["Not run on both, and so not compared"] = [", ".join(comparison.not_compared)]
    groups["Besides torch, these differed, and may be a cause"] = comparison.also_differs if comparison.changes else []
    return {heading: lines for heading, lines in groups.items() if any(lines)}


def comparison_title(comparison: Comparison) -> str:
    return f"From torch {comparison.before} to {comparison.after}" + ("" if comparison.changes else ": no change seen")
