"""Running the user's command, unchanged, under the probe, to make a Recording."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ddprepro.check.record import scratch_folder
from ddprepro.check.record.job_monitor import Watch
from ddprepro.check.record.open_files import wait_for_saves
from ddprepro.check.record.options import Request
from ddprepro.check.record.recorder import Recorder
from ddprepro.check.record.step_limit import end_at_step_limit
from ddprepro.check.record.supervised_command import Command, Outcome
from ddprepro.errors import UsageError
from ddprepro.evidence.recording import LeftoverProcess, Node, Recording
from ddprepro.masking import Masker
from ddprepro.probe import protocol
from ddprepro.process.variables import with_probe
from ddprepro.text import one_line, printable


@dataclass(frozen=True)
class Launched:
    recording: Recording
    job_status: int  # as a shell would give it, whoever ended the job
    died_of_ctrl_c: bool
    recording_problem: str | None


def _require_runnable(request: Request) -> None:
    name = request.command[0]
    path = os.path.join(request.cwd, name) if request.cwd and "/" in name else name
    if not shutil.which(path, path=request.variables.get("PATH")):
        hint = "; to run a script, write: ddprepro check -- python FILE" if name.endswith(".py") else ""
        raise UsageError(f"'{name}' is not a command that can be run{hint}")


def _variables(request: Request, folder: Path) -> dict[str, str]:
    return with_probe(request.variables) | {
        protocol.FOLDER_VARIABLE: str(folder),
        protocol.CHECK_VARIABLE: "1",
        protocol.STEPS_VARIABLE: str(request.steps or ""),
        protocol.RECORDING_VARIABLE: "1" if request.keep_in else "",
        "DDPREPRO_NO_PYTHONPATH": "" if request.variables.get("PYTHONPATH") else "1",
    }


def _leftovers(outcome: Outcome, masker: Masker) -> list[LeftoverProcess]:
    leftovers = []
    for pid in outcome.left_running:
        with contextlib.suppress(psutil.Error):
            leftovers.append(
                LeftoverProcess(pid, one_line(" ".join(masker.command(psutil.Process(pid).cmdline())), 120))
            )
    return leftovers


def _after_its_own_end(node: Node, command: Command, watch: Watch, folder: Path) -> Node:
    returncode = command.outcome.returncode
    # A job may take these two as a cue to save a checkpoint, and carry on.
    if_it_failed = (signal.SIGHUP, signal.SIGQUIT) if returncode else ()
    interrupted_at = command.last_signalled(signal.SIGINT, signal.SIGTERM, *if_it_failed)
    return replace(
        node,
        ending="interrupted" if interrupted_at else "steps" if scratch_folder.has_reached_its_steps(folder) else "exit",
        returncode=returncode,
        interrupted_at=interrupted_at,
        waits=watch.waits_before_interruption,
        deadlock=node.deadlock if returncode or interrupted_at else [],
    )


def launch(request: Request, notify: Callable[[str], None], likely_cause: Callable[[Recording], list[str]]) -> Launched:
    _require_runnable(request)
    # Unlike cwd(), the link has an answer for a folder that was removed.
    base = request.cwd.resolve() if request.cwd else Path("/proc/self/cwd").readlink()
    masker = Masker(request.command, request.variables)
    unfinished = Node("cut_off", socket.gethostname(), list(map(printable, masker.command(request.command))))

    def notify_masked(notice: str) -> None:
        notify(masker.text(notice))

    with scratch_folder.scratch_folder() as folder:
        watch = Watch(request, folder, base, notify_masked)
        recorder = Recorder(folder, base, request.keep_in, watch.rings, masker, notify)
        watch.likely_cause = lambda: likely_cause(recorder.so_far(watch.describe(unfinished)))
        recorder.keep_up(unfinished)
        with Command(request, _variables(request, folder), folder) as command:
            forced = watch.wait_for(command, after_each_look=lambda: recorder.keep_up(watch.describe(unfinished)))
            node = replace(watch.describe(unfinished), ended_at=time.time())
            node = replace(node, ending=forced) if forced else _after_its_own_end(node, command, watch, folder)
            if forced == "steps":
                is_interrupted = functools.partial(watch.is_interrupted, command)
                node = replace(node, left_open=end_at_step_limit(command.pid, folder, notify_masked, is_interrupted))
            recorder.stop_reading(node)  # before SIGTERM is sent, which causes failures of its own
            if forced in ("deadlock", "timeout"):
                notify(f"ddprepro: ending the job ({forced}); any error that it prints now is an after-effect")
                wait_for_saves(command.pid, folder)
                command.end()
            outcome = command.outcome
        node = replace(node, stderr=printable(outcome.stderr), left_running=_leftovers(outcome, masker))
        return Launched(
            recorder.finish(replace(node, evidence_lost=scratch_folder.why_evidence_was_lost(folder))),
            job_status=outcome.returncode if outcome.returncode >= 0 else 128 - outcome.returncode,
            died_of_ctrl_c=command.had_ctrl_c and node.returncode == -signal.SIGINT,
            recording_problem=recorder.problem,
        )
