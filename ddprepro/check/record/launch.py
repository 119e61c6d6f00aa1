"""Running the user's command, unchanged, under the probe, to make a Recording."""

import contextlib
import os
import shutil
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ddprepro.check.record.job_monitor import JobMonitor
from ddprepro.check.record.options import RecordOptions
from ddprepro.check.record.process_stacks import read_process_stacks
from ddprepro.check.record.recorder import Recorder
from ddprepro.check.record.scratch_and_sources import JobFiles, scratch_folder
from ddprepro.check.record.step_limit import kill_at_once, kill_at_step_limit
from ddprepro.check.record.supervised_command import SupervisedCommand
from ddprepro.check.record.wait_for_job_saves import wait_for_saves
from ddprepro.errors import UsageError
from ddprepro.evidence.recording import LeftoverProcess, Node, Recording
from ddprepro.masking import Masker
from ddprepro.probe import protocol
from ddprepro.process.environment_variables import with_probe
from ddprepro.text import one_line, printable


@dataclass(frozen=True)
class LaunchResult:
    """The recording of a job, with the facts that only the `check` that ran the job knows."""

    recording: Recording
    job_status: int  # the exit status as a shell would report it, even if ddprepro killed the job
    died_of_ctrl_c: bool
    recording_problem: str | None  # why the --record folder could not be written to the end


def require_runnable(
    command: list[str], variables: dict[str, str], cwd: Path | None, subcommand: str = "check"
) -> None:
    name = command[0]
    path = os.path.join(cwd, name) if cwd and "/" in name else name
    if not shutil.which(path, path=variables.get("PATH")):
        hint = f"; to run a script, write: ddprepro {subcommand} -- python FILE" if name.endswith(".py") else ""
        raise UsageError(f"the command '{name}' was not found or is not executable{hint}")


def _job_environment(options: RecordOptions, scratch: Path) -> dict[str, str]:
    return with_probe(options.variables) | {
        protocol.FOLDER_VARIABLE: str(scratch),
        protocol.CHECK_VARIABLE: "1",
        protocol.STEPS_VARIABLE: str(options.steps or ""),
        protocol.PLAN_VARIABLE: str(options.plan_file or ""),
        protocol.SOURCE_LOG_VARIABLE: str(options.source_log or ""),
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


def launch(
    options: RecordOptions, notify: Callable[[str], None], likely_cause: Callable[[Recording], list[str]]
) -> LaunchResult:
    """Run the command and record it. `notify` prints a notice, and `likely_cause` explains a hang in that notice."""
    require_runnable(options.command, options.variables, options.cwd)
    # Unlike Path.cwd(), this link can still be read after the working directory was removed.
    base = options.cwd.resolve() if options.cwd else Path("/proc/self/cwd").readlink()
    masker = Masker(options.command, options.variables)
    running = Node("cut_off", socket.gethostname(), list(map(printable, masker.command(options.command))))

    def notify_masked(notice: str) -> None:
        notify(masker.text(notice))

    with scratch_folder() as scratch:
        files = JobFiles(scratch, base)
        recorder = Recorder(files, options.record_folder, masker, notify)
        recorder.save_if_due(running)
        with SupervisedCommand(options, _job_environment(options, scratch), scratch) as command:
            monitor = JobMonitor(
                options, command, files, running, notify_masked, lambda node: likely_cause(recorder.read_all(node))
            )
            node = monitor.watch(after_each_poll=recorder.save_if_due)
            if node.ending == "steps" and options.is_finished:
                kill_at_once(command.supervisor_pid, files)
            elif node.ending == "steps" and node.returncode is None:
                left_open = kill_at_step_limit(command.supervisor_pid, files, notify_masked, monitor.is_interrupted)
                node = replace(node, left_open=left_open)
            elif node.ending == "timeout" and not node.deadlock:
                stacks = read_process_stacks(command.supervisor_pid, {state.pid for state in node.waits}, base, masker)
                node = replace(node, stacks_at_timeout=stacks)
            recorder.read_all(node)  # This is the last read, because SIGTERM causes errors of its own.
            recorder.save(node)
            if node.ending in ("deadlock", "timeout"):
                cause = "The job is deadlocked" if node.ending == "deadlock" else "The job has reached --timeout"
                notify(f"ddprepro: {cause}, so it is being stopped. Any error that it prints now is a secondary error.")
                wait_for_saves(command.supervisor_pid, scratch)
                command.stop()
            result = command.result
        node = replace(node, stderr=printable(result.stderr), evidence_lost=files.why_evidence_was_lost())
        node = replace(node, left_running=_leftover_processes(result.left_running, masker))
        recorder.save(node)
    return LaunchResult(
        recorder.recording(node),
        job_status=result.returncode if result.returncode >= 0 else 128 - result.returncode,
        died_of_ctrl_c=command.received_ctrl_c and node.returncode == -signal.SIGINT,
        recording_problem=recorder.write_error,
    )
