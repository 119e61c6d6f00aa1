from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.first_failure import first_failure
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import PicklingFailed, UnpicklableObject


def _case(culprit: UnpicklableObject) -> str | None:
    if culprit.type == "SummaryWriter":
        return "summary_writer"
    if culprit.kind == "handle" and culprit.in_dataset:
        return "dataset_handle_pickle"
    return {
        "parametrized": "spectral_norm",
        "nonleaf": "nonleaf_tensor_spawn",
        "received_cuda": "cuda_tensor_workers",
        "local": "local_function_pickle",
    }.get(culprit.kind)


def _describe(culprit: UnpicklableObject) -> str:
    what = {
        "parametrized": "parametrized",
        "nonleaf": "a tensor that is part of an autograd graph",
        "received_cuda": "a CUDA tensor received from another process",
        "local": f"{culprit.name}, which has no importable name",
        "lock": "a lock",
    }.get(culprit.kind, f"a {culprit.holds or culprit.type}")
    holder = f"a {culprit.type}, which holds " if culprit.holds else ""
    return f"{culprit.path} is {holder}{what}"


def find(recording: Recording) -> Iterator[RuleResult]:
    failure = first_failure(recording)
    frames = failure.raised.frames if failure and failure.raised else []
    if not any(frame.file.endswith("multiprocessing/reduction.py") for frame in frames):
        return  # the job caught the error, or failed first in some other way
    # One fault for each kind of object, however many ranks met it.
    alike: dict[tuple[str | None, str | None, str], dict[str, UnpicklableObject]] = {}
    for event in recording.of(PicklingFailed):
        for culprit in event.objects:
            key = _case(culprit), location_of(event.position), event.receiver
            alike.setdefault(key, {})[_describe(culprit)] = culprit
    for (case, location, receiver), culprits in alike.items():
        first, *others = culprits
        evidence = [*(f"also: {other}" for other in others), culprits[first].problem]
        yield RuleResult(f"{first}, so it cannot be sent to {receiver}", location, evidence, case)


RULE = Rule(
    id="unpicklable_object",
    kind="failure",
    title="An object cannot be sent to a new process",
    explanation="""\
multiprocessing pickles what it sends to a spawned rank or a DataLoader worker, and its error names only the type at
which it stopped. Its own pickler is then made to take the arguments apart one level at a time, which gives the path
to every object that it refuses.""",
    fix="Send what is needed to make it, such as a path or a setting, and make it in the process that uses it.",
    checks="pickling",
    needs=required_evidence.PICKLING,
    supersedes=("job_failed",),
    cases=(
        "spectral_norm",
        "summary_writer",
        "cuda_tensor_workers",
        "nonleaf_tensor_spawn",
        "local_function_pickle",
        "dataset_handle_pickle",
    ),
    example="""\
unpicklable_object at train.py:3
  args[0]['guard'] is a lock, so it cannot be sent to a new process
  TypeError: cannot pickle '_thread.lock' object
  Fix: Send what is needed to make it, such as a path or a setting, and make it in the process that
  uses it.""",
    find=find,
)
