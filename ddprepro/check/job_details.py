"""Collects what an HTML report shows beside the findings: the ranks' stacks, collectives and source lines."""

from collections.abc import Iterator
from dataclasses import astuple, replace

from ddprepro.check.first_failure import reported_failures
from ddprepro.check.grouping import group_by
from ddprepro.check.hangs.collective_grid import grid_at_mismatch, last_collectives
from ddprepro.check.hangs.final_stall import find_final_stall
from ddprepro.check.hangs.timeout_positions import ranks_without_snapshots
from ddprepro.check.report import Finding, JobDetails, RankStack
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.collectives import UNKNOWN_FRAME
from ddprepro.evidence.model import RankState
from ddprepro.evidence.recorded_frames import file_of, frames_in
from ddprepro.evidence.recording import Recording
from ddprepro.text import one_line

_MAX_STACKS = 32
_MAX_MESSAGE_CHARACTERS = 2000


def _last_states(recording: Recording) -> list[RankState]:
    """Return where the ranks were when the job hung or was stopped. The last snapshot of any other job is arbitrary."""
    if recording.deadlock:
        return recording.deadlock
    if stall := find_final_stall(recording):
        return stall.states
    is_unfinished = recording.deciding_node.ending not in ("exit", "steps")
    return recording.rank_states + ranks_without_snapshots(recording) if is_unfinished else []


def _stacks(recording: Recording) -> Iterator[RankStack]:
    """Yield the tracebacks, with the root cause first, and then the stacks. Each is that of one process."""
    for failure in reported_failures(recording):
        if raised := failure.raised:
            process = failure.process
            rank = process.rank if process.role == "rank" else None
            text = f"raised {raised.type}" + (", which is a secondary error" if failure.is_secondary else "")
            message = raised.message[:_MAX_MESSAGE_CHARACTERS]
            if rank is None:
                yield RankStack([], process.name, text, raised.frames, message)
            else:
                yield RankStack([rank], "", text, raised.frames, message)
    for state in _last_states(recording):
        call = state.call or state.inside
        frames = state.stack or ([] if state.frame == UNKNOWN_FRAME else [state.frame])
        yield RankStack([state.rank], "", f"in {one_line(call)}" if call else "not in a distributed call", frames)
        for worker in state.workers:
            yield RankStack([state.rank], "a DataLoader worker of", "fetching a batch", worker)


def _folded_stacks(recording: Recording) -> list[RankStack]:
    """Join the ranks that have the same stack. Their messages may differ, so the first one is kept."""

    def key(stack: RankStack) -> tuple[object, ...]:
        return stack.process, stack.text, *map(astuple, stack.frames)

    return [
        replace(alike[0], ranks=sorted({rank for stack in alike for rank in stack.ranks}))
        for alike in group_by(_stacks(recording), key)
    ]


def job_details(recording: Recording, reported: list[tuple[RuleResult, Finding]]) -> JobDetails:
    """`reported` has the findings and then the advice, each with the result that it was made from."""
    mismatches = [grid_at_mismatch(result.mismatch) if result.mismatch else None for result, _ in reported]
    grids, other_groups = last_collectives(recording)
    stacks = _folded_stacks(recording)
    # If there are too many stacks, those of the root cause, of the suspect ranks and of several ranks are kept.
    suspects = {rank for _, finding in reported for rank in finding.suspect_ranks}
    ranked = sorted(stacks[1:], key=lambda stack: (suspects.isdisjoint(stack.ranks), len(stack.ranks) <= 1))
    kept = {id(stack) for stack in [*stacks[:1], *ranked][:_MAX_STACKS]}
    shown = [stack for stack in stacks if id(stack) in kept]
    files = {file_of(finding.location) for _, finding in reported if finding.location}
    files |= {frame.file for stack in shown for frame in stack.frames}
    return JobDetails(
        command=recording.deciding_node.command,
        mismatches=mismatches,
        last_collectives=grids,
        other_groups=other_groups,
        stacks=shown,
        other_stacks=len(stacks) - len(shown),
        frames=frames_in([*recording.nodes, *recording.events], files),
    )
