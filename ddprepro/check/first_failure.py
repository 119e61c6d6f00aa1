"""The failure, if any, that a job's end is to be blamed on."""

import math

from ddprepro.evidence.failure_order import Failure, failures
from ddprepro.evidence.recording import Recording, cached_per_recording
from ddprepro.probe.protocol import ProbeError, StepLimitReached


def _comes_of_a_signal(failure: Failure, signalled_at: float) -> bool:
    raised = failure.raised
    if not raised or raised.type == "KeyboardInterrupt" or failure.is_after_effect:
        return True
    # A signal to the whole group also ends a DataLoader's workers, perhaps a moment before ddprepro gets it.
    return raised.time > signalled_at - 0.5 and any("torch/utils/data/" in frame.file for frame in raised.frames)


def probe_error(recording: Recording) -> str | None:
    """Return the error of the probe's own that ended a process of the job, if there was one."""
    return next((fault.message for fault in recording.of(ProbeError) if fault.is_fatal), None)


@cached_per_recording
def _first_stops(recording: Recording) -> dict[int, float]:
    stops = [*recording.seen(StepLimitReached), *(seen for seen in recording.seen(ProbeError) if seen.event.is_fatal)]
    return {seen.node: seen.time for seen in sorted(stops, key=lambda seen: -seen.time)}


@cached_per_recording
def _ended_nodes(recording: Recording) -> list[int]:
    return [number for number, node in enumerate(recording.nodes) if node.ending not in ("exit", "cut_off")]


def _counts(failure: Failure, recording: Recording) -> bool:
    process = failure.process
    node = recording.nodes[process.node]
    # ddprepro itself is the cause of what follows --steps or an error in the probe.
    if failure.time >= _first_stops(recording).get(process.node, math.inf):
        return False
    # The job dealt with any failure of a helper, a worker or an earlier attempt; or it still might have.
    has_coped = node.has_not_failed or node.ending == "cut_off"
    if has_coped and (process.role not in ("rank", "launcher") or process.replaced):
        return False
    if node.interrupted_at:
        return not _comes_of_a_signal(failure, node.interrupted_at)
    # Where one node is interrupted, or ended by ddprepro, the others lose their peers.
    is_ended_elsewhere = any(other != process.node for other in _ended_nodes(recording)[:2])
    return not (is_ended_elsewhere and failure.is_after_effect)


@cached_per_recording
def first_failure(recording: Recording) -> Failure | None:
    return next((failure for failure in failures(recording.processes) if _counts(failure, recording)), None)


def recovered_from(recording: Recording) -> list[str]:
    """What went wrong before the restart, in a job that then finished."""
    if not all(node.has_not_failed for node in recording.nodes):
        return []
    return [failure.describe() for failure in failures(recording.processes) if failure.process.replaced][:1]
