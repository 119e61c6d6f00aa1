"""Formatting the result of `ddprepro diagnose` for the terminal. The answer comes first, and `explain` has the rest."""

import re
import sys
import textwrap
from collections.abc import Iterator

from ddprepro.catalog.case import Case
from ddprepro.catalog.selection import command_line_name
from ddprepro.catalog.signature import JobLauncher
from ddprepro.cli.line_wrapping import Styled, screen_width
from ddprepro.diagnose import next_steps_text
from ddprepro.diagnose.model import Diagnosis, Match, Note, Quote
from ddprepro.text import format_ranks, one_line

_MAX_WIDTH_COLUMNS = 100
_COLOURS = {"certain": "bold green", "likely": "bold yellow", "possible": "bold cyan"}
_NO_FAILURE = {
    "finished": "The job finished, and the log shows no failure.",
    "unknown": "The log shows no failure, and does not show that the job finished.",
}
_NEXT_STEP = {
    "finished": "If the job's result is wrong, run: ddprepro check -- COMMAND",
    "unknown": "If the job wrote its errors to another file, diagnose that file too.\n"
    "If the job hangs, run this with the process id of its launcher: ddprepro attach PID",
}
_REMARKS = ("survived_error", "launches", "earlier_launch", "skipped_repeats", "unreadable")


def diagnosis_lines(diagnosis: Diagnosis) -> Iterator[Styled]:
    """Yield the lines to print, each with its style. A log's name is shown with the first line quoted from it."""
    source = None
    for part in _lines_and_quotes(diagnosis):
        if not isinstance(part, Quote):
            yield part
            continue
        name = "" if part.source == source else f"{one_line(part.source)}, "
        source = part.source
        yield f"  {name}line {part.line}: {part.text}", "dim"


def _lines_and_quotes(diagnosis: Diagnosis) -> Iterator[Styled | Quote]:
    for finding in diagnosis.findings:
        from ddprepro.cli.screens.check import finding_lines  # imported late, so that a short log is diagnosed quickly

        yield from (("".join(text for text, _ in parts), "") for parts in finding_lines(finding))
        yield f"  More: ddprepro explain {finding.case or finding.rule}", "dim"
    shown_cases = {finding.case for finding in diagnosis.findings}
    matches = [match for match in diagnosis.matches if match.case.id not in shown_cases]
    notes = [note for note in diagnosis.notes if note.kind != "after_effect"]
    answer = notes[0] if notes and notes[0].kind not in _REMARKS and not diagnosis.findings else None
    if matches and not (answer and answer.kind in ("timeout", "cut_traceback") and matches[0].confidence == "possible"):
        yield from _match_lines(matches[0], diagnosis.launcher)
        yield from _other_match_lines(matches[0], matches[1:])
    elif answer and (diagnosis.ending == "failed" or not answer.quote):
        yield from _note_lines(notes.pop(0), "bold")
        if matches:
            yield _wrap(f"Possible causes: {', '.join(match.case.id for match in matches)}"), ""
            yield "More: ddprepro explain CAUSE", ""
    elif diagnosis.ending in _NO_FAILURE and not diagnosis.findings:
        yield "The log does not show how the job ended." if answer else _NO_FAILURE[diagnosis.ending], "bold"
        yield from ((_wrap(sentence), "") for sentence in _NEXT_STEP[diagnosis.ending].splitlines())
    if secondary := [note.quote for note in diagnosis.notes if note.kind == "after_effect" and note.quote]:
        yield _wrap(f"Secondary errors, which are results of the failure: {_places(secondary, diagnosis)}"), "dim"
    for note in notes:
        if note.kind == "earlier_launch":
            error = f" Line {note.quote.line}: {note.quote.text}" if note.quote else ""
            yield f"  {one_line(note.text + error, _MAX_WIDTH_COLUMNS - 2)}", "dim"
        else:
            yield "", ""
            yield from _note_lines(note)


def _places(quotes: list[Quote], diagnosis: Diagnosis) -> str:
    """Return the line numbers of some quotes. The files are named only if the answer quotes more than one."""
    others = [*(note.quote for note in diagnosis.notes), *(match.evidence[0] for match in diagnosis.matches)]
    if len({quote.source for quote in others if quote}) > 1:
        return "; ".join(f"{one_line(quote.source)}, line {quote.line}" for quote in sorted(quotes))
    return f"line{'s' if len(quotes) > 1 else ''} {', '.join(str(quote.line) for quote in sorted(quotes))}"


