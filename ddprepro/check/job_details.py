"""Collects what an HTML report shows beside the findings: the ranks' stacks, collectives and source lines."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ddprepro.check.first_failure import reported_failures
from ddprepro.check.grouping import group_by
from ddprepro.check.hangs.collective_grid import grid_at_mismatch, last_collectives
from ddprepro.check.hangs.final_stall import find_final_stall
from ddprepro.check.hangs.timeout_positions import ranks_without_snapshots
from ddprepro.check.report import Finding, JobDetails, RankMessage, RankStack
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.collectives import UNKNOWN_FRAME
from ddprepro.evidence.model import RankState
from ddprepro.evidence.recorded_frames import frames_in, split_location
from ddprepro.evidence.recording import Recording
from ddprepro.text import one_line

_MAX_STACKS = 32
_MAX_MESSAGES = 4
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
    for index, failure in enumerate(reported_failures(recording)):
        process, raised = failure.process, failure.raised
        if raised and not (index and failure.is_secondary and process.role == "launcher"):  # It only repeats a rank's.
            ranks = [process.rank] if process.role == "rank" and process.rank is not None else []
            text = f"raised {raised.type}" + (", which is a secondary error" if failure.is_secondary else "")
            message = RankMessage(ranks, raised.message[:_MAX_MESSAGE_CHARACTERS])
            yield RankStack(ranks, "" if ranks else process.name, text, raised.frames, [message])
    for state in _last_states(recording):
        call = state.call or state.inside
        frames = state.stack or ([] if state.frame == UNKNOWN_FRAME else [state.frame])
        yield RankStack([state.rank], "", f"in {one_line(call)}" if call else "not in a distributed call", frames)
        for worker in state.workers:
            yield RankStack([state.rank], "a DataLoader worker of", "fetching a batch", worker)


def _ranks_of(parts: Sequence[RankStack | RankMessage]) -> list[int]:
    return sorted({rank for part in parts for rank in part.ranks})


def _joined(stacks: list[RankStack]) -> RankStack:
    """Join equal stacks. Their exceptions may still have different messages."""
    by_text = group_by((message for stack in stacks for message in stack.messages), lambda each: each.message)
    messages = [RankMessage(_ranks_of(alike), alike[0].message) for alike in by_text[:_MAX_MESSAGES]]
    return replace(stacks[0], ranks=_ranks_of(stacks), messages=messages, other_messages=len(by_text) - len(messages))


def _folded_stacks(recording: Recording) -> list[RankStack]:
    def key(stack: RankStack) -> tuple[object, ...]:
        return stack.process, stack.text, *((frame.file, frame.line) for frame in stack.frames)

    return list(map(_joined, group_by(_stacks(recording), key)))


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
    files = {split_location(finding.location)[0] for _, finding in reported if finding.location}
    files |= {frame.file for stack in shown for frame in stack.frames}
    return JobDetails(
        command=recording.deciding_node.command,
        mismatches=mismatches,
        last_collectives=grids,
        other_groups=other_groups,
        stacks=shown,
        other_stacks=len(stacks) - len(shown),
        frames=frames_in([*recording.nodes, *(logged.event for logged in recording.events)], files),
    )
