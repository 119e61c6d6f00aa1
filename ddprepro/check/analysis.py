"""Applies the rules to a recording and builds the report. It reads no clock, no process and none of the job's files."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ddprepro.catalog.selection import CatalogItem, command_line_name
from ddprepro.check.compare_command import compare_command
from ddprepro.check.first_failure import probe_error, recovered_from
from ddprepro.check.hangs.final_stall import find_final_stall
from ddprepro.check.job_details import job_details
from ddprepro.check.report import CheckReport, CheckStatus, Finding, TableRow
from ddprepro.check.required_evidence import coverage_without_probe, describe_probe_errors, describe_snapshot_errors
from ddprepro.check.result_to_finding import build_finding
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.check.rules import all_rules
from ddprepro.evidence.rank_states import describe_rank_states
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import ProbeError
from ddprepro.text import one_line


@dataclass(frozen=True)
class _RuleRun:
    """The outcome of applying one rule to a recording."""

    rule: Rule
    results: list[tuple[RuleResult, Finding]]
    has_evidence: bool  # True if the recording has enough data to show the problem that the rule looks for
    reasons: list[str]  # what was not checked; if `has_evidence` is False, the last reason says why
    coverage: str = ""  # how much was checked, such as "at 8 steps"


def _run_rule(rule: Rule, recording: Recording, catalog: Sequence[CatalogItem], rules: Sequence[Rule]) -> _RuleRun:
    """Apply the rule even if its evidence is incomplete, because a problem that it finds there is still real."""
    try:
        results = [(result, build_finding(rule, result, catalog, rules)) for result in rule.find(recording)]
        has_evidence, reasons = rule.needs.evaluate(recording)
        return _RuleRun(rule, results, has_evidence, reasons, rule.needs.coverage(recording) if has_evidence else "")
    except Exception as error:  # the other rules may still find the problem
        return _RuleRun(rule, [], False, [one_line(f"The rule {rule.id} crashed: {type(error).__name__}: {error}")])


def _reporting_rule(rule: Rule, result: RuleResult, runs: list[_RuleRun]) -> Rule:
    """Return the most specific rule that explains a result. That is `rule` itself, unless another supersedes it.

    An ignored rule still supersedes others. Otherwise its finding would come back under a more general rule.
    """
    for run in runs:
        if rule.id in run.rule.supersedes and not result.is_advice:
            for other, _ in run.results:
                if other.subject in (None, result.subject) and not other.is_advice:
                    return _reporting_rule(run.rule, other, runs)
    return rule


def _status_of(rule: Rule, result: RuleResult) -> CheckStatus:
    return "advice" if result.is_advice or rule.kind == "advice" else "failed"


def _findings(enabled: list[_RuleRun], runs: list[_RuleRun], status: CheckStatus) -> list[tuple[RuleResult, Finding]]:
    """Return the findings or the advice. A line of code is reported once, even if it affects several models."""
    by_cause: dict[object, tuple[RuleResult, Finding]] = {}
    for run in enabled:
        for result, finding in run.results:
            if _status_of(run.rule, result) == status and _reporting_rule(run.rule, result, runs) is run.rule:
                cause = finding.rule, finding.location, finding.case, finding.fix
                by_cause.setdefault(cause if result.subject and finding.location else id(finding), (result, finding))
    return list(by_cause.values())


def _checks_that_ran(enabled: list[_RuleRun]) -> dict[str, str]:
    """Map the label of each check whose rules all had their evidence to that label with its coverage."""
    incomplete = {run.rule.checks for run in enabled if not run.has_evidence}
    coverage = {run.rule.checks: run.coverage for run in enabled if run.rule.checks not in {"", *incomplete}}
    return {label: f"{label} ({text})" if text else label for label, text in coverage.items()}


def _reasons_not_checked(enabled: list[_RuleRun], recording: Recording, rules: Sequence[Rule]) -> list[str]:
    """Return the rules' reasons, and then the errors of ddprepro that affect no rule's evidence."""
    needed = {topic.value for rule in rules for need in rule.needs.with_prerequisites() for topic in need.topics}
    errors = describe_probe_errors(recording, {error.topic for error in recording.events_of(ProbeError)} - needed)
    return [reason for run in enabled for reason in run.reasons] + errors + describe_snapshot_errors(recording)


def _with_implied_hangs(runs: list[_RuleRun], recording: Recording) -> dict[str, list[RuleResult]]:
    """Return the results of each rule by its id. A proved deadlock also fails the more general rules about hangs."""
    results = {run.rule.id: [result for result, _ in run.results] for run in runs}
    hang = RuleResult("The job is in a deadlock.", None)
    for run in runs:
        if recording.deadlock and run.rule.kind == "hang" and _reporting_rule(run.rule, hang, runs) is not run.rule:
            results[run.rule.id].append(hang)
    return results


def _table(
    runs: list[_RuleRun], recording: Recording, ignored: Collection[str], ran: dict[str, str], reasons: list[str]
) -> list[TableRow]:
    """Group the checks by their status and its explanation. A check passes only if none of its rules has a result."""
    results = _with_implied_hangs(runs, recording)
    with_results = {run.rule.checks for run in runs if results[run.rule.id]}
    passed = {label: text for label, text in ran.items() if label not in with_results}
    rows: dict[tuple[CheckStatus, str], list[str]] = defaultdict(list)
    ignored_row: tuple[CheckStatus, str] = "ignored", f"--ignore {', '.join(sorted(set(ignored)))}"
    for run in runs:
        label = run.rule.checks
        if run.rule.id in ignored:
            rows[ignored_row].append("" if label in passed else label)
            continue
        for result in results[run.rule.id]:
            rule = _reporting_rule(run.rule, result, runs)
            rows[ignored_row if rule.id in ignored else (_status_of(rule, result), f"see {rule.id}")].append(label)
        if label in passed:
            rows["passed", ""].append(passed[label])
        elif label and label not in with_results and not run.has_evidence:
            rows["not checked", run.reasons[-1]].append(label)
    rows.update({("limitation", reason): [] for reason in reasons if ("not checked", reason) not in rows})
    return [TableRow(*key, list(dict.fromkeys(filter(None, labels)))) for key, labels in rows.items()]


def _is_stuck(recording: Recording) -> bool | None:
    """Return None if no node saw progress, but one could not tell."""
    if find_final_stall(recording):
        return True
    return None if all(node.stalls or node.undecided_ranks for node in recording.nodes) else False


def analyse(
    recording: Recording,
    catalog: Sequence[CatalogItem],
    ignored: Collection[str] = (),
    rules: Sequence[Rule] | None = None,
) -> CheckReport:
    """Apply the rules (by default, all of them) to a recording. `ignored` has the ids of the rules to silence."""
    rules = all_rules() if rules is None else rules
    runs = [_run_rule(rule, recording, catalog, rules) for rule in rules if rule.needs.applies(recording)]
    enabled = [run for run in runs if run.rule.id not in ignored]
    failed, advised = (_findings(enabled, runs, status) for status in ("failed", "advice"))
    findings, advice = ([finding for _, finding in reported] for reported in (failed, advised))
    named_cases = {finding.case for finding in findings + advice}
    node = recording.deciding_node
    is_unfinished = node.ending in ("interrupted", "cut_off", "attached") and not recording.deadlock
    has_hang = any(run.rule.kind == "hang" and not result.is_advice for run in enabled for result, _ in run.results)
    checked, reasons = coverage_without_probe(recording)
    reasons = list(dict.fromkeys(reasons + _reasons_not_checked(enabled, recording, [run.rule for run in runs])))
    ran = _checks_that_ran(enabled)
    return CheckReport(
        findings=findings,
        advice=advice,
        checked=[*checked, *ran.values()],
        not_checked=reasons,
        unchecked_rules=[run.rule.id for run in enabled if not run.has_evidence],
        ignored=sorted(set(ignored)),
        ending=node.ending,
        returncode=node.returncode,
        recovered_from=recovered_from(recording),
        left_running=[process for node in recording.nodes for process in node.left_running],
        left_open=[path for node in recording.nodes for path in node.left_open],
        table=_table(runs, recording, ignored, ran, reasons),
        probe_error=probe_error(recording),
        is_complete=not any(node.evidence_lost or node.ending == "cut_off" for node in recording.nodes),
        last_places=describe_rank_states(recording.rank_states) if is_unfinished and not has_hang else [],
        references={
            item.id: command_line_name(item) for item in (catalog if named_cases else ()) if item.id in named_cases
        },
        is_stuck=_is_stuck(recording) if recording.is_attached else None,
        hang_rules=tuple(rule.id for rule in rules if rule.kind == "hang"),
        compare_command=compare_command(recording),
        stderr="".join(node.stderr for node in recording.nodes),
        details=job_details(recording, failed + advised),
    )
