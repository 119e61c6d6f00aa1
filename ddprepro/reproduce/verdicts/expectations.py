"""Checks whether the evidence from a script shows the failure that its case declares, or a success."""

from ddprepro.catalog.case import Case
from ddprepro.catalog.case_toml_schema import (
    Expectation,
    ExpectError,
    ExpectExit,
    ExpectFinding,
    ExpectHang,
    ExpectWrongResult,
)
from ddprepro.evidence.failure_order import Failure, sorted_failures
from ddprepro.evidence.model import describe_returncode
from ddprepro.evidence.rank_states import describe_rank_states
from ddprepro.reproduce.results.model import Behaviour
from ddprepro.reproduce.script_evidence import ScriptEvidence
from ddprepro.reproduce.timed_regex import first_match
from ddprepro.reproduce.verdicts import training_checks
from ddprepro.text import counted, one_line

_ROLES = {"launcher": "the launching process", "rank": "a rank", "worker": "a DataLoader worker"}


def describe_expectation(expected: Expectation | None) -> str:
    """Describe in words what a script is expected to do. None means that it is expected to succeed."""
    match expected:
        case ExpectError():
            through = f", with /{expected.through}/ in its traceback" if expected.through else ""
            return f"{' or '.join(expected.type)} in {_ROLES[expected.role]} matching /{expected.message}/{through}"
        case ExpectExit():
            ending = describe_returncode(expected.returncode)
            stderr = f", and stderr matches /{expected.stderr}/" if expected.stderr else ""
            return f"{_ROLES[expected.role]} exits with {ending}{stderr}"
        case ExpectFinding():
            return f"check has a finding of the rule {expected.rule}"
        case ExpectHang():
            return f"deadlock, with the ranks blocked in {' and '.join(expected.calls)}"
        case ExpectWrongResult():
            return f"exit status 0 with {expected.measure} outside the healthy range ({_healthy_range(expected)})"
        case None:
            return "every rank finishes its work"


def _healthy_range(expected: ExpectWrongResult) -> str:
    bounds = (("at least", expected.healthy_min), ("at most", expected.healthy_max))
    return ", ".join(f"{word} {bound:g}" for word, bound in bounds if bound is not None)


def decisive_measurement(expected: ExpectWrongResult, evidence: ScriptEvidence) -> float | None:
    """Return the printed value of a measure that decides the verdict: an unhealthy value if there is one."""
    values = sorted(evidence.output.measurements.get(expected.measure, []), key=abs, reverse=True)
    return min(values, key=expected.is_healthy, default=None)


def describe_crash(evidence: ScriptEvidence) -> str | None:
    """Describe how the script crashed, hung or was killed. Return None if it exited cleanly."""
    ordered_failures = sorted_failures(evidence.processes)
    cause = ordered_failures[0].describe() if ordered_failures else None
    rank_lines = "".join(f"\n{line}" for line in describe_rank_states(evidence.waits))
    after = f", after {cause}" if cause else ""
    if evidence.ending == "deadlock":
        return f"deadlock: every rank is blocked{after}{rank_lines}"
    if evidence.ending == "timeout":
        return f"timed out after {evidence.seconds:.0f} s{after}{rank_lines}"
    if evidence.ending == "flood":
        return "ddprepro killed the script because it printed more than 4 GiB"
    if ordered_failures and ordered_failures[0].raised:
        return cause
    if ordered_failures or evidence.returncode:
        last_line = evidence.output.stderr_tail.rpartition("\n")[2] if len(ordered_failures) <= 1 else ""
        stderr = next(iter(evidence.output.stderr_matches.values()), "") or one_line(last_line)
        ending = cause or f"{describe_returncode(evidence.returncode or 0)}, no exception"
        return f"{ending}; on stderr: {stderr}" if stderr else ending
    return None


def describe_bad_measurement(case: Case, evidence: ScriptEvidence) -> str | None:
    """Describe the first measurement that is missing or outside its healthy range, or return None."""
    for expected in case.measures:
        value = decisive_measurement(expected, evidence)
        if value is None:
            return f"exit status 0, but the script printed no line 'measured {expected.measure} = NUMBER'"
        if not expected.is_healthy(value):
            return f"no error, but {expected.measure} is {value:.3g} (healthy: {_healthy_range(expected)})"
    return None


