"""Checking a signature against the logs that come with it."""

from collections.abc import Sequence
from pathlib import Path

from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.phrases import confidence_in
from ddprepro.catalog.selection import BUILT_IN, CatalogItem, all_cases, all_catalog_items, all_entries
from ddprepro.diagnose import Diagnosis, diagnose_text
from ddprepro.errors import UsageError


def names_first(diagnosis: Diagnosis, case: CatalogItem) -> bool:
    """Whether the case leads the answer, alone or among candidates that rest on the same line."""
    leaders = [match for match in diagnosis.matches if match.evidence[0] == diagnosis.matches[0].evidence[0]]
    return any(match.case.id == case.id and match.confidence == leaders[0].confidence for match in leaders)


def _symptom_problems(entry: KnownError) -> list[str]:
    """An after-effect is never an answer, so it only has to be recognised."""
    signature, problems = entry.record.signature, []
    for number, log in enumerate(signature.must_match, 1):
        if not confidence_in(signature, [log], log):
            problems.append(f"{entry.id}: signature.must_match[{number}] matches nothing")
    for number, log in enumerate(signature.must_not_match, 1):
        if confidence_in(signature, [log], log):
            problems.append(f"{entry.id}: signature.must_not_match[{number}] matches")
    return problems


def sample_problems(case: CatalogItem, cases: Sequence[CatalogItem]) -> list[str]:
    signature = case.record.signature
    if not signature:
        return []
    if isinstance(case, KnownError) and case.record.kind != "cause":
        return _symptom_problems(case)
    problems = []
    for number, log in enumerate(signature.must_match, 1):
        diagnosis = diagnose_text(log, cases)
        if not names_first(diagnosis, case):
            answer = f"names {diagnosis.matches[0].case.id} first" if diagnosis.matches else "matches nothing"
            problems.append(f"{case.id}: signature.must_match[{number}] {answer}")
    for number, log in enumerate(signature.must_not_match, 1):
        for match in diagnose_text(log, cases).matches:
            if match.case.id == case.id:
                problems.append(f"{case.id}: signature.must_not_match[{number}] matches: {match.evidence[0].text}")
    return problems


def check_signatures(cases_dir: Path | None) -> tuple[int, list[str]]:
    """How many the folder has, or the catalog with None, and their problems."""
    folder = cases_dir or BUILT_IN  # named, so that its phrases are checked as a user's are
    own: list[CatalogItem] = [*all_cases(folder), *all_entries(folder)]
    signed, catalog = [known for known in own if known.record.signature], all_catalog_items(cases_dir)
    if not signed:
        raise UsageError("none of these cases has a [signature] table")
    return len(signed), [problem for known in signed for problem in sample_problems(known, catalog)]
