"""From a rule's fault to a finding: its case, where only a signature can tell it, and its fix."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ddprepro.catalog.selection import CatalogItem, is_built_in
from ddprepro.check.report import Finding
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, SignatureInput
from ddprepro.check.rules.job_failed import StderrInput
from ddprepro.diagnose import Match, advice, diagnose_text
from ddprepro.text import one_line

_MAX_EXPLAINED = 2  # candidates; a time-out has every hang


def _is_firm(match: Match, rules: Sequence[Rule]) -> bool:
    # A rule names its own cases from better evidence than their text. If it did not, the text must leave no doubt.
    has_a_rule = is_built_in(match.case) and any(match.case.id in rule.cases for rule in rules)
    return match.confidence == "certain" or (match.confidence == "likely" and not has_a_rule)


def _matches(sought: SignatureInput, catalog: Sequence[CatalogItem]) -> list[Match]:
    """By the first text that is recognised, unless the rest hold its reason, as NCCL's own warning does."""
    texts, recorded_exit = sought.texts, sought.recorded_exit if isinstance(sought, StderrInput) else None
    for number, text in enumerate(texts):
        if matches := diagnose_text(text, catalog, recorded_exit).matches:
            if "nccl" in matches[0].case.record.tags:
                return diagnose_text("\n".join(texts[number:]), catalog, recorded_exit).matches or matches
            return matches
    return []


def _remarks(match: Match) -> list[str]:
    """What `diagnose` says beside the fix."""
    doubt = {"certain": "", "likely": "likely, but not certain. ", "possible": f"{match.case.id}: "}[match.confidence]
    has_causes = advice.has_several_causes(match.case)
    causes = [f"cause {one}" for one in advice.numbered_causes(match.case)] if has_causes else []
    check = [doubt + advice.tell_apart(match.case)] if doubt or has_causes else []
    return [*match.facts, *causes, *check]


def _recognised(
    fault: RuleResult, sought: SignatureInput, catalog: Sequence[CatalogItem], rules: Sequence[Rule]
) -> RuleResult:
    matches = _matches(sought, catalog)
    best = next((match for match in matches if _is_firm(match, rules)), None)
    if not best:
        candidates = ", ".join(match.case.id for match in matches)
        verdict = f"it could be: {candidates}" if matches else "this matches no case in the catalog"
        remarks = [remark for match in matches if len(matches) <= _MAX_EXPLAINED for remark in _remarks(match)]
        return replace(fault, evidence=[*fault.evidence, verdict, *remarks, *sought.otherwise])
    # The frames above the report of a signal are those of the process that reports it.
    is_a_death = best.case.record.signature and best.case.record.signature.signals
    location = fault.location or (None if is_a_death else best.location)
    return replace(fault, case=best.case.id, location=location, evidence=fault.evidence + _remarks(best))


def _item_to_a_line(text: str) -> str:
    return "\n".join(one_line(item, 1200) for item in re.split(r"\n(?=\d+\. )", text))


def as_finding(rule: Rule, fault: RuleResult, catalog: Sequence[CatalogItem], rules: Sequence[Rule]) -> Finding:
    if fault.to_recognise:
        fault = _recognised(fault, fault.to_recognise, catalog, rules)
    case = next((known for known in catalog if known.id == fault.case), None)
    fix = case.fix().partition("\n\n")[0] if case else fault.fix or rule.fix
    return Finding(rule.id, fault.case, fault.message, fault.location, fault.evidence, _item_to_a_line(fix))
