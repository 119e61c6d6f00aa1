"""A process raised an exception, was killed by a signal, or exited with a status other than 0.

The finding shows the first real error, and skips secondary errors such as the launcher's summary and the other ranks'
lost connections.

The case and its fix come from the signatures that `diagnose` uses, including yours under `--cases-dir`. They are also
told which kinds of parallelism the job uses, which a log may not show. The finding shows the same details as
`diagnose`. A case that is only `possible` is listed as a candidate. If CUDA fails after a fork, the finding also gives
the line that first used CUDA.
"""

from collections.abc import Iterator
from dataclasses import replace

from ddprepro.check import required_evidence
from ddprepro.check.first_failure import first_failure, probe_error
from ddprepro.check.replicas.parallelism import describe_parallelism
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, SignatureInput, location_of
from ddprepro.diagnose.model import ProcessExit
from ddprepro.diagnose.parsers.error_details import shape_ratio
from ddprepro.evidence.failure_order import Failure, describe_exit, sorted_failures
from ddprepro.evidence.model import describe_returncode
from ddprepro.evidence.recording import Node, Recording
from ddprepro.probe.protocol import CudaUsed, TensorParallelismUsed
from ddprepro.text import one_line

_CUDA_FORK_MESSAGES = (
    "re-initialize CUDA in forked subprocess",
    "initialization error",
    "CUDA is already initialized",
    "CUDA has been initialized",
)


def _stderr_input(node: Node, recorded_exit: ProcessExit | None = None) -> SignatureInput:
    """Return the input for the signatures when no exception explains the failure. Some errors are only printed."""
    last_lines = [f"stderr: {one_line(line)}" for line in node.stderr.strip().splitlines()[-3:]]
    return SignatureInput([node.stderr], last_lines, recorded_exit)


def _first_cuda_use(recording: Recording, node: int, message: str) -> list[str]:
    """Return a sentence that says where the parent process first used CUDA, if the error is about CUDA after a fork."""
    uses = [logged for logged in recording.logged_events(CudaUsed) if logged.node == node]
    if not uses or not any(words in message for words in _CUDA_FORK_MESSAGES):
        return []
    in_parent = [logged.event for logged in uses if logged.pid == uses[0].pid]
    first = min(in_parent, key=lambda use: use.how != "initialised")
    return [f"CUDA was first {first.how} at {location_of(first.position) or 'a line inside a library'}."]


def _parallelism_line(recording: Recording, message: str) -> str:
    """Return a line that names the job's parallelism, for the `nearby` phrases of the signatures.

    Parallelism explains a wrong shape only if the shape is too large by the number of tensor-parallel ranks.
    """
    sizes = {event.ranks for event in recording.events_of(TensorParallelismUsed)}
    parallelism = describe_parallelism(recording)
    return f"The job uses {parallelism}.\n" if parallelism and shape_ratio(message) in {None, *sizes} else ""


def _report_failure(recording: Recording, failure: Failure) -> RuleResult:
    process = failure.process
    node = recording.nodes[process.node]
    if not (raised := failure.raised):
        recorded_exit = None
        if process.returncode and process.returncode < 0:
            label = process.name if process.rank is None else "rank {}"
            failed_first = process.role == "rank"  # a launcher may only pass on the signal that killed a rank
            recorded_exit = ProcessExit(describe_returncode(process.returncode), label, process.rank, failed_first)
        message = failure.describe()
        stderr = _stderr_input(node, recorded_exit)
        return RuleResult(f"{message[0].upper()}{message[1:]}.", None, signature_input=stderr)
    if failure.secondary_error:
        evidence = [failure.secondary_error.advice()]
        return RuleResult(failure.describe(), failure.location, evidence, signature_input=_stderr_input(node))
    traceback = "".join(
        ["Traceback (most recent call last):\n", *raised.formatted_frames(), f"{raised.type}: {raised.message}\n"]
    )
    evidence = _first_cuda_use(recording, process.node, raised.message)
    texts = SignatureInput(
        [_parallelism_line(recording, raised.message) + traceback, node.stderr], fallback_evidence=[]
    )
    return RuleResult(failure.describe(), failure.location, evidence, signature_input=texts)


def _ranks_that_failed_alone(recording: Recording, first: Failure) -> list[int]:
    """Return the ranks that had the first failure. An error that every rank had sets no rank apart."""
    if first.is_secondary or first.process.rank is None:
        return []
    alike = [
        failure.process.rank
        for failure in sorted_failures(recording.processes)
        if first.raised
        and failure.raised
        and (failure.raised.type, failure.location) == (first.raised.type, first.location)
    ]
    ranks = {first.process.rank, *(rank for rank in alike if rank is not None)}
    world_size = max(process.world_size or 0 for process in recording.processes)
    return sorted(ranks) if len(ranks) < world_size else []


def find(recording: Recording) -> Iterator[RuleResult]:
    node = recording.deciding_node
    if failure := first_failure(recording):
        yield replace(_report_failure(recording, failure), suspect_ranks=_ranks_that_failed_alone(recording, failure))
    elif node.ending == "exit" and node.returncode and not probe_error(recording):
        killed = ProcessExit(describe_returncode(node.returncode), "the command", None, failed_first=False)
        stderr = _stderr_input(node, killed if node.returncode < 0 else None)
        yield RuleResult(f"The command {describe_exit(node.returncode)}.", None, signature_input=stderr)


RULE = Rule(
    kind="failure",
    title="The job failed",
    checks="exceptions",
    needs=required_evidence.EXCEPTIONS,
    example="""\
job_failed at train.py:14
  AttributeError in rank 1 at train.py:14: 'DistributedDataParallel' object has no attribute
  'reset_parameters'
  The case below is likely, but not certain. ...
  Case: ddp_attribute
  Fix: ...""",
)
