"""Turning a rule's result into a finding, with its case and its fix.

If the rule cannot name the case by itself, the signatures in the catalog are matched against the error's text.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from ddprepro.catalog.selection import CatalogItem, is_built_in
from ddprepro.check.report import Finding
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, SignatureInput
from ddprepro.diagnose import Match, diagnose_text, next_steps_text
from ddprepro.text import one_line

_MAX_EXPLAINED_CANDIDATES = 2  # a timeout makes every hang case a candidate, which is too many to explain


def _is_conclusive(match: Match, rules: Sequence[Rule]) -> bool:
    """Return True if a match is strong enough to name the finding's case.

    Some cases have a rule that detects them from better evidence than text. If that rule did not report the case, only
    a "certain" match is enough.
    """
    has_rule = is_built_in(match.case) and any(match.case.id in rule.cases for rule in rules)
    return match.confidence == "certain" or (match.confidence == "likely" and not has_rule)


def _find_matches(inputs: SignatureInput, catalog: Sequence[CatalogItem]) -> list[Match]:
    """Return the matches of the first text that has any.

    For an NCCL error the remaining texts are read as well, because NCCL's warning in them may give the reason. They are
    also read if a more specific case could replace the match, because that case may need a warning.
    """
    for index, text in enumerate(inputs.texts):
        if matches := diagnose_text(text, catalog, inputs.recorded_exit).matches:
            if "nccl" in matches[0].case.record.tags:
                return diagnose_text("\n".join(inputs.texts[index:]), catalog, inputs.recorded_exit).matches or matches
            specific = {
                item.id
                for item in catalog
                if item.record.signature and matches[0].case.id in item.record.signature.replaces
            }
            later = diagnose_text("\n".join(inputs.texts[index + 1 :]), catalog).matches if specific else []
            return later if later and later[0].case.id in specific else matches
    return []


def _describe_match(match: Match) -> list[str]:
    """Return the lines of evidence for a match: its facts, its possible causes, and how to confirm it."""
    lines = list(match.facts)
    if match.causes:
        causes, _ = next_steps_text.causes_and_fixes(match.case, match.causes, None)
        label = "Cause" if len(causes) == 1 and match.confidence != "possible" else f"Possible cause ({match.case.id})"
        return lines + [f"{label}: {cause}" for cause in causes]
    if has_several_causes := next_steps_text.has_several_causes(match.case):
        lines += [f"Cause {cause}" for cause in next_steps_text.numbered_causes(match.case)]
    if match.confidence != "certain" or has_several_causes:
        prefixes = {"likely": "The case below is likely, but not certain. ", "possible": f"{match.case.id}: "}
        lines.append(prefixes.get(match.confidence, "") + next_steps_text.how_to_confirm(match.case))
    return lines


def _apply_signatures(
    result: RuleResult, inputs: SignatureInput, catalog: Sequence[CatalogItem], rules: Sequence[Rule]
) -> RuleResult:
    """Return the result with the case that the signatures name, or with a list of candidates.

    A match for a signal gives no location. The frames above the report of a signal belong to the reporting process.
    """
    matches = _find_matches(inputs, catalog)
    best = next((match for match in matches if _is_conclusive(match, rules)), None)
    if not best:
        candidates = ", ".join(match.case.id for match in matches)
        lines = [f"Possible causes: {candidates}." if matches else "No case or known error matches this failure."]
        if len(matches) <= _MAX_EXPLAINED_CANDIDATES:
            lines += [line for match in matches for line in _describe_match(match)]
        return replace(result, evidence=[*result.evidence, *lines, *inputs.fallback_evidence])
    is_signal = best.case.record.signature and best.case.record.signature.signals
    location = result.location or (None if is_signal else best.location)
    _, fixes = next_steps_text.causes_and_fixes(best.case, best.causes, None)
    fix = result.fix or (" ".join(fixes) if best.causes else "")
    evidence = result.evidence + _describe_match(best)
    return replace(result, case=best.case.id, location=location, evidence=evidence, fix=fix)


def build_finding(rule: Rule, result: RuleResult, catalog: Sequence[CatalogItem], rules: Sequence[Rule]) -> Finding:
    """Return the finding for a rule's result. If its fix is a numbered list, each item gets its own line."""
    if result.signature_input:
        result = _apply_signatures(result, result.signature_input, catalog, rules)
    case = next((item for item in catalog if item.id == result.case), None)
    fix = result.fix or (case.fix().partition("\n\n")[0] if case else rule.fix)
    fix = "\n".join(one_line(item, 1200) for item in re.split(r"\n(?=\d+\. )", fix))
    suspects = sorted(set(result.suspect_ranks))
    return Finding(rule.id, result.case, result.message, result.location, result.evidence, fix, suspects)
