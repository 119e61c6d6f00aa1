"""Renders a run report as Markdown. Text from scripts and case.toml files is escaped."""

import re
from collections.abc import Iterator, Sequence

from ddprepro.reproduce.formats import result_text
from ddprepro.reproduce.results.model import AnyReport, CaseResult, RunReport, Verdict
from ddprepro.reproduce.results.version_changes import compare_versions
from ddprepro.text import one_line, printable


def escape_markdown(text: str) -> str:
    """Return text as one line with Markdown syntax escaped. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])", lambda mark: "\\" + mark[0], one_line(text, 1000))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table whose header is the first row. The cells must already be escaped."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def _case_section(case: CaseResult, suffix: str = "") -> str:
    body = printable(result_text.case_text(case))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", body)), default=0))
    return f"### {escape_markdown(case.id + suffix)}: {case.verdict.value}\n\n{fence}text\n{body}\n{fence}"


def _run_summary(run: RunReport) -> str:
    error = f". Error: {run.error}" if run.error else ""
    return escape_markdown(f"{run.describe_environments()}: {run.summary()}{error}")


def matrix_sections(report: AnyReport, order: Sequence[str] = ()) -> list[str]:
    """Return the Markdown blocks of a matrix: its table, environments, skipped cells and failures."""
    rows = [[escape_markdown(cell) for cell in row] for row in result_text.matrix_rows(report, order)]
    sections = [table(rows), "## Environments", "\n".join(f"- {_run_summary(run)}" for run in report.runs)]
    cells = [(run.environment.torch, case) for run in report.runs for case in run.cases]
    notes = {
        f"- {escape_markdown(case.id)}, {case.verdict.value}: {escape_markdown(case.reason)}"
        for _, case in cells
        if case.verdict in (Verdict.SKIPPED, Verdict.UNAFFECTED)
    }
    if notes:
        sections += ["## Skipped and unaffected cells", "\n".join(sorted(notes))]
    return sections + [_case_section(case, f" on torch {torch}") for torch, case in cells if case.failed]


def _comparison_sections(report: AnyReport) -> Iterator[str]:
    for comparison in compare_versions(report):
        yield f"## {escape_markdown(result_text.comparison_title(comparison))}"
        for heading, lines in result_text.comparison_groups(comparison).items():
            yield f"{heading}:\n\n" + "\n".join(f"- {escape_markdown(line)}" for line in lines)


def render(report: AnyReport) -> str:
    if isinstance(report, RunReport):
        rows = [["case", "verdict", "reason", "ran on", "seconds"]]
        for case in report.cases:
            verdict = f"**{case.verdict.value}**" if case.failed else case.verdict.value
            reason = case.reason + (f"; --strict: {case.strict_failure}" if case.strict_failure else "")
            placement = result_text.placement_label(case, with_torch=bool(report.environments))
            seconds = f"{result_text.seconds_taken(case):.1f}"
            rows.append([escape_markdown(case.id), verdict, *map(escape_markdown, (reason, placement)), seconds])
        sections = [_run_summary(report), table(rows), *map(_case_section, report.cases)]
    else:
        sections = [*matrix_sections(report), *_comparison_sections(report)]
    return "\n\n".join(["# ddprepro", *sections]) + "\n"
