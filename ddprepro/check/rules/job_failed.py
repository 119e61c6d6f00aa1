from collections.abc import Iterator
from dataclasses import dataclass

from ddprepro.check import required_evidence
from ddprepro.check.first_failure import first_failure, probe_error
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult, SignatureInput, location_of
from ddprepro.diagnose.parsers.process_exits import Ending
from ddprepro.evidence.failure_order import Failure
from ddprepro.evidence.model import describe_returncode
from ddprepro.evidence.recording import Node, Recording
from ddprepro.probe.protocol import CudaUsed
from ddprepro.text import one_line

_CUDA_AFTER_A_FORK = (
    "re-initialize CUDA in forked subprocess",
    "initialization error",
    "CUDA is already initialized",
    "CUDA has been initialized",
)


@dataclass(frozen=True)
class StderrInput(SignatureInput):
    """The job's standard error, and the signal that killed a process, which the job may not have printed."""

    recorded_exit: Ending | None


def _fatal_signal(returncode: int | None, who: str, rank: int | None, is_rank: bool) -> Ending | None:
    return Ending(describe_returncode(returncode), who, rank, is_rank) if returncode and returncode < 0 else None


def _from_stderr(node: Node, recorded_exit: Ending | None) -> SignatureInput:
    """Some failures are only printed, and some signals are printed by nobody."""
    last_lines = [f"stderr: {one_line(line)}" for line in node.stderr.strip().splitlines()[-3:]]
    return StderrInput([node.stderr], last_lines, recorded_exit)


def _first_use_of_cuda(recording: Recording, failure: Failure) -> list[str]:
    touches = [seen for seen in recording.seen(CudaUsed) if seen.node == failure.process.node]
    message = failure.raised.message if failure.raised else ""
    if not touches or not any(words in message for words in _CUDA_AFTER_A_FORK):
        return []
    in_parent = [seen.event for seen in touches if seen.pid == touches[0].pid]
    first = min(in_parent, key=lambda touch: touch.how != "initialised")
    return [f"CUDA was first {first.how} at {location_of(first.position) or 'a line of a library'}"]


def _fault(recording: Recording, failure: Failure) -> RuleResult:
    node, raised, entry = recording.nodes[failure.process.node], failure.raised, failure.after_effect
    if not raised or entry:
        evidence = [entry.advice()] if entry else []
        process = failure.process
        returncode = process.returncode if process.role == "rank" and not raised else None
        who = "a rank" if process.rank is None else "rank {}"
        sought = _from_stderr(node, _fatal_signal(returncode, who, process.rank, is_rank=True))
        return RuleResult(failure.describe(), failure.location, evidence, to_recognise=sought)
    traceback = "".join(["Traceback (most recent call last):\n", *raised.route(), f"{raised.type}: {raised.message}\n"])
    texts = SignatureInput([traceback, node.stderr], otherwise=[])
    return RuleResult(failure.describe(), failure.location, _first_use_of_cuda(recording, failure), to_recognise=texts)


def find(recording: Recording) -> Iterator[RuleResult]:
    node = recording.deciding_node
    if failure := first_failure(recording):
        yield _fault(recording, failure)
    elif node.ending == "exit" and node.returncode and not probe_error(recording):
        message = f"the command ended with {describe_returncode(node.returncode)}"
        recorded_exit = _fatal_signal(node.returncode, "the command", None, is_rank=False)
        yield RuleResult(message, None, to_recognise=_from_stderr(node, recorded_exit))


RULE = Rule(
    id="job_failed",
    kind="failure",
    title="The job failed",
    explanation="""\
The first real error in any process, past the launcher's summary and the peers' lost connections; or an exit status
other than 0, where nothing was raised.

Its case, and so its fix, comes from the signatures that `diagnose` uses, yours under `--cases-dir` included. A case
that the text only makes possible is listed as a candidate. The facts and caveats are those of `diagnose`.
If CUDA fails after a fork, the line that first used it
is given.""",
    checks="exceptions",
    needs=required_evidence.EXCEPTIONS,
    example="""\
job_failed at train.py:14
  AttributeError in rank 1 at train.py:14: 'DistributedDataParallel' object has no attribute
  'reset_parameters'
  likely, but not certain. It is this case if the name belongs to your model; nn.DataParallel hides
  it in the same way. If it is one of DDP's own internals, the code that reads it was written for
  another version of torch.
  Case: ddp_attribute
  Fix: Use `model.module`, or keep a reference from before wrapping, for attributes and for
  inference.""",
    find=find,
)
