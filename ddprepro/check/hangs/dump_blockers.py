"""Describe the ranks that hold the others up in Flight Recorder dumps, and what to look at on them."""

from ddprepro.check.grouping import group_by
from ddprepro.check.hangs.wait_graph import Blocker, find_blockers
from ddprepro.check.rule_result import RuleResult, location_of
from ddprepro.evidence.rank_states import describe_rank_states
from ddprepro.evidence.recording import Recording
from ddprepro.evidence.unfinished_calls import DumpedRank, UnfinishedCall
from ddprepro.text import format_ranks

_MAX_LINES = 8
_STOPPED_OR_SKIPPED = "Such a rank is busy or has stopped outside the collectives. It may also have skipped that call."
_SAME_ORDER_FIX = "Every rank must make the calls of its process groups, and in the same order as the other ranks."
_LOOK_AT_THE_GPU = (
    "Look for a CUDA error in the log of {ranks}, and for Xid errors in the host's `dmesg`. "
    "If the same GPU fails again with another rank on it, take it out of use."
)
_FIXES = {
    "not_issued": (
        "Read the end of the log of {ranks}, and check the host for lack of memory or a slow file system. "
        "If the job is still running, `ddprepro attach PID` on that host shows the line."
    ),
    "not_completed": _LOOK_AT_THE_GPU,
    "not_started": _LOOK_AT_THE_GPU,
    "no_dump": "Look for the dump of {ranks} on its own host. If there is none, read the end of its log, and `dmesg`.",
    "same_call": "Look at the GPUs of {ranks}, and at the network between them. NCCL_DEBUG=WARN prints network errors.",
}


def _describe_call(call: UnfinishedCall, caller: DumpedRank) -> str:
    """Return text such as "collective 8 (all_reduce) in a process group (ranks 0-1), at train.py:5"."""
    group = caller.groups[call.group]
    text = f"collective {call.number} ({call.operation})"
    if call.peer is not None:
        text = f"a {call.operation} {'to' if call.operation == 'send' else 'from'} rank {call.peer}"
    if len(group.members) < max(len(other.members) for other in caller.groups.values()) or group.description:
        text += f" in {group.description or 'a process group'} ({format_ranks(group.members)})"
    if call.frame:
        return f"{text}, at {call.frame.location}"
    return f"{text}, in a backward pass" if call.in_backward else text


def _describe_alike(alike: list[Blocker], dumps: dict[int, DumpedRank]) -> str:
    """Describe blockers that are of one kind, and that hold up the same call."""
    first, ranks = alike[0], [rank for blocker in alike for rank in blocker.ranks]
    names, callers = format_ranks(ranks), format_ranks(first.callers)
    call = _describe_call(first.call, dumps[(first.callers or ranks)[0]])
    if first.kind == "not_issued":
        has, waits = ("has" if len(ranks) == 1 else "have"), ("waits" if len(first.callers) == 1 else "wait")
        return f"{names.capitalize()} {has} no unfinished call, while {callers} {waits} in {call}."
    if first.kind == "not_completed":
        return f"The device of {names} did not complete {call}, although a peer did."
    if first.kind == "not_started":
        return f"The device of {names} did not start {call}, although that of {callers} did."
    if first.kind == "no_dump":
        return f"There is no usable dump of {names}, for which {callers} waited in {call}."
    return f"Every rank that takes part in {call} has issued it, but it did not complete."


def report_stopped_ranks(recording: Recording) -> RuleResult | None:
    """Return a result for the ranks that have stopped, or whose devices have, if the dumps show any."""
    blockers = [blocker for blocker in find_blockers(recording).all if blocker.kind in _FIXES]
    if not blockers:
        return None
    dumps = {dump.rank: dump for dump in recording.dumps}
    suspects = {rank for blocker in blockers for rank in blocker.ranks}
    groups = group_by(
        blockers, lambda blocker: (blocker.kind, blocker.call.group, blocker.call.number, blocker.call.peer)
    )
    evidence = [_describe_alike(alike, dumps) for alike in groups[:_MAX_LINES]]
    if any(blocker.kind == "not_issued" for blocker in blockers):
        evidence.append(_STOPPED_OR_SKIPPED)
    stacks = [state for state in recording.rank_states if state.rank in suspects]
    evidence += describe_rank_states(stacks)
    named = suspects.union(*(alike[0].callers for alike in groups[:_MAX_LINES]))
    if others := find_blockers(recording).held_up - named:
        evidence.append(
            f"The unfinished calls of {format_ranks(others)} wait for these ranks, directly or through others."
        )
    fixes = [
        _FIXES[alike[0].kind].format(ranks=format_ranks(rank for blocker in alike for rank in blocker.ranks))
        for alike in group_by(blockers, lambda blocker: _FIXES[blocker.kind])
    ]
    message = f"The dumps show that the job is waiting for {format_ranks(suspects)}."
    location = location_of(stacks[0].frame if stacks else blockers[0].call.frame)
    return RuleResult(message, location, evidence, fix=" ".join(fixes), suspect_ranks=sorted(suspects))


def report_skip(recording: Recording) -> RuleResult | None:
    """Return a result for ranks that have skipped a call, and now wait in another process group."""
    skip = next(iter(find_blockers(recording).of_kind("skipped")), None)
    if not skip:
        return None
    dumps, names = {dump.rank: dump for dump in recording.dumps}, format_ranks(skip.ranks)
    skipping = dumps[skip.ranks[0]]
    evidence = [
        f"{format_ranks(skip.callers)} in {_describe_call(skip.call, dumps[skip.callers[0]])}",
        f"rank {skipping.rank} in {_describe_call(skipping.unfinished[0], skipping)}",
        f"At this point, {names} always used the first of these process groups before.",
    ]
    message = f"The dumps show that {names} skipped a call, and went on to another process group."
    return RuleResult(message, location_of(skip.call.frame), evidence, fix=_SAME_ORDER_FIX, suspect_ranks=skip.ranks)


def report_cycle(recording: Recording) -> RuleResult | None:
    """Return a result for ranks that are in different calls and wait for each other, if the dumps show any."""
    cycle = next(iter(find_blockers(recording).of_kind("cycle")), None)
    if not cycle:
        return None
    dumps = [dump for dump in recording.dumps if dump.rank in cycle.ranks]
    by_call = group_by(dumps, lambda dump: _describe_call(dump.unfinished[0], dump))
    evidence = [
        f"{format_ranks(dump.rank for dump in alike)} in {_describe_call(alike[0].unfinished[0], alike[0])}"
        for alike in by_call[:_MAX_LINES]
    ]
    evidence.append(
        "Each of these calls needs a rank that is in another one. A rank skipped a call, or their order differs."
    )
    message = f"The dumps show that {format_ranks(cycle.ranks)} are waiting for each other."
    suspects = cycle.ranks if len(cycle.ranks) < len(recording.dumps) else []
    return RuleResult(message, location_of(cycle.call.frame), evidence, fix=_SAME_ORDER_FIX, suspect_ranks=suspects)
