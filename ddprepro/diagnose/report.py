"""Converting a diagnosis to the data of its JSON report. docs/diagnose.md describes the keys."""

from dataclasses import asdict
from typing import Any

from ddprepro.catalog.signature import JobLauncher
from ddprepro.diagnose import next_steps_text
from ddprepro.diagnose.model import Diagnosis, Match, Note, Quote


def as_json_data(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "schema": 1,
        "ending": diagnosis.ending,
        "runs": diagnosis.runs,
        "matches": [_match_data(match, diagnosis.launcher) for match in diagnosis.matches],
        "notes": [_note_data(note) for note in diagnosis.notes],
        "findings": [asdict(finding) for finding in diagnosis.findings],
    }


def _match_data(match: Match, launcher: JobLauncher | None) -> dict[str, Any]:
    causes, fixes = next_steps_text.causes_and_fixes(match.case, match.causes, launcher)
    return {
        "case": match.case.id,
        "confidence": match.confidence,
        "evidence": [_quote_data(quote) for quote in match.evidence],
        "title": match.case.record.title,
        "location": match.location,
        "rank": match.rank,
        "ranks": match.ranks,
        "copies": match.copies,
        "facts": match.facts,
        "cause": "\n".join(causes) if match.causes else match.case.section("Cause"),
        "fix": "\n".join(fixes)
        if match.causes or next_steps_text.launcher_fix(match.case, launcher)
        else match.case.fix(),
        "tell_apart": next_steps_text.how_to_confirm(match.case),
        "command": next_steps_text.next_command(match.case),
    }


def _note_data(note: Note) -> dict[str, Any]:
    return {
        "kind": note.kind,
        "text": note.text,
        "evidence": [_quote_data(quote) for quote in (note.quote, note.support) if quote],
        "location": note.location,
        "rank": note.rank,
        "facts": note.facts,
    }


def _quote_data(quote: Quote) -> dict[str, Any]:
    return {"source": quote.source, "line": quote.line, "text": quote.text}
