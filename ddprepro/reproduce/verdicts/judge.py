"""From evidence to one script's outcome, and from those to the case's verdict."""

import math
from dataclasses import dataclass, replace

from packaging.version import Version

from ddprepro.catalog.case import Case
from ddprepro.catalog.record import Expectation, ExpectError, ExpectExit
from ddprepro.catalog.selection import reference
from ddprepro.catalog.versions import (
    declared_ranges,
    expectation_for,
    fixed_upstream_in,
    is_prerelease,
    release_before,
    release_of,
)
from ddprepro.evidence.failure_order import failures
from ddprepro.reproduce.launch.placement import Missing
from ddprepro.reproduce.launch.plan import Plan
from ddprepro.reproduce.results.model import CaseResult, ExceptionSeen, Outcome, ScriptResult, Verdict, WaitSeen
from ddprepro.reproduce.script_evidence import ScriptEvidence
from ddprepro.reproduce.verdicts import expectations


@dataclass(frozen=True)
class Judged:
    """A script's result, and the verdict that it argues for."""

    result: ScriptResult
    verdict: Verdict | None  # None where it raises no objection and decides nothing
    reason: str = ""
    missing: Missing | None = None
    remark: str = ""  # follows whatever reason the case is given
    fixed_upstream_in: str | None = None


def acceptable(plan: Plan) -> dict[str, Expectation | None]:
    """What the script may do, by the torch that it would be behaving as: a boundary's pre-release has two."""
    torch, python, backend = plan.interpreter.torch, plan.interpreter.python, plan.placement.backend
    if not plan.script.is_broken:
        return {torch: None}
    expected = expectation_for(plan.case.record, torch, python, backend)
    if is_prerelease(torch):
        before = release_before(release_of(torch))
        earlier = expectation_for(plan.case.record, before, python, backend)
        if earlier != expected:
            return {str(release_of(torch)): expected, before: earlier}
    return {torch: expected}


def _result(plan: Plan, outcome: Outcome, seen: str) -> ScriptResult:
    return ScriptResult(
        name=plan.script.name, does=plan.script.does, outcome=outcome, seen=seen, command=plan.by_hand()
    )


def not_run(plan: Plan, missing: Missing) -> Judged:
    verdict = Verdict.SKIPPED if plan.script.is_essential else None
    return Judged(_result(plan, "not_run", missing.reason), verdict, missing.reason, missing)


def could_not_run(plan: Plan, problem: str) -> Judged:
    return Judged(_result(plan, "error", problem), Verdict.ERROR, f"could not run {plan.script.name}: {problem}")


def judge_script(plan: Plan, evidence: ScriptEvidence) -> Judged:
    options = {torch: _judge_as(plan, torch, expected, evidence) for torch, expected in acceptable(plan).items()}
    torch, judged = min(options.items(), key=lambda option: option[1].result.outcome == "unexpected")
    if len(options) > 1 and judged.result.outcome != "unexpected":
        return replace(judged, remark=f" (this pre-release behaves as torch {torch})")
    return judged