def describe_finding(evidence: ScriptEvidence) -> str | None:
    """Describe the first finding of a rule that the case names, or return None."""
    for finding in evidence.findings:
        return f"{finding.rule}{f' at {finding.location}' if finding.location else ''}: {one_line(finding.message)}"
    return None


def _describe_unchecked_rule(evidence: ScriptEvidence) -> str | None:
    rules = evidence.unchecked_rules
    return f"no error, but the script did too little for the rule {rules[0]} to check it" if rules else None


def describe_failure(case: Case, world_size: int, evidence: ScriptEvidence) -> str | None:
    """Return the reason why a script did not succeed, or None if it succeeded."""
    return (
        describe_crash(evidence)
        or training_checks.describe_thread_failure(evidence)
        or describe_finding(evidence)
        or _describe_unchecked_rule(evidence)
        or training_checks.describe_unfinished_work(case, world_size, evidence)
        or describe_bad_measurement(case, evidence)
        or training_checks.describe_invalid_training(case, world_size, evidence)
    )


def classify_behaviour(case: Case, world_size: int, evidence: ScriptEvidence) -> Behaviour:
    """Classify what a script did, without regard to what its case expects."""
    if evidence.ending in ("deadlock", "timeout"):
        return "hang"
    if describe_crash(evidence) or training_checks.describe_thread_failure(evidence):
        return "error"
    return "silent" if describe_failure(case, world_size, evidence) else "success"


def behaviour_key(case: Case, world_size: int, evidence: ScriptEvidence) -> str:
    """Return a key that is equal for runs that behave the same way.

    An exception is identified by its type and location, because torch rewords its messages between releases.
    """
    if (behaviour := classify_behaviour(case, world_size, evidence)) != "error":
        return behaviour
    first_failure = next(iter(sorted_failures(evidence.processes)), None)
    cause = first_failure if describe_crash(evidence) else training_checks.thread_failure(evidence)
    if cause and cause.raised:
        return cause.raised.type + (f" at {cause.location}" if cause.location else "")
    return describe_returncode((cause.process.returncode if cause else evidence.returncode) or 0)


def describe_success(case: Case, world_size: int, evidence: ScriptEvidence) -> str:
    ranks = [process for process in evidence.processes if process.world_size == world_size or process.steps]
    if not ranks:
        return "it finished without an error"
    steps = min(process.steps for process in ranks)
    work = f"took {counted(steps, 'optimizer step')}" if steps else "finished"
    measured = [f"{expected.measure} = {decisive_measurement(expected, evidence):.3g}" for expected in case.measures]
    return ", ".join([f"{counted(world_size, 'rank')} {work}", *measured])


def _is_declared(expected: ExpectError | ExpectExit, failure: Failure) -> bool:
    """Return True if a failure has the process role and the exit status or exception that the case declares."""
    if failure.process.role != expected.role:
        return False
    raised = failure.raised
    if isinstance(expected, ExpectExit):
        return raised is None and failure.process.returncode == expected.returncode
    if not raised or raised.type not in expected.type or first_match(expected.message, [raised.message]) is None:
        return False
    frames = [f"{frame.file}:{frame.function}" for frame in raised.frames]
    return not expected.through or first_match(expected.through, frames) is not None


def declared_failure(expected: ExpectError | ExpectExit, evidence: ScriptEvidence) -> Failure | None:
    """Return the failure that the case declares, if it occurred and only secondary errors came before it."""
    for failure in sorted_failures(evidence.processes):
        if _is_declared(expected, failure):
            return failure
        if not failure.is_secondary:
            break
    return None


def is_met(expected: Expectation, case: Case, world_size: int, evidence: ScriptEvidence) -> bool:
    """Return True if the evidence shows the expected failure."""
    match expected:
        case ExpectExit() if expected.stderr and expected.stderr not in evidence.output.stderr_matches:
            return False
        case ExpectError() | ExpectExit():
            crashed = evidence.ending == "exit" and bool(evidence.returncode)
            return crashed and declared_failure(expected, evidence) is not None
        case ExpectHang():
            in_declared_calls = {state.call for state in evidence.waits} == set(expected.calls)
            return evidence.ending == "deadlock" and not sorted_failures(evidence.processes) and in_declared_calls
        case ExpectFinding():
            return any(finding.rule == expected.rule for finding in evidence.findings)
        case ExpectWrongResult():
            value = decisive_measurement(expected, evidence)
            problem = describe_crash(evidence) or training_checks.describe_unfinished_work(case, world_size, evidence)
            return not problem and value is not None and not expected.is_healthy(value)
