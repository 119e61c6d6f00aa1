"""Computes the outcome of each script from its evidence, and the verdict of a case from those outcomes."""

import math
from dataclasses import dataclass, replace

from packaging.version import Version

from ddprepro.catalog import versions
from ddprepro.catalog.case import Case
from ddprepro.catalog.case_toml_schema import Expectation, ExpectError, ExpectExit, ExpectFinding
from ddprepro.catalog.selection import command_line_name
from ddprepro.evidence.failure_order import sorted_failures
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.launch.placement import MissingRequirement
from ddprepro.reproduce.results.model import CaseResult, ExceptionInfo, Outcome, RankLocation, ScriptResult, Verdict
from ddprepro.reproduce.script_evidence import ScriptEvidence
from ddprepro.reproduce.verdicts import expectations


@dataclass(frozen=True)
class JudgedScript:
    """The result of one script, and the verdict that this result implies for its case."""

    result: ScriptResult
    verdict: Verdict | None  # None if this script has no effect on the verdict
    reason: str = ""
    missing: MissingRequirement | None = None
    reason_suffix: str = ""  # appended to the reason of the case
    fixed_upstream_in: str | None = None


def accepted_behaviours(plan: LaunchPlan) -> dict[str, Expectation | None]:
    """Return the behaviours that are accepted from a script, by torch version. None stands for a success.

    There is normally one. A pre-release of the version at which the case's behaviour changes may behave like that
    version or like the one before it.
    """
    torch, python, backend = plan.interpreter.torch, plan.interpreter.python, plan.placement.backend
    if not plan.script.is_broken:
        return {torch: None}
    expected = versions.expectation_for(plan.case.record, torch, python, backend)
    if versions.is_prerelease(torch):
        before = versions.release_before(versions.release_of(torch))
        earlier = versions.expectation_for(plan.case.record, before, python, backend)
        if earlier != expected:
            return {str(versions.release_of(torch)): expected, before: earlier}
    return {torch: expected}


def _new_result(plan: LaunchPlan, outcome: Outcome, seen: str) -> ScriptResult:
    script = plan.script
    return ScriptResult(name=script.name, does=script.does, outcome=outcome, seen=seen, command=plan.shell_command())


def skipped_result(plan: LaunchPlan, missing: MissingRequirement) -> JudgedScript:
    """Return the result of a script that is skipped because a requirement is missing."""
    verdict = Verdict.SKIPPED if plan.script.is_essential else None
    return JudgedScript(_new_result(plan, "not_run", missing.reason), verdict, missing.reason, missing)


def error_result(plan: LaunchPlan, problem: str) -> JudgedScript:
    """Return the result of a script that ddprepro failed to run or to judge."""
    reason = f"could not run {plan.script.name}: {problem}"
    return JudgedScript(_new_result(plan, "error", problem), Verdict.ERROR, reason)


def judge_script(plan: LaunchPlan, evidence: ScriptEvidence) -> JudgedScript:
    """Judge a script against each behaviour that is accepted from it, and prefer one that it matches."""
    results = {
        torch: _judge_against(plan, torch, expected, evidence) for torch, expected in accepted_behaviours(plan).items()
    }
    torch, judged = min(results.items(), key=lambda item: item[1].result.outcome == "unexpected")
    if len(results) > 1 and judged.result.outcome != "unexpected":
        return replace(judged, reason_suffix=f" (this pre-release behaves like torch {torch})")
    return judged


