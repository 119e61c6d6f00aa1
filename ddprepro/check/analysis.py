"""Applying the rules to a Recording. It reads no clock, no process and none of the job's files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ddprepro.catalog.selection import CatalogItem, reference
from ddprepro.check.first_failure import probe_error, recovered_from
from ddprepro.check.hangs.final_stall import find_final_stall
from ddprepro.check.match_case import as_finding
from ddprepro.check.report import CheckReport, Finding
from ddprepro.check.required_evidence import describe_fault, seen_from_outside, watch_faults
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.check.rules import all_rules
from ddprepro.evidence.rank_states import describe_rank_states
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import ProbeError
from ddprepro.text import one_line


@dataclass(frozen=True)
class _Applied:
    rule: Rule
    found: list[tuple[RuleResult, Finding]] = field(default_factory=list)
    checked: str | None = None
    not_checked: list[str] = field(default_factory=list)


def _apply(rule: Rule, recording: Recording, catalog: Sequence[CatalogItem], rules: Sequence[Rule]) -> _Applied:
    try:
        # What it finds in evidence that is incomplete is no less true.
        found = [(fault, as_finding(rule, fault, catalog, rules)) for fault in rule.find(recording)]
        could_see, reasons = rule.needs.shortfall(recording)
        return _Applied(rule, found, rule.checks + rule.needs.extent(recording) if could_see else None, reasons)
    except Exception as error:  # the other rules may still have the answer
        return _Applied(rule, not_checked=[one_line(f"{rule.id}: the rule failed ({type(error).__name__}: {error})")])


def _is_superseded(rule: Rule, fault: RuleResult, applied: list[_Applied]) -> bool:
    better = (other for one in applied if rule.id in one.rule.supersedes for other, _ in one.found)
    return any(other.subject in (None, fault.subject) and not (other.is_advice or fault.is_advice) for other in better)


def _findings(wanted: list[_Applied], applied: list[_Applied], advice: bool) -> list[Finding]:
    """An ignored rule still supersedes others, or its fault would only come back under a vaguer name."""
    by_cause: dict[object, Finding] = {}
    for one in wanted:
        for fault, finding in one.found:
            is_advice = fault.is_advice or one.rule.kind == "advice"
            if advice == is_advice and not _is_superseded(one.rule, fault, applied):
                # One line has one cause, however many models it affects.
                is_of_a_line = fault.subject and finding.location
                cause = (finding.rule, finding.location, finding.case, finding.fix) if is_of_a_line else id(finding)
                by_cause.setdefault(cause, finding)
    return list(by_cause.values())


def _checked(wanted: list[_Applied]) -> list[str]:
    unmade = {one.rule.checks for one in wanted if not one.checked}
    return list(dict.fromkeys(one.checked for one in wanted if one.checked and one.rule.checks not in unmade))


def _not_checked(wanted: list[_Applied], recording: Recording, rules: Sequence[Rule]) -> list[str]:
    claimed = {topic.value for rule in rules for need in rule.needs.lineage() for topic in need.topics}
    other_faults = [describe_fault(fault) for fault in recording.of(ProbeError) if fault.topic not in claimed]
    reasons = [reason for one in wanted for reason in one.not_checked]
    return list(dict.fromkeys(reasons + other_faults + watch_faults(recording)))


def analyse(
    recording: Recording,
    catalog: Sequence[CatalogItem],
    ignored: Collection[str] = (),
    rules: Sequence[Rule] | None = None,
) -> CheckReport:
    rules = all_rules() if rules is None else rules
    applied = [_apply(rule, recording, catalog, rules) for rule in rules]
    wanted = [one for one in applied if one.rule.id not in ignored]
    findings, advice = _findings(wanted, applied, advice=False), _findings(wanted, applied, advice=True)
    node, named = recording.deciding_node, {finding.case for finding in findings + advice}
    stopped_short = node.ending in ("interrupted", "cut_off", "attached") and not recording.deadlock
    is_shown = any(one.rule.kind == "hang" and not fault.is_advice for one in wanted for fault, _ in one.found)
    checked_outside, gaps_outside = seen_from_outside(recording)
    return CheckReport(
        findings=findings,
        advice=advice,
        checked=checked_outside + _checked(wanted),
        not_checked=list(dict.fromkeys(gaps_outside)) + _not_checked(wanted, recording, rules),
        unchecked_rules=[one.rule.id for one in wanted if one.checked is None],
        ignored=sorted(set(ignored)),
        ending=node.ending,
        returncode=node.returncode,
        recovered_from=recovered_from(recording),
        left_running=[leftover for one in recording.nodes for leftover in one.left_running],
        left_open=[path for one in recording.nodes for path in one.left_open],
        probe_error=probe_error(recording),
        is_complete=not any(one.evidence_lost or one.ending == "cut_off" for one in recording.nodes),
        last_places=describe_rank_states(recording.waits) if stopped_short and not is_shown else [],
        references={known.id: reference(known) for known in catalog if known.id in named},
        is_stuck=bool(find_final_stall(recording)) if recording.is_attached else None,
        hang_rules=tuple(rule.id for rule in rules if rule.kind == "hang"),
        stderr="".join(one.stderr for one in recording.nodes),
    )
