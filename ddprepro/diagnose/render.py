"""A diagnosis for people, and as JSON."""

import re
import sys
import textwrap
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ddprepro.catalog.selection import reference
from ddprepro.diagnose import advice
from ddprepro.diagnose.model import Diagnosis, Match, Note, Quote
from ddprepro.report.wrapping import screen_width
from ddprepro.text import one_line

StyledLine = tuple[str, str]

_WIDTH = 100
_COLOURS = {"certain": "bold green", "likely": "bold yellow", "possible": "bold cyan"}


def as_data(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "schema": 1,
        "matches": [_match_data(match) for match in diagnosis.matches],
        "notes": [_note_data(note) for note in diagnosis.notes],
    }


def _match_data(match: Match) -> dict[str, Any]:
    return {
        "case": match.case.id,
        "confidence": match.confidence,
        "evidence": [_quote_data(quote) for quote in match.evidence],
        "title": match.case.record.title,
        "location": match.location,
        "rank": match.rank,
        "ranks": match.ranks,
        "copies": match.copies,
        "cause": advice.section(match.case, "Cause"),
        "fix": advice.fix(match.case),
        "tell_apart": advice.tell_apart(match.case),
        "command": advice.run_command(match.case),
    }


def _note_data(note: Note) -> dict[str, Any]:
    evidence = [_quote_data(note.quote)] if note.quote else []
    return {"kind": note.kind, "text": note.text, "evidence": evidence, "location": note.location, "rank": note.rank}


def _quote_data(quote: Quote) -> dict[str, Any]:
    return {"source": quote.source, "line": quote.line, "text": quote.text}


def as_lines(diagnosis: Diagnosis) -> Iterator[StyledLine]:
    source = None
    for part in _parts(diagnosis):
        if not isinstance(part, Quote):
            yield part
            continue
        if part.source != source:
            source = part.source
            yield f"  in {one_line(source)}", "dim"
        yield f"  line {part.line}: {part.text}", "dim"


def _parts(diagnosis: Diagnosis) -> Iterator[StyledLine | Quote]:
    matches = diagnosis.matches
    after_effects = [note for note in diagnosis.notes if note.kind == "after_effect"]
    notes = [note for note in diagnosis.notes if note.kind != "after_effect"]
    undecided = len(matches) > 1 and matches[0].confidence == "possible"
    if not matches:
        yield "No case matches this log.", "bold"
    elif undecided:
        yield f"The log cannot decide between {len(matches)} cases.", "bold"
    else:
        for number, match in enumerate(matches):
            yield from [("", "")] * bool(number)
            yield from _in_full(match)
    for note in notes:
        yield from _note_lines(note)
    if undecided:
        yield from _candidates(matches, already_quoted=[note.quote for note in notes])
    if after_effects:
        yield "\nAfter-effects, not causes", "bold"
        yield from (note.quote for note in after_effects if note.quote)
    if not matches and not diagnosis.notes:
        yield "It shows no error. For a hang or a wrong result, see: ddprepro list --tag hang --tag silent", ""


def _headline(match: Match) -> StyledLine:
    return f"{match.case.id} ({match.confidence}): {one_line(match.case.record.title)}", _COLOURS[match.confidence]


def _in_full(match: Match) -> Iterator[StyledLine | Quote]:
    yield _headline(match)
    yield from _where(match.ranks, match.location, match.copies)
    yield from sorted(match.evidence)
    sections = {
        "Is it this one?": "" if match.confidence == "certain" else _wrapped(advice.tell_apart(match.case)),
        "Cause": _from_page(advice.section(match.case, "Cause")),
        "Fix": _from_page(advice.fix(match.case)),
        "See it fail, and see the fix work": f"  {_command(match)}\n  ddprepro explain {reference(match.case)}",
    }
    for heading, text in sections.items():
        if text:
            yield f"\n{heading}", "bold"
            yield text, ""


def _candidates(matches: list[Match], already_quoted: list[Quote | None]) -> Iterator[StyledLine | Quote]:
    for match in matches:
        yield "", ""
        yield _headline(match)
        if match.evidence[0] not in already_quoted:
            yield from _where(match.ranks, match.location, match.copies)
            yield from sorted(match.evidence)
        if check := advice.tell_apart(match.case):
            yield _wrapped(check), ""
        yield f"  {_command(match)}", ""
    yield "\nFor a case's cause and fix: ddprepro explain CASE", ""


def _command(match: Match) -> str:
    conditions = advice.conditions(match.case)
    return advice.run_command(match.case) + (f"  # {conditions}" if conditions else "")


def _note_lines(note: Note) -> Iterator[StyledLine | Quote]:
    yield "\n" + textwrap.fill(note.text, _width(), break_on_hyphens=False, break_long_words=False), ""
    yield from _where([] if note.rank is None else [note.rank], note.location)
    if note.quote:
        yield note.quote


def _where(ranks: list[int], location: str | None, copies: int = 1) -> Iterator[StyledLine]:
    facts = []
    if ranks:
        facts.append(f"{'rank' if len(ranks) == 1 else 'ranks'} {_as_ranges(ranks)}")
    if copies > 1 and not ranks:
        facts.append(f"on {copies} lines")
    if location:
        facts.append(f"your last frame: {location}")
    if facts:
        yield "  " + "; ".join(facts), ""


def _as_ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return one_line(", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs), _WIDTH)


def _width() -> int:
    return min(_WIDTH, screen_width(sys.stdout) or _WIDTH)


def _wrapped(text: str) -> str:
    return textwrap.indent(textwrap.fill(text, _width() - 2, break_on_hyphens=False, break_long_words=False), "  ")


def _from_page(text: str) -> str:
    """A page's own line breaks suit a log, but would leave a screen ragged."""
    if not screen_width(sys.stdout) or re.search(r"(?m)^(```|[-*|] | {4})", text):
        return textwrap.indent(text, "  ")
    return "\n\n".join(map(_wrapped, text.split("\n\n")))