def _judge_against(
    plan: LaunchPlan, torch: str, expected: Expectation | None, evidence: ScriptEvidence
) -> JudgedScript:
    """Judge a script against one expectation, which is that of the given torch version."""
    case = plan.case
    world_size = plan.placement.world_size
    crashed = expectations.describe_crash(evidence) is not None
    problem = expectations.describe_failure(case, world_size, evidence)
    seen = problem or expectations.describe_success(case, world_size, evidence)
    outcome: Outcome = "unexpected"
    verdict: Verdict | None
    fixed_in = None
    cause = next(iter(sorted_failures(evidence.processes)), None)

    if not plan.script.is_broken:
        outcome = "unexpected" if problem else "succeeded"
        verdict = Verdict.FIX_FAILED if problem else None
        reason = f"{plan.script.name} did not succeed"
    elif expected and expectations.is_met(expected, case, world_size, evidence):
        outcome = "failed_as_declared"
        verdict, reason = Verdict.REPRODUCED, "the broken script failed as expected"
        if isinstance(expected, ExpectError | ExpectExit):
            cause = expectations.declared_failure(expected, evidence)
            seen = cause.describe() if cause and cause.raised else seen
        elif isinstance(expected, ExpectFinding):
            seen = expectations.describe_finding(evidence) or seen
    elif expected and not crashed and not expectations.describe_bad_measurement(case, evidence):
        verdict, reason = Verdict.NOT_REPRODUCED, "the broken script did not fail"
    elif not expected and not problem:
        fixed_in = versions.upstream_fix_version(case.record, torch, plan.interpreter.python, plan.placement.backend)
        outcome = "succeeded"
        verdict, reason = Verdict.UNAFFECTED, _unaffected_reason(case, fixed_in)
    elif not expected and any(expectations.is_met(other, case, world_size, evidence) for other in case.record.expect):
        verdict = Verdict.REGRESSED
        reason = f"the broken script showed a failure that is expected only on {versions.declared_ranges(case.record)}"
    else:
        verdict, reason = Verdict.WRONG_FAILURE, "the broken script failed in an unexpected way"

    result = _new_result(plan, outcome, seen)
    result.expected = expectations.describe_expectation(expected)
    result.behaviour = expectations.classify_behaviour(case, world_size, evidence)
    result.form = expectations.behaviour_key(case, world_size, evidence)
    result.seconds = round(evidence.seconds, 3)
    result.start = "warm" if evidence.warm else "cold"
    result.returncode = evidence.returncode
    result.backend = next((process.backend for process in evidence.processes if process.backend), None)
    result.waits = [
        RankLocation(rank=state.rank, call=state.call, location=state.frame.location, source=state.frame.source)
        for state in evidence.waits
    ]
    for measure in case.measures:
        if (value := expectations.decisive_measurement(measure, evidence)) is not None:
            result.measurements[measure.measure] = value if math.isfinite(value) else str(value)
    if cause and cause.raised:
        result.exception = ExceptionInfo(
            type=cause.raised.type,
            message=cause.raised.message,
            role=cause.process.role,
            rank=cause.process.rank,
            location=cause.location,
        )
    if outcome == "unexpected":
        result.stderr_tail = evidence.output.stderr_tail
    return JudgedScript(result, verdict, reason, fixed_upstream_in=str(fixed_in) if fixed_in else None)


def _unaffected_reason(case: Case, fixed_in: Version | None) -> str:
    if not fixed_in:
        return f"the failure occurs only on {versions.declared_ranges(case.record)}"
    command = f"ddprepro run {command_line_name(case)} --torch {versions.release_before(fixed_in)}"
    return f"fixed upstream in {fixed_in}; to see the failure: {command}"


def _compare_measurements(broken: ScriptResult, fixed: ScriptResult) -> str:
    def rounded(value: float | str) -> str:
        return value if isinstance(value, str) else f"{value:.3g}"

    return "; ".join(
        f"{name} = {rounded(value)} in the broken script and {rounded(fixed.measurements[name])} in the fix"
        for name, value in broken.measurements.items()
        if name in fixed.measurements
    )


def judge_case(plan: LaunchPlan, scripts: list[JudgedScript], strict: bool) -> CaseResult:
    """Combine the results of a case's scripts, of which the most severe decides. `plan` is the broken script's."""
    by_severity = [Verdict.ERROR, Verdict.WRONG_FAILURE, Verdict.REGRESSED, Verdict.NOT_REPRODUCED, Verdict.FIX_FAILED]
    by_severity += [Verdict.SKIPPED, Verdict.UNAFFECTED, Verdict.REPRODUCED]
    verdict, decisive = next((worst, script) for worst in by_severity for script in scripts if script.verdict is worst)
    results = [script.result for script in scripts]
    reason = decisive.reason
    if plan.case.recommended_fix and verdict is Verdict.REPRODUCED:
        reason = _compare_measurements(results[0], results[1]) or reason
    elif verdict is Verdict.REPRODUCED:
        reason += "; the case has no fix yet, so no fix was checked"
    if verdict is Verdict.SKIPPED and scripts[0].verdict is Verdict.REPRODUCED:
        reason = f"{scripts[0].reason}, but {decisive.result.name} was not run: it {reason}"
    return CaseResult(
        id=plan.case.id,
        title=plan.case.record.title,
        verdict=verdict,
        reason=reason + decisive.reason_suffix,
        fixed_upstream_in=decisive.fixed_upstream_in,
        seconds=round(sum(result.seconds for result in results), 3),
        torch=plan.interpreter.torch,
        python=plan.interpreter.python,
        device=plan.placement.device,
        backend=next((result.backend for result in results if result.backend), plan.placement.backend),
        cpu_only=plan.case.record.device == "cpu",
        strict_failure=_strict_failure(plan, scripts) if strict else None,
        scripts=results,
    )


def _strict_failure(plan: LaunchPlan, scripts: list[JudgedScript]) -> str | None:
    """Return the reason why --strict fails a case, or None if it does not."""
    for script in scripts:
        if script.verdict is Verdict.SKIPPED and script.missing and script.missing.fails_strict:
            return f"skipped because it {script.reason}"
    ran = any(script.result.outcome != "not_run" for script in scripts)
    gpus = len(plan.interpreter.gpus) if plan.placement.gpus else 0
    ranks = plan.placement.local_ranks
    if ran and plan.case.record.device == "any" and gpus < ranks and not plan.interpreter.gpus_hidden:
        return f"ran with {gpus} of the {ranks} requested GPUs"
    return None
