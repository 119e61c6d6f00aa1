"""Say where the processes that wrote no stack snapshot were when --timeout expired."""

from collections.abc import Iterator

from ddprepro.check.grouping import group_by
from ddprepro.evidence.model import Process, RankState
from ddprepro.evidence.rank_states import describe_frame, rank_state_from_stack, user_frames
from ddprepro.evidence.recording import ProcessStack, Recording, cached_per_recording
from ddprepro.probe.protocol import Frame

_MAX_LINES = 8


def _with_roles(recording: Recording) -> Iterator[tuple[ProcessStack, Process]]:
    processes = {(process.node, process.pid): process for process in recording.processes}
    for index, node in enumerate(recording.nodes):
        for stack in node.stacks_at_timeout:
            yield stack, processes.get((index, stack.pid), Process())


@cached_per_recording
def ranks_without_snapshots(recording: Recording) -> list[RankState]:
    """Return the states of the ranks that were read from outside, such as those before init_process_group."""
    states: dict[int, RankState] = {}
    known = {state.rank for state in recording.rank_states}
    for stack, process in _with_roles(recording):
        if stack.frames and process.role == "rank" and process.rank is not None and process.rank not in known:
            state = rank_state_from_stack(stack.frames, process.rank, process.world_size or 0, stack.pid)
            states.setdefault(process.rank, state)
    return list(states.values())


def _other_processes(recording: Recording) -> list[tuple[ProcessStack, Process]]:
    """Return the processes that have no rank state. A launcher is left out if its ranks have one."""
    ranks = recording.rank_states + ranks_without_snapshots(recording)
    pids = {state.pid for state in ranks}
    others = [(stack, process) for stack, process in _with_roles(recording) if stack.pid not in pids]
    return [(stack, process) for stack, process in others if not (ranks and process.role == "launcher")]


def first_user_frame(recording: Recording) -> Frame | None:
    """Return the line of the user's code in which one of the other processes was."""
    stacks = (user_frames(stack.frames) for stack, _ in _other_processes(recording))
    return next((frames[-1] for frames in stacks if frames), None)


def _describe_position(stack: ProcessStack) -> str:
    if stack.frames:
        return f"at {describe_frame((user_frames(stack.frames) or stack.frames)[-1])}"
    return f"was running, but its stack could not be read: {stack.problem}" if stack.problem else "was running"


def describe_other_processes(recording: Recording) -> list[str]:
    """Return one line for each position, such as "process 41 (python train.py) at train.py:3: time.sleep(600)"."""
    lines = []
    stacks = (stack for stack, _ in _other_processes(recording))
    for first, *rest in group_by(stacks, lambda stack: (stack.command, _describe_position(stack))):
        more = f" and {len(rest)} more" if rest else ""
        lines.append(f"process {first.pid}{more} ({first.command}) {_describe_position(first)}")
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES} more positions"]
    return lines
