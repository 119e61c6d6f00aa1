"""The finding about a command that failed."""

from collections.abc import Iterator

from ddprepro.catalog.case import Case
from ddprepro.check.observation import Finding, Observation, some_of
from ddprepro.diagnose import diagnose_text
from ddprepro.evidence.cause import Failure, failures
from ddprepro.evidence.model import Raised, describe_returncode, last_user_frame
from ddprepro.evidence.waits import name_ranks
from ddprepro.text import one_line


def recovered_from(observation: Observation) -> list[str]:
    """What went wrong before the restart, in a job that then finished."""
    if observation.returncode != 0:
        return []
    return [failure.describe() for failure in failures(observation.processes) if failure.process.replaced][:1]


def _comes_of_a_signal(failure: Failure, signalled_at: float) -> bool:
    raised = failure.raised
    if not raised or raised.type == "KeyboardInterrupt" or failure.is_after_effect:
        return True
    # A signal to the whole group also ends a DataLoader's workers, perhaps a moment before ddprepro gets it.
    return raised.time > signalled_at - 0.5 and any("torch/utils/data/" in frame.file for frame in raised.frames)


def first_failure(observation: Observation) -> Failure | None:
    found = failures(observation.processes)
    if stops := observation.of("stopped"):  # what follows the stop, such as a missing checkpoint, is of our making
        found = [failure for failure in found if failure.time < stops[0]["time"]]
    if observation.returncode == 0:  # the job dealt with any failure of a helper, a worker or an earlier attempt
        found = [f for f in found if f.process.role in ("rank", "launcher") and not f.process.replaced]
    if observation.interrupted_at:
        found = [failure for failure in found if not _comes_of_a_signal(failure, observation.interrupted_at)]
    return next(iter(found), None)


def _as_traceback(raised: Raised) -> str:
    frames = "".join(f'  File "{f.file}", line {f.line}, in {f.function}\n    {f.source}\n' for f in raised.frames)
    return f"Traceback (most recent call last):\n{frames}{raised.type}: {raised.message}\n"


def _further_evidence(case: str | None, observation: Observation) -> list[str]:
    if case == "unused_parameters" and (names := {n: None for e in observation.of("unused") for n in e["names"]}):
        return [f"got no gradient: {some_of(list(names), most=20)}"]
    if case == "cuda_fork" and (touches := observation.of("cuda_touched")):
        first = min(touches, key=lambda touch: (touch["pid"] != touches[0]["pid"], touch["how"] != "initialised"))
        return [f"CUDA was first {first['how']} at {observation.location(first)}, before the fork"]
    return []


def _without_a_case(observation: Observation, failure: Failure | None, candidates: list[str]) -> list[str]:
    if failure and failure.raised and failure.is_after_effect and failure.process.role == "rank":
        finished = [p.rank for p in observation.processes if p.rank is not None and p.returncode == 0]
        if not finished:
            return [
                "another rank had gone, and no error of its own was seen here: it left early, or is on another node"
            ]
        return [
            f"{name_ranks(finished)} ended with exit status 0 while this one still needed it",
            "it could be: uneven_inputs, early_stop_one_rank, rank0_only_collective",
        ]
    lines = [f"it could be: {', '.join(candidates)}" if candidates else "this matches no case in the catalog"]
    if not failure or not failure.raised or failure.is_after_effect:
        lines += [f"stderr: {one_line(line)}" for line in observation.stderr.strip().splitlines()[-3:]]
    return lines


def errors(observation: Observation, cases: list[Case]) -> Iterator[Finding]:
    failure = first_failure(observation)
    if not failure and not (observation.ending == "exit" and observation.returncode):
        return
    raised = failure.raised if failure and not failure.is_after_effect else None
    matches = diagnose_text(_as_traceback(raised), cases).matches if raised else []
    if not matches:  # some failures are only printed, and others are known by what surrounds them
        matches = diagnose_text(observation.stderr, cases).matches
    best = matches[0] if matches and matches[0].confidence != "possible" else None

    frame = last_user_frame(failure.raised.frames) if failure and failure.raised else None
    location = frame.location if frame else best.location if best else None
    message = (
        failure.describe() if failure else f"the command ended with {describe_returncode(observation.returncode or 0)}"
    )
    case = best.case.id if best else None
    evidence = _further_evidence(case, observation)
    if not best:
        evidence += _without_a_case(observation, failure, [match.case.id for match in matches])
    yield Finding(case, message, location, evidence)
