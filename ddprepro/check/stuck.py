"""What the rules about a proved deadlock have in common."""

from ddprepro.check.rule import Fault
from ddprepro.evidence.model import Wait
from ddprepro.evidence.recording import Recording
from ddprepro.evidence.waits import describe_waits


def is_in_a_step(wait: Wait) -> bool:
    return wait.call in ("backward", "DDP.forward")


def is_point_to_point(wait: Wait) -> bool:
    return wait.call in ("send", "recv", "send_object_list", "recv_object_list")


def deadlock_fault(recording: Recording, location: str, why: str, case: str | None = None) -> Fault:
    ended = ", so the job was ended" if recording.deciding_node.ending == "deadlock" else ""
    return Fault(f"every rank waits for another{ended}", location, [*describe_waits(recording.deadlock), why], case)
