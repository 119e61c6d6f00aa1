"""No rank made progress for `--stall` seconds.

Progress means that a rank calls a collective, sends or receives data, runs a backward pass, takes a step or fetches a
batch. The finding names the stragglers: the ranks that are not in a collective, and that the other ranks are waiting
for. If a straggler is waiting for its DataLoader, the finding points to the line that the worker is running.

If the job recovers from the stall, as after a slow checkpoint save, this rule only gives advice. A shorter stall, of at
least 5 s, is a finding if a watchdog, a time limit or a signal stops the job while the ranks wait for a straggler. That
straggler may only have been slow.

In Flight Recorder dumps, this rule follows the waits across process groups, and names the ranks that wait for no other
rank. It says whether such a rank has stopped issuing calls, or its device has stopped completing them.
"""

from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import blocking_mismatches, collective_matches, compared_ranks
from ddprepro.check.hangs.dump_blockers import report_stopped_ranks
from ddprepro.check.hangs.final_stall import FinalStall, find_final_stall, independent_failure
from ddprepro.check.hangs.timeout_positions import describe_other_processes
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import IN_DATALOADER, describe_frame, describe_rank_states, is_waiting
from ddprepro.evidence.recording import Recording
from ddprepro.text import format_ranks

_MAX_WORKER_STACKS = 3


def _explain_stragglers(stragglers: list[RankState], others_wait: bool) -> tuple[str, list[str]]:
    """Return the line to look at, and the evidence. If a straggler waits for its DataLoader, the line is a worker's."""
    straggler = min(stragglers, key=lambda state: not state.workers)
    evidence = ["No rank's stack shows a collective."]
    if others_wait:
        names = format_ranks(state.rank for state in stragglers)
        verb = "is" if len(stragglers) == 1 else "are"
        evidence = [f"The other ranks are waiting for {names}, which {verb} not in any collective."]
    if straggler.inside != IN_DATALOADER or not straggler.workers:
        return straggler.frame.location, evidence
    stacks = list(dict.fromkeys(map(tuple, straggler.workers)))[:_MAX_WORKER_STACKS]
    for stack in stacks:
        callers = "".join(f"; called from {frame.location}" for frame in reversed(stack[-4:-1]))
        evidence.append(f"DataLoader worker of rank {straggler.rank} at {describe_frame(stack[-1])}{callers}")
    return stacks[0][-1].location, evidence


def _describe_pending_collectives(recording: Recording, stall: FinalStall) -> list[str]:
    """Describe the collectives that ranks are waiting for although their stacks are past the call, as under NCCL."""
    ranks_past_call = {state.rank for state in stall.waiting if not state.call}
    mismatches = [match.missing for match in collective_matches(recording) if match.missing]
    return [
        f"The {side.collective.name} of {side.name} cannot complete: {describe_frame(side.collective.site.frame)}"
        for mismatch in mismatches[:3]
        for side in mismatch.sides[-2:]
        if side.collective and ranks_past_call.intersection(side.ranks) and not mismatch.is_in_new_group_calls
    ]


def _explain_all_waiting(recording: Recording, stall: FinalStall) -> str:
    """Return the reason for a stall in which every rank that was seen is waiting for other ranks."""
    unseen = format_ranks(stall.unseen_ranks)
    if any(state.inside == "init_process_group" for state in stall.states):
        if stall.unseen_ranks:
            return f"{unseen.capitalize()} did not reach init_process_group here, and may be on another node."
        advice = "Compare their addresses, ports and network interfaces."
        return f"All ranks reached init_process_group, but the rendezvous did not finish. {advice}"
    if stall.unseen_ranks:
        return f"Every rank that ddprepro could see is waiting. It could not see {unseen}, so look there."
    if compared_ranks(recording) and not blocking_mismatches(recording):
        return "Every rank has called the same collectives, so the data transfer or the device is not finishing."
    return "Every rank that ddprepro could see is waiting, but the stacks do not show for what."


