from collections.abc import Iterator

from ddprepro.check import required_evidence
from ddprepro.check.hangs.collective_matching import collective_matches, compared_ranks
from ddprepro.check.hangs.final_stall import FinalStall, find_final_stall, own_failure
from ddprepro.check.rule import Rule
from ddprepro.check.rule_result import RuleResult
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import LOADER, describe_frame, describe_rank_states, is_waiting
from ddprepro.evidence.recording import Recording
from ddprepro.text import name_ranks

_MAX_WORKERS = 3


def _named(waits: list[RankState]) -> str:
    return name_ranks(wait.rank for wait in waits)


def _held_up_by(holders: list[RankState], has_waiters: bool) -> tuple[str, list[str]]:
    """The line to look at, and the evidence."""
    first = min(holders, key=lambda wait: not wait.workers)
    why = (
        f"the others wait for {_named(holders)}, outside any collective"
        if has_waiters
        else "no stack ends in a collective"
    )
    if first.inside != LOADER or not first.workers:
        return first.frame.location, [why]
    stacks = list(dict.fromkeys(tuple(stack) for stack in first.workers))[:_MAX_WORKERS]
    workers = [
        f"a DataLoader worker of rank {first.rank} is at {describe_frame(stack[-1])}"
        + "".join(f"; called from {frame.location}" for frame in reversed(stack[-4:-1]))
        for stack in stacks
    ]
    return stacks[0][-1].location, [why, *workers]


def _calls_awaited(recording: Recording, found: FinalStall) -> list[str]:
    """For ranks that have gone past the call that they wait for, as under NCCL."""
    beyond = {wait.rank for wait in found.waiting if not wait.call}
    partings = [lineup.shortfall for lineup in collective_matches(recording) if lineup.shortfall]
    return [
        f"{side.name} made {side.call.name} at {describe_frame(side.call.site.frame)}, which cannot complete"
        for parting in partings[:3]
        for side in parting.sides[-2:]
        if side.call and beyond.intersection(side.ranks) and not parting.is_of_new_groups
    ]


def _explain(recording: Recording, found: FinalStall) -> tuple[str, list[str]]:
    missing = [f"not seen: {name_ranks(found.missing)}"] if found.missing else []
    if found.holders:
        location, evidence = _held_up_by(found.holders, bool(found.waiting))
        is_by_stacks_alone = recording.is_attached and not compared_ranks(recording)
        if is_by_stacks_alone and any(wait.progress.accelerated for wait in found.holders):
            evidence[0] = "on a GPU, a rank waits for a collective in a later line, so the stacks do not show the call"
            evidence.append("its Flight Recorder dump does, as does a run under ddprepro check")
        elif recording.is_attached and any(".wait(" in wait.frame.source for wait in found.holders):
            evidence[0] = "a native wait() has no frame, so the stacks do not show whether it waits for a collective"
            evidence.append("a run under ddprepro check does show that")
        return location, [*_calls_awaited(recording, found), *evidence, *missing]
    location = found.waits[0].frame.location
    if any(wait.inside == "init_process_group" for wait in found.waits):
        if found.missing:
            return location, [
                f"{name_ranks(found.missing)} did not reach init_process_group here, and may be elsewhere"
            ]
        return location, [
            "every rank has come, and yet they do not meet: compare their addresses, ports and interfaces"
        ]
    if found.missing:
        return location, [f"every rank that was seen is waiting; {missing[0]}, so look there"]
    if compared_ranks(recording) and not any(
        lineup.clash or lineup.shortfall for lineup in collective_matches(recording)
    ):
        return location, [
            "every rank has made the same calls, so it is the transfer or the device that does not finish"
        ]
    return location, ["every rank that was seen is waiting, and the stacks do not tell for what"]


def _that_lasted(recording: Recording, found: FinalStall) -> Iterator[RuleResult]:
    failure, node = own_failure(recording), recording.deciding_node
    # A short stall counts only if something ended the job for it, and a rank can be named.
    is_cut_short = bool(found.holders and found.waiting) and not failure and node.ending != "cut_off"
    if found.is_long or is_cut_short:
        location, evidence = _explain(recording, found)
        message = f"no progress for {found.seconds:.0f} s" if found.seconds else "the stacks show where the ranks are"
        yield RuleResult(
            message, location, [*describe_rank_states(found.waits), *evidence], subject="the stall" if failure else None
        )


def _that_ended(recording: Recording) -> Iterator[RuleResult]:
    stalls = [stall for node in recording.nodes for stall in node.stalls if stall.is_long]
    for stall in stalls if not find_final_stall(recording) else [stall for stall in stalls if stall.is_over]:
        holders = [wait for wait in stall.waits if not is_waiting(wait)]
        location, evidence = stall.waits[0].frame.location, list[str]()
        if holders:
            location, evidence = _held_up_by(holders, len(holders) < len(stall.waits))
        message = f"no progress for {stall.seconds:.0f} s, and then the job went on"
        yield RuleResult(message, location, [*describe_rank_states(stall.waits), *evidence], is_advice=True)


def find(recording: Recording) -> Iterator[RuleResult]:
    if found := find_final_stall(recording):
        yield from _that_lasted(recording, found)
    yield from list({fault.location: fault for fault in _that_ended(recording)}.values())[:3]


RULE = Rule(
    id="stalled",
    kind="hang",
    title="No rank makes progress",
    explanation="""\
For `--stall` seconds, no rank made a collective call, a transfer, a backward pass or a step, or took a batch. This
names the ranks outside any collective, for which the others wait. For one that waits for its DataLoader, the line is
the worker's.

A stall that ends by itself, such as a long save, is advice. One of 5 s or more is a finding if a watchdog, a time limit
or a signal ends the job while one rank holds up the rest; that rank may only have been slow.""",
    checks="stalls",
    needs=required_evidence.PLACES,
    supersedes=("time_limit_passed", "job_failed"),
    example="""\
stalled at train.py:15
  no progress for 8 s
  rank 0 in backward at train.py:11: model(inputs).pow(2).mean().backward()
  rank 1 in DataLoader at train.py:17: for inputs in DataLoader(Samples(data), 8, num_workers=1, ...
  the others wait for rank 1, outside any collective
  a DataLoader worker of rank 1 is at train.py:15: time.sleep(600 * (rank == 1 and index == 20))""",
    find=find,
)
