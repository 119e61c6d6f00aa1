"""Findings about ranks that wait for each other."""

from collections.abc import Iterator
from pathlib import Path

from ddprepro.check.loops import early_exits
from ddprepro.check.observation import Finding, Observation, some_of
from ddprepro.evidence.model import Wait
from ddprepro.evidence.waits import describe_waits

_IN_A_STEP = ("backward", "DDP.forward")
_POINT_TO_POINT = ("send", "recv", "send_object_list", "recv_object_list")

# The case, the location of the fault, and the reason for thinking so.
_Cause = tuple[str | None, str, str]


def _in_one_place(waits: list[Wait]) -> bool:
    return len({(wait.call, wait.frame) for wait in waits}) == 1


def _why_one_left_the_loop(leaver: Wait, stayer: Wait, base: Path) -> _Cause:
    left, stayed = leaver.progress, stayer.progress
    exits = early_exits(stayer.frame, base)
    if "batches" not in left or "batches" not in stayed:
        if not exits:
            why = (
                "some ranks left the training loop first: they ran out of data, or stopped alone (early_stop_one_rank)"
            )
            return "uneven_inputs", stayer.frame.location, why
        why = f"some ranks left the training loop first: at {some_of(exits)}, or for want of data (uneven_inputs)"
    elif left["exhausted"] and stayed["batches"] > left["batches"]:
        why = f"rank {leaver.rank} ran out of data after {left['batches']} batches"
        return "uneven_inputs", stayer.frame.location, why
    elif left["exhausted"] and not stayed["exhausted"]:
        why = f"rank {leaver.rank} ended its data in fewer steps: it skipped a batch, or has fewer in each epoch"
        return "uneven_inputs", stayer.frame.location, why
    else:
        ways = f"; it can be left at {some_of(exits)}" if exits else ""
        why = f"rank {leaver.rank} left the loop, and not for want of data{ways}"
    return "early_stop_one_rank", exits[0] if len(exits) == 1 else stayer.frame.location, why


def _cause(waits: list[Wait], base: Path) -> _Cause:
    stepping = [wait for wait in waits if wait.call in _IN_A_STEP]
    elsewhere = [wait for wait in waits if wait.call not in _IN_A_STEP]
    if unanswered := [wait for wait in waits if wait.call in _POINT_TO_POINT]:
        return None, unanswered[0].frame.location, "a send or a recv returns only once its peer makes the opposite call"
    if _in_one_place(waits):
        why = "the ranks are on one line, but their calls do not match: look at the group, the source and the count"
        return None, waits[0].frame.location, why
    for wait in stepping:
        if wait.call == "DDP.forward" and wait.progress.get("evaluating"):
            why = "a forward in eval mode still broadcasts the buffers, and needs every rank"
            return "rank0_validation", wait.frame.location, why
    if not elsewhere:
        return None, waits[0].frame.location, "the ranks are in different parts of their training steps"
    if not stepping:
        odd = min(waits, key=lambda wait: (sum(other.frame == wait.frame for other in waits), wait.call == "barrier"))
        why = "the ranks are in different collectives, and each needs them all"
        return "rank0_only_collective", odd.frame.location, why
    if elsewhere[0].call != "barrier" and elsewhere[0].progress.get("exhausted") == 0:
        why = "only some ranks make this call, in the middle of an epoch"
        return "rank0_only_collective", elsewhere[0].frame.location, why
    return _why_one_left_the_loop(elsewhere[0], stepping[0], base)


def hangs(observation: Observation) -> Iterator[Finding]:
    if waits := observation.deadlock:
        case, location, why = _cause(waits, observation.base)
        message = "every rank waits for another" + (
            ", so the job was ended" if observation.ending == "deadlock" else ""
        )
        yield Finding(case, message, location, [*describe_waits(waits), why])
    elif observation.ending == "timeout":
        waits, message = observation.waits, "the time limit passed, with no deadlock proved"
        doubts = observation.doubts if all(wait.call for wait in waits) else []
        yield Finding(None, message, waits[0].frame.location if waits else None, describe_waits(waits) + doubts)
