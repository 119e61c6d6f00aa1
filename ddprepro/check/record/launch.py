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

from ddprepro.check.record.job_monitor import JobMonitor
from ddprepro.check.record.options import RecordOptions
from ddprepro.check.record.pending_writes import wait_for_saves
from ddprepro.check.record.recorder import Recorder
from ddprepro.check.record.scratch_folder import has_reached_step_limit, scratch_folder, why_evidence_was_lost
from ddprepro.check.record.step_limit import kill_at_step_limit
from ddprepro.check.record.supervised_command import SupervisedCommand
from ddprepro.errors import UsageError
from ddprepro.evidence.recording import LeftoverProcess, Node, Recording
from ddprepro.masking import Masker
from ddprepro.probe import protocol
from ddprepro.process.variables import with_probe
from ddprepro.text import one_line, printable


@dataclass(frozen=True)
class LaunchResult:
    """The recording of a job, with the facts that only the `check` that ran the job knows."""

    recording: Recording
    job_status: int  # the exit status as a shell would report it, even if ddprepro killed the job
    died_of_ctrl_c: bool
    recording_problem: str | None  # why the --record folder could not be written to the end


def _require_runnable(options: RecordOptions) -> None:
    name = options.command[0]
    path = os.path.join(options.cwd, name) if options.cwd and "/" in name else name
    if not shutil.which(path, path=options.variables.get("PATH")):
        hint = "; to run a script, write: ddprepro check -- python FILE" if name.endswith(".py") else ""
        raise UsageError(f"the command '{name}' was not found or is not executable{hint}")


def _job_environment(options: RecordOptions, scratch: Path) -> dict[str, str]:
    return with_probe(options.variables) | {
        protocol.FOLDER_VARIABLE: str(scratch),
        protocol.CHECK_VARIABLE: "1",
        protocol.STEPS_VARIABLE: str(options.steps or ""),
        protocol.RECORDING_VARIABLE: "1" if options.record_folder else "",
        "DDPREPRO_NO_PYTHONPATH": "" if options.variables.get("PYTHONPATH") else "1",
    }


def _leftover_processes(pids: list[int], masker: Masker) -> list[LeftoverProcess]:
    leftovers = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            command = " ".join(masker.command(psutil.Process(pid).cmdline()))
            leftovers.append(LeftoverProcess(pid, one_line(command, 120)))
    return leftovers


def _with_exit_status(node: Node, command: SupervisedCommand, monitor: JobMonitor, scratch: Path) -> Node:
    """Complete the node of a command that exited by itself.

    SIGHUP and SIGQUIT count as an interruption only if the command failed, because a job may handle them by saving a
    checkpoint and then continue.
    """
    returncode = command.result.returncode
    fatal_signals = (signal.SIGHUP, signal.SIGQUIT) if returncode else ()
    interrupted_at = command.last_signal_time(signal.SIGINT, signal.SIGTERM, *fatal_signals)
    node = replace(node, returncode=returncode, interrupted_at=interrupted_at, waits=monitor.states_before_interruption)
    if interrupted_at:
        return replace(node, ending="interrupted")
    deadlock = node.deadlock if returncode else []
    return replace(node, ending="steps" if has_reached_step_limit(scratch) else "exit", deadlock=deadlock)


def launch(
    options: RecordOptions, notify: Callable[[str], None], likely_cause: Callable[[Recording], list[str]]
) -> LaunchResult:
    """Run the command and record it. `notify` prints a notice, and `likely_cause` explains a hang in that notice."""
    _require_runnable(options)
    # Unlike Path.cwd(), this link can still be read after the working directory was removed.
    base = options.cwd.resolve() if options.cwd else Path("/proc/self/cwd").readlink()
    masker = Masker(options.command, options.variables)
    running = Node("cut_off", socket.gethostname(), list(map(printable, masker.command(options.command))))

    def notify_masked(notice: str) -> None:
        notify(masker.text(notice))

    with scratch_folder() as scratch:
        monitor = JobMonitor(options, scratch, base, notify_masked)
        recorder = Recorder(scratch, base, options.record_folder, monitor.rings, masker, notify)
        monitor.likely_cause = lambda: likely_cause(recorder.read_all(monitor.with_observations(running)))
        recorder.save_if_due(running)
        with SupervisedCommand(options, _job_environment(options, scratch), scratch) as command:
            stop_reason = monitor.wait_for(command, lambda: recorder.save_if_due(monitor.with_observations(running)))
            node = replace(monitor.with_observations(running), ended_at=time.time())
            if stop_reason:
                node = replace(node, ending=stop_reason)
            else:
                node = _with_exit_status(node, command, monitor, scratch)
            if stop_reason == "steps":
                is_interrupted = functools.partial(monitor.is_interrupted, command)
                left_open = kill_at_step_limit(command.supervisor_pid, scratch, notify_masked, is_interrupted)
                node = replace(node, left_open=left_open)
            recorder.read_all(node)  # This is the last read, because SIGTERM causes errors of its own.
            recorder.save(node)
            if stop_reason in ("deadlock", "timeout"):
                cause = "The job is deadlocked" if stop_reason == "deadlock" else "The job has reached --timeout"
                notify(f"ddprepro: {cause}, so it is being stopped. Any error that it prints now is a secondary error.")
                wait_for_saves(command.supervisor_pid, scratch)
                command.stop()
            result = command.result
        node = replace(node, stderr=printable(result.stderr), evidence_lost=why_evidence_was_lost(scratch))
        node = replace(node, left_running=_leftover_processes(result.left_running, masker))
        recorder.save(node)
    return LaunchResult(
        recorder.recording(node),
        job_status=result.returncode if result.returncode >= 0 else 128 - result.returncode,
        died_of_ctrl_c=command.received_ctrl_c and node.returncode == -signal.SIGINT,
        recording_problem=recorder.write_error,
    )
