"""Find the failure that stopped a recorded job. Failures that ddprepro or an interrupt caused are ignored."""

import math

from ddprepro.evidence.failure_order import Failure, sorted_failures
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import ProbeError, StepLimitReached


def _is_caused_by_interrupt(failure: Failure, interrupted_at: float) -> bool:
    """Return True if a failure is only the result of the signal, such as Ctrl-C, that interrupted the job.

    A signal to all of the job's processes also kills DataLoader workers, perhaps just before ddprepro receives it.
    """
    raised = failure.raised
    if not raised or raised.type == "KeyboardInterrupt" or failure.is_secondary:
        return True
    return raised.time > interrupted_at - 0.5 and any("torch/utils/data/" in frame.file for frame in raised.frames)


def probe_error(recording: Recording) -> str | None:
    """Return the message of an error in ddprepro's probe that made a process of the job exit, if there was one."""
    return next((error.message for error in recording.events_of(ProbeError) if error.is_fatal), None)


@cached_per_recording
def _stop_times(recording: Recording) -> dict[int, float]:
    """Return the time at which --steps or an error in the probe first stopped a process, for each node."""
    fatal_errors = [error for error in recording.logged_events(ProbeError) if error.event.is_fatal]
    stops = [*recording.logged_events(StepLimitReached), *fatal_errors]
    return {stop.node: stop.time for stop in sorted(stops, key=lambda stop: -stop.time)}


@cached_per_recording
def _stopped_nodes(recording: Recording) -> list[int]:
    """Return the nodes on which the job was interrupted, or was stopped by ddprepro."""
    return [number for number, node in enumerate(recording.nodes) if node.ending not in ("exit", "cut_off")]


def _should_report(failure: Failure, recording: Recording) -> bool:
    """Return False for a failure that is not the job's fault, or that the job recovered from.

    - After --steps or an error in the probe has stopped a process, ddprepro is the cause of any failure.
    - A job that has not failed has recovered from failures of helper processes, workers and earlier attempts. A job
      whose recording is truncated may still have recovered from them.
    - When one node is interrupted or stopped, the ranks on the other nodes lose their connections to it.
    """
    process = failure.process
    node = recording.nodes[process.node]
    if failure.time >= _stop_times(recording).get(process.node, math.inf):
        return False
    may_have_recovered = node.has_not_failed or node.ending == "cut_off"
    if may_have_recovered and (process.role not in ("rank", "launcher") or process.was_restarted):
        return False
    if node.interrupted_at:
        return not _is_caused_by_interrupt(failure, node.interrupted_at)
    other_node_stopped = any(number != process.node for number in _stopped_nodes(recording)[:2])
    return not (other_node_stopped and failure.is_secondary)


@cached_per_recording
def reported_failures(recording: Recording) -> list[Failure]:
    """Return the failures of the job's processes, with the most likely root cause first."""
    return [failure for failure in sorted_failures(recording.processes) if _should_report(failure, recording)]


def first_failure(recording: Recording) -> Failure | None:
    """Return the failure that is most likely to be the root cause, or None if the job did not fail."""
    return next(iter(reported_failures(recording)), None)


def recovered_from(recording: Recording) -> list[str]:
    """Describe the failure that made the launcher restart a job that then succeeded. The list has at most one item."""
    if not all(node.has_not_failed for node in recording.nodes):
        return []
    return [failure.describe() for failure in sorted_failures(recording.processes) if failure.process.was_restarted][:1]