def _judge_as(plan: Plan, torch: str, expected: Expectation | None, evidence: ScriptEvidence) -> Judged:
    case, world_size = plan.case, plan.placement.world_size
    shortfall = expectations.shortfall(case, world_size, evidence)
    seen = shortfall or expectations.describe_success(case, world_size, evidence)
    outcome: Outcome = "unexpected"
    verdict: Verdict | None
    fixed = None
    cause = next(iter(failures(evidence.processes)), None)

    if not plan.script.is_broken:
        outcome, verdict = ("unexpected", Verdict.FIX_FAILED) if shortfall else ("succeeded", None)
        reason = f"{plan.script.name} did not succeed"
    elif expected and expectations.shows(expected, case, world_size, evidence):
        outcome, verdict, reason = "failed_as_declared", Verdict.REPRODUCED, "broken failed as declared"
        if isinstance(expected, ExpectError | ExpectExit):
            cause = expectations.declared_failure(expected, evidence)
            seen = cause.describe() if cause and cause.raised else seen
    elif expected and not expectations.crash(evidence) and not expectations.bad_measurement(case, evidence):
        verdict, reason = Verdict.NOT_REPRODUCED, "broken did not fail"
    elif not expected and not shortfall:
        fixed = fixed_upstream_in(case.record, torch, plan.interpreter.python, plan.placement.backend)
        outcome, verdict, reason = "succeeded", Verdict.UNAFFECTED, _why_unaffected(case, fixed)
    elif not expected and any(expectations.shows(known, case, world_size, evidence) for known in case.record.expect):
        verdict, reason = (
            Verdict.REGRESSED,
            f"broken failed in its known way, declared for {declared_ranges(case.record)}",
        )
    else:
        verdict, reason = Verdict.WRONG_FAILURE, "broken failed, but not as declared"

    result = _result(plan, outcome, seen)
    result.expected = expectations.describe_expectation(expected)
    result.behaviour = expectations.behaviour(case, world_size, evidence)
    result.form = expectations.form(case, world_size, evidence)
    result.seconds = round(evidence.seconds, 3)
    result.start = "warm" if evidence.warm else "cold"
    result.returncode = evidence.returncode
    result.backend = next((process.backend for process in evidence.processes if process.backend), None)
    result.waits = [
        WaitSeen(rank=wait.rank, call=wait.call, location=wait.frame.location, source=wait.frame.source)
        for wait in evidence.waits
    ]
    for measure in case.measures:
        if (value := expectations.measurement(measure, evidence)) is not None:
            result.measurements[measure.measure] = value if math.isfinite(value) else str(value)
    if cause and cause.raised:
        result.exception = ExceptionSeen(
            type=cause.raised.type,
            message=cause.raised.message,
            role=cause.process.role,
            rank=cause.process.rank,
            location=cause.location,
        )
    if outcome == "unexpected":
        result.stderr_tail = evidence.output.stderr_tail
    return Judged(result, verdict, reason, fixed_upstream_in=str(fixed) if fixed else None)


def _why_unaffected(case: Case, fixed: Version | None) -> str:
    if not fixed:
        return f"fails only on {declared_ranges(case.record)}"
    return f"fixed upstream in {fixed}; see it fail: ddprepro run {reference(case)} --torch {release_before(fixed)}"


def _side_by_side(broken: ScriptResult, fixed: ScriptResult) -> str:
    def shown(value: float | str) -> str:
        return value if isinstance(value, str) else f"{value:.3g}"

    return "; ".join(
        f"{name} {shown(value)}, fixed {shown(fixed.measurements[name])}"
        for name, value in broken.measurements.items()
        if name in fixed.measurements
    )


def judge_case(plan: Plan, scripts: list[Judged], strict: bool) -> CaseResult:
    """`plan` is that of the broken script."""
    gravity = [Verdict.ERROR, Verdict.WRONG_FAILURE, Verdict.REGRESSED, Verdict.NOT_REPRODUCED, Verdict.FIX_FAILED]
    gravity += [Verdict.SKIPPED, Verdict.UNAFFECTED, Verdict.REPRODUCED]
    verdict, decider = min(((s.verdict, s) for s in scripts if s.verdict), key=lambda pair: gravity.index(pair[0]))
    results = [script.result for script in scripts]
    measured = _side_by_side(results[0], results[1]) if verdict is Verdict.REPRODUCED else ""
    return CaseResult(
        id=plan.case.id,
        title=plan.case.record.title,
        verdict=verdict,
        reason=(measured or decider.reason) + decider.remark,
        fixed_upstream_in=decider.fixed_upstream_in,
        seconds=round(sum(result.seconds for result in results), 3),
        torch=plan.interpreter.torch,
        python=plan.interpreter.python,
        device=plan.placement.device,
        backend=next((result.backend for result in results if result.backend), plan.placement.backend),
        cpu_only=plan.case.record.device == "cpu",
        strict_failure=_strict_failure(plan, scripts) if strict else None,
        scripts=results,
    )


def _strict_failure(plan: Plan, scripts: list[Judged]) -> str | None:
    for script in scripts:
        if script.verdict is Verdict.SKIPPED and script.missing and script.missing.fails_strict:
            return f"skipped because it {script.reason}"
    ran = any(script.result.outcome != "not_run" for script in scripts)
    gpus, ranks = len(plan.interpreter.gpus) if plan.placement.gpus else 0, plan.placement.local_ranks
    if ran and plan.case.record.device == "any" and gpus < ranks and not plan.interpreter.gpus_hidden:
        return f"ran with {gpus} of the {ranks} GPUs asked for"
    return None
