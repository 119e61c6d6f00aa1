"""Formatting the result of `ddprepro diagnose` for the terminal."""

import re
import sys
import textwrap
from collections.abc import Iterator

from ddprepro.catalog.case import Case
from ddprepro.catalog.selection import command_line_name
from ddprepro.cli.line_wrapping import Styled, screen_width
from ddprepro.diagnose import next_steps_text
from ddprepro.diagnose.model import Diagnosis, Match, Note, Quote
from ddprepro.text import format_ranks, one_line

_MAX_WIDTH_COLUMNS = 100
_COLOURS = {"certain": "bold green", "likely": "bold yellow", "possible": "bold cyan"}


def diagnosis_lines(diagnosis: Diagnosis) -> Iterator[Styled]:
    """Yield the lines to print, each with its style. A log's name is shown above the first line quoted from it."""
    source = None
    for part in _lines_and_quotes(diagnosis):
        if not isinstance(part, Quote):
            yield part
            continue
        if part.source != source:
            source = part.source
            yield f"  in {one_line(source)}", "dim"
        yield f"  line {part.line}: {part.text}", "dim"


def _lines_and_quotes(diagnosis: Diagnosis) -> Iterator[Styled | Quote]:
    for finding in diagnosis.findings:
        from ddprepro.cli.screens.check import finding_lines  # imported late, so that a short log is diagnosed quickly

        yield from (("".join(text for text, _ in parts), "") for parts in finding_lines(finding))
        yield f"  More: ddprepro explain {finding.case or finding.rule}", "dim"
    shown_cases = {finding.case for finding in diagnosis.findings}
    matches = [match for match in diagnosis.matches if match.case.id not in shown_cases]
    notes = [note for note in diagnosis.notes if note.kind != "after_effect"]
    is_undecided = len(matches) > 1 and matches[0].confidence == "possible"
    if not (matches or diagnosis.findings):
        yield "No case or known error matches this log.", "bold"
    elif is_undecided:
        yield f"This log fits {len(matches)} possible causes, but it does not show which one is the root cause.", "bold"
    else:
        for index, match in enumerate(matches):
            if index > 0:
                yield "", ""
            yield from _match_lines(match)
    for note in notes:
        yield from _note_lines(note)
    if is_undecided:
        yield from _candidate_lines(matches, already_quoted=[note.quote for note in notes])
    if secondary_errors := [note.quote for note in diagnosis.notes if note.kind == "after_effect" and note.quote]:
        yield "\nSecondary errors (results of the failure, not its cause)", "bold"
        yield from secondary_errors
    if not (matches or diagnosis.findings) and all(note.kind == "unreadable" for note in diagnosis.notes):
        yield "ddprepro found no error in the log.", ""
        yield "If the job hangs or gives a wrong result, see: ddprepro list --tag hang --tag silent", ""


def _headline(match: Match) -> Styled:
    return f"{match.case.id} ({match.confidence}): {one_line(match.case.record.title)}", _COLOURS[match.confidence]


def _match_lines(match: Match) -> Iterator[Styled | Quote]:
    """Yield a match in full: the quoted lines, the cause, the fix, and the commands to run next."""
    yield _headline(match)
    yield from _location_lines(match.ranks, match.location, match.copies)
    yield from sorted(match.evidence)
    how_to_confirm = _wrap(next_steps_text.how_to_confirm(match.case))
    has_several_causes = next_steps_text.has_several_causes(match.case)
    sections = {
        "What the log shows": "\n".join(map(_wrap, match.facts)),
        "How to confirm this cause": "" if match.confidence == "certain" or has_several_causes else how_to_confirm,
        "Cause": _format_markdown(match.case.section("Cause")),
        "How to tell the causes apart": how_to_confirm if has_several_causes else "",
        "Fix": _format_markdown(match.case.fix()),
    }
    if isinstance(match.case, Case):
        explain = f"  ddprepro explain {command_line_name(match.case)}"
        sections["Reproduce the failure, and read more"] = f"{_command(match)}\n{explain}"
    else:
        sections["Read more"] = _command(match)
    for heading, text in sections.items():
        if text:
            yield f"\n{heading}", "bold"
            yield text, ""


def _candidate_lines(matches: list[Match], already_quoted: list[Quote | None]) -> Iterator[Styled | Quote]:
    """Yield a short description of each possible cause, with the way to confirm it."""
    for match in matches:
        yield "", ""
        yield _headline(match)
        if match.evidence[0] not in already_quoted:
            yield from _location_lines(match.ranks, match.location, match.copies)
            yield from sorted(match.evidence)
        yield from ((_wrap(text), "") for text in [*match.facts, next_steps_text.how_to_confirm(match.case)] if text)
        yield _command(match), ""
    yield "\nTo read the cause and the fix of one of these, run: ddprepro explain CASE", ""


def _command(match: Match) -> str:
    command = f"  {next_steps_text.next_command(match.case)}"
    requirements = next_steps_text.run_requirements(match.case) if isinstance(match.case, Case) else []
    return f"{command}  # needs {' and '.join(requirements)}" if requirements else command


def _note_lines(note: Note) -> Iterator[Styled | Quote]:
    yield "\n" + _wrap(note.text, indent=""), ""
    yield from _location_lines([] if note.rank is None else [note.rank], note.location)
    yield from sorted(filter(None, (note.quote, note.support)))
    yield from ((_wrap(fact), "") for fact in note.facts)


def _location_lines(ranks: list[int], location: str | None, copies: int = 1) -> Iterator[Styled]:
    parts = []
    if ranks:
        parts.append(format_ranks(ranks))
    elif copies > 1:
        parts.append(f"found on {copies} lines")
    if location:
        parts.append(f"last frame in your code: {location}")
    if parts:
        yield "  " + "; ".join(parts), ""


def _wrap(text: str, indent: str = "  ", hanging_indent: str = "") -> str:
    width = min(_MAX_WIDTH_COLUMNS, screen_width(sys.stdout) or _MAX_WIDTH_COLUMNS) - len(indent)
    wrapped = textwrap.fill(
        text, width, subsequent_indent=hanging_indent, break_on_hyphens=False, break_long_words=False
    )
    return textwrap.indent(wrapped, indent)


def _format_markdown(text: str) -> str:
    """Indent a section of a page. On a terminal, wrap it again, unless it contains code, bullets or a table."""
    if not screen_width(sys.stdout) or re.search(r"(?m)^(```|[-*|] | {4})", text):
        return textwrap.indent(text, "  ")
    return "\n\n".join("\n".join(map(_rewrap, re.split(r"\n(?=\d+\. )", part))) for part in text.split("\n\n"))


def _rewrap(text: str) -> str:
    """Wrap a paragraph, or one item of a numbered list, to the width of the terminal."""
    return _wrap(" ".join(text.split()), hanging_indent="   " if re.match(r"\d+\. ", text) else "")
