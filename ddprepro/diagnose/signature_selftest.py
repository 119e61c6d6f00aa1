"""Testing each signature on the example logs in its `must_match` and `must_not_match` keys, for --check-signatures."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ddprepro.catalog.evaluate_signature import match_exception
from ddprepro.catalog.known_error import KnownError
from ddprepro.catalog.selection import BUILT_IN_CATALOG, CatalogItem, all_catalog_items, load_folder
from ddprepro.catalog.signature import Signature
from ddprepro.diagnose import Match, diagnose_text
from ddprepro.diagnose.next_steps_text import numbered_causes
from ddprepro.errors import UsageError


def _is_top_match(item: CatalogItem, matches: list[Match]) -> bool:
    """Return True if the item is the first match, or is tied with it: the same line and the same confidence."""
    same_line = [match for match in matches if match.evidence[0] == matches[0].evidence[0]]
    return any(match.case.id == item.id and match.confidence == matches[0].confidence for match in same_line)


def example_log_problems(item: CatalogItem, catalog: Sequence[CatalogItem]) -> list[str]:
    """Return a line for each of the item's example logs that gets the wrong diagnosis.

    A secondary error, a wrapper or a timeout is never reported as a match, so its signature is tested on its own.
    """
    signature = item.record.signature
    if not signature:
        return []
    is_symptom = isinstance(item, KnownError) and item.record.kind != "cause"
    problems = []
    for number, log in enumerate(signature.must_match, 1):
        matches = [] if is_symptom else diagnose_text(log, catalog).matches
        if not (match_exception(signature, [log], log) if is_symptom else _is_top_match(item, matches)):
            result = f"matches {matches[0].case.id} first" if matches else "matches nothing"
            problems.append(f"{item.id}: the log in signature.must_match[{number}] {result}")
    for number, log in enumerate(signature.must_not_match, 1):
        problem = f"{item.id}: the log in signature.must_not_match[{number}] matches this signature"
        if not is_symptom:
            matches = diagnose_text(log, catalog).matches
            problems += [f"{problem}: {match.evidence[0].text}" for match in matches if match.case.id == item.id]
        elif match_exception(signature, [log], log):
            problems.append(problem)
    return problems + list(_cause_problems(item, signature, catalog))


def _cause_problems(item: CatalogItem, signature: Signature, catalog: Sequence[CatalogItem]) -> Iterator[str]:
    """Yield a line for each cause that the page does not list, and for each example log that gets other causes."""
    numbers = {number for evidence in signature.causes for number in evidence.numbers} | {signature.usual_cause or 0}
    if max(numbers) > len(numbered_causes(item)):
        yield f"{item.id}: the signature refers to cause {max(numbers)}, which is not on the page"
    for number, evidence in enumerate(signature.causes, 1):
        for log in evidence.must_match:
            causes = [match.causes for match in diagnose_text(log, catalog).matches if match.case.id == item.id]
            if causes != [evidence.numbers]:
                result = f"shows the causes {causes[0]}" if causes else "does not match this signature"
                yield f"{item.id}: a log in signature.causes[{number}].must_match {result}"


def check_signatures(cases_dir: Path | None) -> tuple[int, list[str]]:
    """Return the number of signatures in a folder, or in the built-in catalog, and the problems with them.

    The built-in catalog is loaded by its path, so that it is validated as fully as a user's folder is.
    """
    items = [item for item in load_folder(cases_dir or BUILT_IN_CATALOG) if item.record.signature]
    catalog = all_catalog_items(cases_dir)
    if not items:
        raise UsageError("none of these cases has a [signature] table, so there is nothing to check")
    return len(items), [problem for item in items for problem in example_log_problems(item, catalog)]
