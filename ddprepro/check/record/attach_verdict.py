"""Deciding for `attach` whether the ranks of one node make progress together, given what each of them did."""

from dataclasses import dataclass, field

from ddprepro.check.record.attach_progress import Activity
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_waiting
from ddprepro.text import format_ranks


@dataclass(frozen=True)
class NodeVerdict:
    """Whether the ranks have stalled, and a sentence about what the watch could not show."""

    has_stalled: bool = False
    undecided_ranks: list[int] = field(default_factory=list)  # If there are any, ddprepro cannot tell.
    remark: str = ""


def judge_job(states: list[RankState], activities: dict[int, Activity], seconds: float) -> NodeVerdict:
    """Judge the ranks. One that only wakes from a sleep counts as progress unless it keeps another rank waiting."""
    waiting = [state.rank for state in states if is_waiting(state) or state.waits_for_device]
    blocked = [rank for rank in waiting if activities[rank] is Activity.IDLE]
    counts_as_progress = {Activity.WORKING} if blocked else {Activity.WORKING, Activity.WAKING}
    if active := [rank for rank, activity in activities.items() if activity in counts_as_progress]:
        remark = (
            f"While {format_ranks(active)} kept working, {format_ranks(blocked)} waited the whole time. "
            "ddprepro cannot tell whether that work will finish."
        )
        return NodeVerdict(remark=remark if blocked else "")
    if unknown := [rank for rank, activity in activities.items() if activity is Activity.UNKNOWN]:
        remark = (
            f"For {seconds:.0f} s, {format_ranks(unknown)} stayed in one line of a loop, and may have waited for a GPU "
            "there once or in every iteration. The loop has no counter that is a local variable of a function. To find "
            "out, see whether the job's log still grows, or run the job under ddprepro check."
        )
        return NodeVerdict(undecided_ranks=unknown, remark=remark)
    remark = (
        f"The job was watched for only {seconds:.0f} s, so a slow operation, such as saving a checkpoint, "
        "also looks like a hang. Run attach again to see whether the job has continued."
    )
    return NodeVerdict(has_stalled=True, remark=remark)
