"""A diagnosis for people."""

import re
import sys
import textwrap
from collections.abc import Iterator

from ddprepro.catalog.case import Case
from ddprepro.catalog.selection import reference
from ddprepro.cli.wrapping import Styled, screen_width
from ddprepro.diagnose import advice
from ddprepro.diagnose.model import Diagnosis, Match, Note, Quote
from ddprepro.text import name_ranks, one_line

_WIDTH = 100
_COLOURS = {"certain": "bold green", "likely": "bold yellow", "possible": "bold cyan"}


def as_lines(diagnosis: Diagnosis) -> Iterator[Styled]:
    source = None
    for part in _parts(diagnosis):
        if not isinstance(part, Quote):
            yield part
            continue
        if part.source != source:
            source = part.source
            yield f"  in {one_line(source)}", "dim"
        yield f"  line {part.line}: {part.text}", "dim"


def _parts(diagnosis: Diagnosis) -> Iterator[Styled | Quote]:
    found = {finding.case for finding in diagnosis.findings}
    matches = [match for match in diagnosis.matches if match.case.id not in found]
    yield from _findings(diagnosis)
    after_effects = [note for note in diagnosis.notes if note.kind == "after_effect"]
    notes = [note for note in diagnosis.notes if note.kind != "after_effect"]
    undecided = len(matches) > 1 and matches[0].confidence == "possible"
    if not (matches or diagnosis.findings):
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
    if not (matches or diagnosis.findings) and all(note.kind == "unreadable" for note in diagnosis.notes):
        yield "No error was found in it. For a hang or a wrong result, see: ddprepro list --tag hang --tag silent", ""


def _findings(diagnosis: Diagnosis) -> Iterator[Styled]:
    if diagnosis.findings:
        from ddprepro.cli.screens.check import finding_lines  # which would slow every short log

        for finding in diagnosis.findings:
            yield from (("".join(text for text, _ in parts), "") for parts in finding_lines(finding))
            yield f"  More: ddprepro explain {finding.case or finding.rule}", "dim"


def _headline(match: Match) -> Styled:
    return f"{match.case.id} ({match.confidence}): {one_line(match.case.record.title)}", _COLOURS[match.confidence]


def _in_full(match: Match) -> Iterator[Styled | Quote]:
    yield _headline(match)
    yield from _where(match.ranks, match.location, match.copies)
    yield from sorted(match.evidence)
    check, is_a_family = _wrapped(advice.tell_apart(match.case)), advice.has_several_causes(match.case)
    sections = {
        "What the log shows": "\n".join(map(_wrapped, match.facts)),
        "Is it this one?": "" if match.confidence == "certain" or is_a_family else check,
        "Cause": _from_page(advice.cause(match.case)),
        "Tell them apart": check if is_a_family else "",
        "Fix": _from_page(match.case.fix()),
    }
    if isinstance(match.case, Case):
        sections["See it fail, and see the fix work"] = (
            f"  {_command(match)}\n  ddprepro explain {reference(match.case)}"
        )
    else:
        sections["It has no scripts to run. For its whole page"] = f"  {_command(match)}"
    for heading, text in sections.items():
        if text:
            yield f"\n{heading}", "bold"
            yield text, ""


def _candidates(matches: list[Match], already_quoted: list[Quote | None]) -> Iterator[Styled | Quote]:
    for match in matches:
        yield "", ""
        yield _headline(match)
        if match.evidence[0] not in already_quoted:
            yield from _where(match.ranks, match.location, match.copies)
            yield from sorted(match.evidence)
        yield from ((_wrapped(fact), "") for fact in match.facts)
        if check := advice.tell_apart(match.case):
            yield _wrapped(check), ""
        yield f"  {_command(match)}", ""
    yield "\nFor a case's cause and fix: ddprepro explain CASE", ""


def _command(match: Match) -> str:
    conditions = advice.conditions(match.case) if isinstance(match.case, Case) else ""
    return advice.command(match.case) + (f"  # {conditions}" if conditions else "")


def _note_lines(note: Note) -> Iterator[Styled | Quote]:
    yield "\n" + textwrap.fill(note.text, _width(), break_on_hyphens=False, break_long_words=False), ""
    yield from _where([] if note.rank is None else [note.rank], note.location)
    yield from sorted(filter(None, (note.quote, note.support)))
    yield from ((_wrapped(fact), "") for fact in note.facts)


def _where(ranks: list[int], location: str | None, copies: int = 1) -> Iterator[Styled]:
    facts = []
    if ranks:
        facts.append(name_ranks(ranks))
    if copies > 1 and not ranks:
        facts.append(f"on {copies} lines")
    if location:
        facts.append(f"your last frame: {location}")
    if facts:
        yield "  " + "; ".join(facts), ""


def _width() -> int:
    return min(_WIDTH, screen_width(sys.stdout) or _WIDTH)


def _wrapped(text: str, hang: str = "") -> str:
    filled = textwrap.fill(text, _width() - 2, subsequent_indent=hang, break_on_hyphens=False, break_long_words=False)
    return textwrap.indent(filled, "  ")


def _from_page(text: str) -> str:
    """A page's own line breaks suit a log, but would leave a screen ragged."""
    if not screen_width(sys.stdout) or re.search(r"(?m)^(```|[-*|] | {4})", text):
        return textwrap.indent(text, "  ")
    return "\n\n".join("\n".join(map(_item, re.split(r"\n(?=\d+\. )", part))) for part in text.split("\n\n"))


def _item(text: str) -> str:
    """A paragraph, or one item of a numbered list."""
    return _wrapped(" ".join(text.split()), hang="   " if re.match(r"\d+\. ", text) else "")
