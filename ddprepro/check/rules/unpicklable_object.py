"""`multiprocessing` pickles everything that it sends to a spawned rank or a DataLoader worker.

When pickling fails, the error names only the type of the first object that failed. ddprepro then runs the same pickler
on the arguments, one level at a time, to find the path to every object that cannot be pickled.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.first_failure import first_failure
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import PicklingFailed, UnpicklableObject

# The case and the description for each value of UnpicklableObject.kind that has them.
_KINDS = {
    "parametrized": ("spectral_norm", "a parametrized module"),
    "nonleaf": ("nonleaf_tensor_spawn", "a tensor that is part of an autograd graph"),
    "received_cuda": ("cuda_tensor_workers", "a CUDA tensor received from another process"),
    "local": ("local_function_pickle", "{name}, which has no importable name"),
    "lock": (None, "a lock"),
}


def _identify(unpicklable: UnpicklableObject) -> tuple[str | None, str]:
    """Return the case for an object that cannot be pickled, if it has one, and a clause that describes the object."""
    case, template = _KINDS.get(unpicklable.kind, (None, "a {type}"))
    if unpicklable.type == "SummaryWriter":
        case = "summary_writer"
    elif unpicklable.kind == "handle" and unpicklable.in_dataset:
        case = "dataset_handle_pickle"
    description = template.format(name=unpicklable.name, type=unpicklable.holds or unpicklable.type)
    container = f"a {unpicklable.type}, which holds " if unpicklable.holds else ""
    return case, f"{unpicklable.path} is {container}{description}"


def find(recording: Recording) -> Iterator[RuleResult]:
    failure = first_failure(recording)
    frames = failure.raised.frames if failure and failure.raised else []
    if not any(frame.file.endswith("multiprocessing/reduction.py") for frame in frames):
        return  # The job caught the error, or it failed first for another reason.
    # Objects with the same case, line and receiver make one finding, however many ranks failed to pickle them.
    groups: dict[tuple[str | None, str | None, str], dict[str, UnpicklableObject]] = {}
    for event in recording.events_of(PicklingFailed):
        for unpicklable in event.objects:
            case, description = _identify(unpicklable)
            groups.setdefault((case, location_of(event.position), event.receiver), {})[description] = unpicklable
    for (case, location, receiver), by_description in groups.items():
        first, *others = by_description
        evidence = [*(f"Also, {other}." for other in others), f"Pickling error: {by_description[first].problem}"]
        yield RuleResult(f"The object {first}. It cannot be pickled and sent to {receiver}.", location, evidence, case)


RULE = Rule(
    kind="failure",
    title="An object cannot be pickled and sent to a new process",
    fix="Create the object in the process that uses it. Send only what is needed to create it, such as a path.",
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
  The object args[0]['guard'] is a lock. It cannot be pickled and sent to a new process.
  Pickling error: TypeError: cannot pickle '_thread.lock' object
  Fix: Create the object in the process that uses it. Send only what is needed to create it, such
  as a path.""",
)
