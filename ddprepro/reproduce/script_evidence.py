"""The evidence from one run of a script, on which its verdict is based."""

from dataclasses import dataclass, field
from pathlib import Path
from time import time
from typing import Literal

from ddprepro.evidence.events import EventLog, read_json_file, validate_as
from ddprepro.evidence.finding import Finding
from ddprepro.evidence.model import Process, RankState
from ddprepro.evidence.process_roles import processes_in
from ddprepro.probe.protocol import EVENTS, TrainingVerification

Ending = Literal["exit", "steps", "timeout", "deadlock", "flood"]  # "flood": the script printed too much


@dataclass(frozen=True)
class ScriptOutput:
    """The parts of a script's stdout and stderr that affect its verdict."""

    done_ranks: list[int] = field(default_factory=list)
    measurements: dict[str, list[float]] = field(default_factory=dict)
    stderr_matches: dict[str, str] = field(default_factory=dict)  # the text that each declared pattern matched
    stderr_tail: str = ""


@dataclass(frozen=True)
class ScriptEvidence:
    """How a script ended, what the probe recorded in its processes, and what it printed.

    `waits` holds the state of each rank at the time when ddprepro killed the script.
    """

    ending: Ending
    returncode: int | None
    seconds: float = 0.0
    warm: bool = False
    processes: list[Process] = field(default_factory=list)
    waits: list[RankState] = field(default_factory=list)
    output: ScriptOutput = field(default_factory=ScriptOutput)
    findings: list[Finding] = field(default_factory=list)  # of the rules that the case names
    unchecked_rules: list[str] = field(default_factory=list)  # those of its rules that did not have enough data


def read_processes(folder: Path, returncode: int | None, base: Path) -> list[Process]:
    """Read the probe's record of each process, with its step count and the result of the training checks."""
    processes = processes_in(EventLog(folder / EVENTS, base).new_events(), returncode, time())
    for process in processes:
        checks = read_json_file(folder / f"{process.pid}.learning")
        process.training = validate_as(TrainingVerification, {"unreadable": True} if checks is None else checks)
        process.steps = read_json_file(folder / f"{process.pid}.steps") or 0
    return processes
