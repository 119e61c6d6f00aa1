"""What one script's run left behind, from which its verdict is made."""

from dataclasses import dataclass, field
from pathlib import Path
from time import time
from typing import Literal

from ddprepro.evidence.events import EventLog, read_published, typed
from ddprepro.evidence.model import Process, RankState
from ddprepro.evidence.processes import processes_in
from ddprepro.probe.protocol import EVENTS, TrainingVerification

Ending = Literal["exit", "timeout", "deadlock", "flood"]


@dataclass(frozen=True)
class Output:
    done_ranks: list[int] = field(default_factory=list)
    measurements: dict[str, list[float]] = field(default_factory=dict)
    stderr_matches: dict[str, str] = field(default_factory=dict)  # the text that each declared pattern found
    stderr_tail: str = ""


@dataclass(frozen=True)
class ScriptEvidence:
    ending: Ending
    returncode: int | None
    seconds: float = 0.0
    warm: bool = False
    processes: list[Process] = field(default_factory=list)
    waits: list[RankState] = field(default_factory=list)
    output: Output = field(default_factory=Output)


def read_processes(folder: Path, returncode: int | None, base: Path) -> list[Process]:
    processes = processes_in(EventLog(folder / EVENTS, base).new_events(), returncode, time())
    for process in processes:
        learning = read_published(folder / f"{process.pid}.learning")
        process.learning = (
            TrainingVerification(unreadable=True) if learning is None else typed(TrainingVerification, learning)
        )
        process.steps = read_published(folder / f"{process.pid}.steps") or 0
    return processes