def _match_lines(match: Match, launcher: JobLauncher | None) -> Iterator[Styled | Quote]:
    """Yield a match with its quoted lines, the cause that the log supports, the fix, and the commands to run next."""
    item = match.case
    yield f"{item.id} ({match.confidence}): {one_line(item.record.title)}", _COLOURS[match.confidence]
    yield from _location_lines(match.ranks, match.location, match.copies)
    yield from sorted(match.evidence)
    if match.facts:
        yield _wrap(" ".join(match.facts), indent="  "), ""
    yield from ((line, "") for line in _cause_and_fix(match, launcher))
    yield f"More: ddprepro explain {command_line_name(item)}", ""
    if isinstance(item, Case):
        needs = " and ".join(next_steps_text.run_requirements(item))
        yield f"Reproduce it: {next_steps_text.next_command(item)}" + (f"  # needs {needs}" if needs else ""), ""


def _cause_and_fix(match: Match, launcher: JobLauncher | None) -> Iterator[str]:
    item, numbers, label = match.case, match.causes, "Possible cause" if match.confidence == "possible" else "Cause"
    how_to_confirm = next_steps_text.how_to_confirm(item)
    if next_steps_text.has_several_causes(item) and not numbers:
        usual = item.record.signature.usual_cause if item.record.signature else None
        if not usual:
            yield _wrap(f"The log does not show which of this error's causes applies. {how_to_confirm}", hanging="  ")
            return
        numbers, label = [usual], "Usual cause (the log does not confirm it)"
    causes, fixes = next_steps_text.causes_and_fixes(item, numbers, launcher)
    yield from _labelled(label if len(causes) < 2 else "The cause is one of these", causes)
    if match.confidence != "certain" and not numbers:
        yield from _labelled("To confirm it", [how_to_confirm] if how_to_confirm else [])
    yield from _labelled("Fix", fixes)


def _labelled(label: str, texts: list[str]) -> Iterator[str]:
    """Yield one paragraph after its label, or several as a list. Code and lists inside a paragraph keep their lines."""
    if len(texts) > 1:
        yield f"{label}:"
        yield from (_wrap(f"- {text}", indent="  ", hanging="  ") for text in texts)
    elif texts:
        prose, *block = re.split(r"(?m)^(?=```|[-*|] | {4})", texts[0], maxsplit=1)
        yield _wrap(f"{label}: {' '.join(prose.split())}", hanging="  ")
        yield from (textwrap.indent(text, "  ") for text in block)


def _other_match_lines(first: Match, others: list[Match]) -> Iterator[Styled]:
    for match in others:
        line = match.evidence[0].line_id
        where = "The same line" if line == first.evidence[0].line_id else f"Line {line[1]}"
        title = one_line(match.case.record.title)
        yield _wrap(f"{where} also matches {match.case.id} ({match.confidence}): {title}", hanging="  "), ""


def _note_lines(note: Note, style: str = "") -> Iterator[Styled | Quote]:
    yield _wrap(note.text), style
    yield from _location_lines([] if note.rank is None else [note.rank], note.location)
    yield from sorted(filter(None, (note.quote, note.support)))
    yield from ((_wrap(fact, indent="  "), "") for fact in note.facts)


def _location_lines(ranks: list[int], location: str | None, copies: int = 1) -> Iterator[Styled]:
    parts = []
    if ranks:
        parts.append(format_ranks(ranks))
    elif copies > 1:
        parts.append(f"{copies} lines of the log match")
    if location:
        parts.append(f"last frame in your code: {location}")
    if parts:
        yield "  " + "; ".join(parts), ""


def _wrap(text: str, indent: str = "", hanging: str = "") -> str:
    width = min(_MAX_WIDTH_COLUMNS, screen_width(sys.stdout) or _MAX_WIDTH_COLUMNS) - len(indent)
    wrapped = textwrap.fill(text, width, subsequent_indent=hanging, break_on_hyphens=False, break_long_words=False)
    return textwrap.indent(wrapped, indent)