def _explain_final_stall(recording: Recording, stall: FinalStall) -> tuple[str, list[str]]:
    """Return the line to look at, and the evidence."""
    if not stall.stragglers:
        return stall.states[0].frame.location, [_explain_all_waiting(recording, stall)]
    on_host = [state for state in stall.stragglers if not state.waits_for_device]
    others_wait = bool(stall.waiting) or 0 < len(on_host) < len(stall.stragglers)
    location, evidence = _explain_stragglers(on_host or stall.stragglers, others_wait)
    if not (on_host or compared_ranks(recording)):
        evidence[0] = "On a GPU, a rank waits for a collective at a later line, so its stack does not show the call."
        evidence.append("To see the collective, use Flight Recorder dumps, or run the job under ddprepro check.")
    elif recording.is_attached and any(".wait(" in state.frame.source for state in stall.stragglers):
        evidence[0] = "A native wait() has no Python frame, so the stack does not show if it waits for a collective."
        evidence.append("To find out, run the job under ddprepro check.")
    if stall.unseen_ranks:
        evidence.append(f"ddprepro could not see {format_ranks(stall.unseen_ranks)}.")
    return location, _describe_pending_collectives(recording, stall) + evidence


def _suspects(stall: FinalStall) -> list[int]:
    """Return the ranks that the others wait for. A rank on a GPU may be waiting although its stack does not show it."""
    stragglers = [state for state in stall.stragglers if not state.waits_for_device]
    if stragglers and len(stragglers) < len(stall.states):
        return [state.rank for state in stragglers]
    return [] if stall.stragglers else stall.unseen_ranks


def _advise_on_past_stalls(recording: Recording) -> Iterator[RuleResult]:
    """Yield advice for each long stall from which the job recovered."""
    for stall in (stall for node in recording.nodes for stall in node.stalls):
        if stall.is_long and (stall.is_over or not find_final_stall(recording)):
            location = stall.waits[0].frame.location
            evidence: list[str] = []
            if stragglers := [state for state in stall.waits if not is_waiting(state)]:
                location, evidence = _explain_stragglers(stragglers, len(stragglers) < len(stall.waits))
            suspects = [state.rank for state in stragglers] if len(stragglers) < len(stall.waits) else []
            message = f"No rank made progress for {stall.seconds:.0f} s. The job then continued."
            evidence = describe_rank_states(stall.waits) + evidence
            yield RuleResult(message, location, evidence, is_advice=True, suspect_ranks=suspects)


def find(recording: Recording) -> Iterator[RuleResult]:
    """Report a final stall that was long. A short one counts only if the job was stopped in it with a straggler."""
    if stopped_ranks := report_stopped_ranks(recording):
        yield stopped_ranks
        return
    stall = find_final_stall(recording)
    failure = independent_failure(recording)
    was_stopped = not failure and recording.deciding_node.ending != "cut_off"
    if stall and (stall.is_long or (was_stopped and stall.stragglers and stall.waiting)):
        location, evidence = _explain_final_stall(recording, stall)
        message = "The stacks show where each rank was at one moment."
        if stall.seconds:
            message = f"No rank made progress for {stall.seconds:.0f} s."
        subject = "stall" if failure else None  # so that the result does not supersede that failure
        evidence = describe_rank_states(stall.states) + describe_other_processes(recording) + evidence
        yield RuleResult(message, location, evidence, subject=subject, suspect_ranks=_suspects(stall))
    yield from list({result.location: result for result in _advise_on_past_stalls(recording)}.values())[:3]


RULE = Rule(
    kind="hang",
    title="No rank makes progress",
    checks="stalls",
    needs=required_evidence.STACK_SNAPSHOTS,
    supersedes=("time_limit_passed", "job_failed"),
    example="""\
stalled at train.py:15
  No rank made progress for 8 s.
  rank 0 in backward at train.py:11: model(inputs).pow(2).mean().backward()
  rank 1 in DataLoader at train.py:17: for inputs in DataLoader(Samples(data), 8, num_workers=1, ...
  The other ranks are waiting for rank 1, which is not in any collective.
  DataLoader worker of rank 1 at train.py:15: time.sleep(600 * (rank == 1 and index == 20))""",
)
