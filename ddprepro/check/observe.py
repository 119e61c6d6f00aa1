"""Running the user's command, unchanged, under the probe, and gathering what it left."""

import contextlib
import shutil
import signal
from collections.abc import Callable
from pathlib import Path

import psutil

from ddprepro.check import scratch
from ddprepro.check.command import Command
from ddprepro.check.observation import CheckEnding, CheckRequest, Leftover, Observation
from ddprepro.check.watch import Watch
from ddprepro.environment.variables import EVIDENCE_VARIABLE, with_probe
from ddprepro.errors import UsageError
from ddprepro.evidence.processes import read_processes
from ddprepro.text import one_line


def _start(request: CheckRequest, folder: Path) -> Command:
    if not shutil.which(request.command[0]):
        hint = "; to run a script, write: ddprepro check -- python FILE" if request.command[0].endswith(".py") else ""
        raise UsageError(f"'{request.command[0]}' is not a command that can be run{hint}")
    variables = with_probe(request.variables) | {
        EVIDENCE_VARIABLE: str(folder),
        "DDPREPRO_CHECK": "1",
        "DDPREPRO_STEPS": str(request.steps or ""),
        "DDPREPRO_NO_PYTHONPATH": "" if request.variables.get("PYTHONPATH") else "1",
    }
    return Command(request.command, variables, folder, request.stdout_to_stderr)


def _describe_leftovers(pids: list[int]) -> list[Leftover]:
    leftovers = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            leftovers.append(Leftover(pid, one_line(" ".join(psutil.Process(pid).cmdline()), 120)))
    return leftovers


def observe_command(request: CheckRequest, notify: Callable[[str], None]) -> Observation:
    base = Path("/proc/self/cwd").readlink()  # unlike cwd(), it has an answer for a folder that was removed
    with scratch.scratch_folder() as folder:
        command, watch = _start(request, folder), Watch(request, folder, base, notify)
        forced = watch.wait_for(command)
        returncode = None if forced else command.outcome.returncode
        # Read before the job is ended, which causes failures of its own.
        processes, events = read_processes(folder, returncode, base), scratch.events_by_kind(folder)
        if forced:
            notify(f"ddprepro: ending the job ({forced}); any error that it prints now is an after-effect")
            command.end()
        outcome = command.outcome
        own_ending: CheckEnding = "steps" if "stopped" in events or scratch.has_reached_its_steps(folder) else "exit"
        evidence_lost = scratch.why_evidence_was_lost(folder)

    if watch.fault:
        events.setdefault("probe_fault", []).append({"topic": "stacks", "message": watch.fault})
    # A job may take these two as a cue to save a checkpoint, and carry on.
    if_it_failed = (signal.SIGHUP, signal.SIGQUIT) if returncode else ()
    interrupted_at = command.last_signalled(signal.SIGINT, signal.SIGTERM, *if_it_failed)
    return Observation(
        ending=forced or ("interrupted" if interrupted_at else own_ending),
        base=base,
        returncode=returncode,
        job_status=outcome.returncode if outcome.returncode >= 0 else 128 - outcome.returncode,
        processes=processes,
        waits=watch.waits if forced else watch.waits_before_interruption,
        deadlock=[] if returncode == 0 and not interrupted_at else watch.deadlock,
        doubts=watch.proof.doubts,
        obstacles=list(watch.proof.obstacles.values()),
        events=events,
        stderr=outcome.stderr,
        interrupted_at=interrupted_at,
        died_of_ctrl_c=command.had_ctrl_c and returncode == -signal.SIGINT,
        left_running=_describe_leftovers(outcome.left_running),
        evidence_lost=evidence_lost,
    )
