"""What the rules about a proved deadlock have in common."""

from ddprepro.check.rule import Fault
from ddprepro.evidence.model import Wait
from ddprepro.evidence.recording import Recording
from ddprepro.evidence.waits import describe_waits


def is_in_a_step(wait: Wait) -> bool:
    return wait.call in ("backward", "DDP.forward")


def is_point_to_point(wait: Wait) -> bool:
    return wait.call in ("send", "recv", "send_object_list", "recv_object_list")


def had_less_data(leaver: Wait, stayer: Wait) -> bool:
    """By their DataLoaders' own counts."""
    most_seen = max(stayer.progress.batches or 0, stayer.progress.whole_pass or 0)
    return leaver.progress.exhausted and is_in_a_step(stayer) and most_seen > (leaver.progress.batches or 0)


def deadlock_fault(recording: Recording, location: str, why: str, case: str | None = None) -> Fault:
    ended = ", so the job was ended" if recording.deciding_node.ending == "deadlock" else ""
    return Fault(f"every rank waits for another{ended}", location, [*describe_waits(recording.deadlock), why], case)
