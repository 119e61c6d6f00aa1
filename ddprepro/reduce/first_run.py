"""Runs the user's own command under `check`, to learn its failure and which source files it runs."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ddprepro.check.record.launch import launch
from ddprepro.check.record.options import RecordOptions
from ddprepro.errors import UsageError
from ddprepro.evidence.events import validate_as
from ddprepro.evidence.recording import Recording
from ddprepro.probe import import_without_gc
from ddprepro.probe.reduction.source_log import SourceRun
from ddprepro.process.sandbox import TRACKERS_OFF, Sandboxes
from ddprepro.reduce.options import ReduceOptions
from ddprepro.reduce.symptom import Symptom, describe_unusable_failure, read_symptoms

_ATTEMPTS = 3
_SHARE_OF_BUDGET = 1 / 3
_MIN_SECONDS = 90.0
ADDED_VARIABLES = TRACKERS_OFF | {import_without_gc.VARIABLE: "torch torch._dynamo"}


@dataclass(frozen=True)
class FirstRun:
    """A run of the user's command that failed."""

    recording: Recording
    symptom: Symptom
    sources: list[SourceRun]
    seconds: float
    attempts: int  # The earlier attempts did not fail.


def _kill_leftovers(recording: Recording) -> None:
    """Kill the processes that the command has left running. `check` keeps them, but here they have no use."""
    for leftover in recording.deciding_node.left_running:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(leftover.pid)
            for process in (parent, *parent.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()


def _run_once(options: ReduceOptions, sandboxes: Sandboxes | None, log: Path, timeout: float) -> Recording:
    variables = options.variables | ADDED_VARIABLES
    if not (sandboxes and sandboxes.has_overlay):
        variables["PYTHONDONTWRITEBYTECODE"] = "1"
    with sandboxes.new() if sandboxes else contextlib.nullcontext() as sandbox:
        request = RecordOptions(
            command=options.command,
            variables=variables,
            cwd=options.cwd,
            steps=options.steps,
            timeout=timeout,
            stall=60,
            on_deadlock="end",
            record_folder=None,
            output="hidden",
            foreground=False,
            source_log=log,
            wrapper=sandbox.wrapper if sandbox else (),
        )
        recording = launch(request, lambda _: None, lambda _: []).recording
        _kill_leftovers(recording)
        if sandbox and (refused := sandbox.refused_file()):
            raise UsageError(
                f"the command tries to change {refused}, and this machine allows no overlay that could take the "
                "change; move that file away, or send the command's output to a new folder"
            )
    return recording


def run_until_it_fails(
    options: ReduceOptions, sandboxes: Sandboxes | None, shared: Path, notify: Callable[[str], None]
) -> FirstRun:
    """Run the command, and again if it does not fail. Raise UsageError if there is no failure to reduce."""
    deadline = time.monotonic() + max(options.budget * _SHARE_OF_BUDGET, _MIN_SECONDS)
    for attempt in range(1, _ATTEMPTS + 1):
        started, log = time.monotonic(), shared / f"sources-{attempt}"
        log.touch()
        recording = _run_once(options, sandboxes, log, max(deadline - started, 1))
        seconds = time.monotonic() - started
        if symptoms := read_symptoms(recording, options.ignore):
            sources = [validate_as(SourceRun, json.loads(line)) for line in log.read_bytes().splitlines()]
            return FirstRun(recording, symptoms[0], sources, seconds, attempt)
        if problem := describe_unusable_failure(recording):
            raise UsageError(problem)
        if recording.deciding_node.ending == "timeout" and attempt == 1:
            raise UsageError(
                f"the command did not fail within {seconds:.0f} s; make the job fail sooner, or give a --budget "
                "of more than three times what it needs"
            )
        if attempt == _ATTEMPTS or time.monotonic() + seconds > deadline:
            break
        notify("The command did not fail. It is run again, because a failure may come and go.")
    runs = "its run" if attempt == 1 else f"{attempt} runs"
    raise UsageError(f"there is nothing to reduce: the command did not fail in {runs}, and check has no finding")
