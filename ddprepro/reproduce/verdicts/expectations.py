"""Whether evidence shows a declared failure, or a success."""

from ddprepro.catalog.case import Case
from ddprepro.catalog.record import Expectation, ExpectError, ExpectExit, ExpectHang, ExpectWrongResult
from ddprepro.evidence.failure_order import Failure, failures
from ddprepro.evidence.model import describe_returncode
from ddprepro.evidence.rank_states import describe_rank_states
from ddprepro.reproduce.patterns import first_match
from ddprepro.reproduce.results.model import Behaviour
from ddprepro.reproduce.script_evidence import ScriptEvidence
from ddprepro.reproduce.verdicts.training import dead_thread, false_training, thread_failure, unfinished_work
from ddprepro.text import counted, one_line

_ROLES = {"launcher": "the launching process", "rank": "a rank", "worker": "a DataLoader worker"}


def describe_expectation(expected: Expectation | None) -> str:
    match expected:
        case ExpectError():
            through = f", through /{expected.through}/" if expected.through else ""
            return f"{' or '.join(expected.type)} in {_ROLES[expected.role]} matching /{expected.message}/{through}"
        case ExpectExit():
            ending = describe_returncode(expected.returncode)
            return f"{_ROLES[expected.role]} ends with {ending}, and /{expected.stderr}/ is on stderr"
        case ExpectHang():
            return f"every rank stuck, in {' and '.join(expected.calls)}"
        case ExpectWrongResult():
            return f"exit status 0 with {expected.measure} outside the healthy range ({_healthy_range(expected)})"
        case None:
            return "every rank finishes its work"


def _healthy_range(expected: ExpectWrongResult) -> str:
    bounds = (("at least", expected.healthy_min), ("at most", expected.healthy_max))
    return ", ".join(f"{word} {bound:g}" for word, bound in bounds if bound is not None)


def measurement(expected: ExpectWrongResult, evidence: ScriptEvidence) -> float | None:
    """The printed value that decides: an unhealthy one, if there is any."""
    values = sorted(evidence.output.measurements.get(expected.measure, []), key=abs, reverse=True)
    return min(values, key=expected.is_healthy, default=None)


def crash(evidence: ScriptEvidence) -> str | None:
    """How the script failed to end cleanly, if it did."""
    found = failures(evidence.processes)
    cause = found[0].describe() if found else None
    places = "".join(f"\n{line}" for line in describe_rank_states(evidence.waits))
    after = f", after {cause}" if cause else ""
    if evidence.ending == "deadlock":
        return f"every rank is stuck{after}{places}"
    if evidence.ending == "timeout":
        return f"timed out after {evidence.seconds:.0f} s{after}{places}"
    if evidence.ending == "flood":
        return "stopped for printing more than 4 GiB"
    if found and found[0].raised:
        return cause
    if found or evidence.returncode:
        last_line = evidence.output.stderr_tail.rpartition("\n")[2] if not found or len(found) == 1 else ""
        said = next(iter(evidence.output.stderr_matches.values()), "") or one_line(last_line)
        ended = cause or f"{describe_returncode(evidence.returncode or 0)}, no exception"
        return ended + (f"; on stderr: {said}" if said else "")
    return None


def bad_measurement(case: Case, evidence: ScriptEvidence) -> str | None:
    for expected in case.measures:
        value = measurement(expected, evidence)
        if value is None:
            return f"exit status 0, but no line 'measured {expected.measure} = NUMBER'"
        if not expected.is_healthy(value):
            return f"no error, but {expected.measure} is {value:.3g} (healthy: {_healthy_range(expected)})"
    return None


def shortfall(case: Case, world_size: int, evidence: ScriptEvidence) -> str | None:
    """Why this is not a success, or None if it is one."""
    return (
        crash(evidence)
        or dead_thread(evidence)
        or unfinished_work(case, world_size, evidence)
        or bad_measurement(case, evidence)
        or false_training(case, world_size, evidence)
    )


def behaviour(case: Case, world_size: int, evidence: ScriptEvidence) -> Behaviour:
    if evidence.ending in ("deadlock", "timeout"):
        return "hang"
    if crash(evidence) or dead_thread(evidence):
        return "error"
    return "silent" if shortfall(case, world_size, evidence) else "success"


def form(case: Case, world_size: int, evidence: ScriptEvidence) -> str:
    """Equal for runs that behave alike. An exception is known by its type and line, since torch rewords messages."""
    if (did := behaviour(case, world_size, evidence)) != "error":
        return did
    cause = next(iter(failures(evidence.processes)), None) if crash(evidence) else thread_failure(evidence)
    if cause and cause.raised:
        return cause.raised.type + (f" at {cause.location}" if cause.location else "")
    return describe_returncode((cause.process.returncode if cause else evidence.returncode) or 0)


def describe_success(case: Case, world_size: int, evidence: ScriptEvidence) -> str:
    steps = min(process.steps for process in evidence.processes if process.world_size == world_size or process.steps)
    did = f"took {counted(steps, 'optimizer step')}" if steps else "finished"
    measured = "".join(f", {e.measure} {measurement(e, evidence):.3g}" for e in case.measures)
    return f"{counted(world_size, 'rank')} {did}{measured}"


def _is_declared(expected: ExpectError | ExpectExit, failure: Failure) -> bool:
    if failure.process.role != expected.role:
        return False
    raised = failure.raised
    match expected:
        case ExpectExit():
            return raised is None and failure.process.returncode == expected.returncode
        case ExpectError():
            if (
                not raised
                or raised.type not in expected.type
                or first_match(expected.message, [raised.message]) is None
            ):
                return False
            route = [f"{frame.file}:{frame.function}" for frame in raised.frames]
            return not expected.through or first_match(expected.through, route) is not None


def declared_failure(expected: ExpectError | ExpectExit, evidence: ScriptEvidence) -> Failure | None:
    """The declared failure, unless some other real one came first."""
    for failure in failures(evidence.processes):
        if _is_declared(expected, failure):
            return failure
        if not failure.is_after_effect:
            break
    return None


def _died_as_declared(expected: ExpectError | ExpectExit, evidence: ScriptEvidence) -> bool:
    return evidence.ending == "exit" and bool(evidence.returncode) and declared_failure(expected, evidence) is not None


def shows(expected: Expectation, case: Case, world_size: int, evidence: ScriptEvidence) -> bool:
    match expected:
        case ExpectError():
            return _died_as_declared(expected, evidence)
        case ExpectExit():
            return expected.stderr in evidence.output.stderr_matches and _died_as_declared(expected, evidence)
        case ExpectHang():
            in_its_calls = {wait.call for wait in evidence.waits} == set(expected.calls)
            return evidence.ending == "deadlock" and not failures(evidence.processes) and in_its_calls
        case ExpectWrongResult():
            value = measurement(expected, evidence)
            finished = not crash(evidence) and not unfinished_work(case, world_size, evidence)
            return finished and value is not None and not expected.is_healthy(value)
