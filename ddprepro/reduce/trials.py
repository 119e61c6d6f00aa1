"""Runs versions of the program, each in its own sandbox and in a scratch folder."""

import contextlib
import math
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import CHECK_OF_A_CASE, CHECK_VARIABLE, STEPS_VARIABLE
from ddprepro.probe.reduction import values
from ddprepro.process.environment_variables import case_variables
from ddprepro.process.job import SupervisedJob
from ddprepro.process.sandbox import Sandbox, Sandboxes
from ddprepro.reduce import marks
from ddprepro.reduce.case_record import as_case
from ddprepro.reduce.imports import library_imports
from ddprepro.reduce.program import SCRIPT, Program
from ddprepro.reduce.project import Project
from ddprepro.reduce.symptom import Symptom, Target, read_symptoms
from ddprepro.reproduce.execution import PeerNodes, ScriptLimits, monitor_script
from ddprepro.reproduce.interpreters.inspection import inspect_interpreter
from ddprepro.reproduce.launch.command_line import LaunchPlan, fill_in_cells, split_into_cells
from ddprepro.reproduce.launch.warm_server import WarmServer
from ddprepro.reproduce.script_findings import read_recording
from ddprepro.reproduce.script_output import read_tail

# The cold run that confirms the result waits as long as `run` does, so a trial can use a shorter proof.
_SECONDS_TO_PROVE_DEADLOCK = 0.55
_OFFLINE = {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}


@dataclass(frozen=True)
class Trial:
    """One run of a version of the program."""

    program: Program
    recording: Recording
    symptoms: list[Symptom]
    seconds: float
    changed_files: set[str]  # the existing files that it would have changed or deleted without its sandbox
    value_log: bytes  # what an instrumented program has logged

    @property
    def has_timed_out(self) -> bool:
        return self.recording.deciding_node.ending == "timeout"

    @property
    def world_size(self) -> int:
        """The size of the largest process group, or 0 if the program made none."""
        return max((process.world_size or 0 for process in self.recording.processes), default=0)

    def symptom_of(self, target: Target) -> Symptom | None:
        """Return the run's symptom of the target failure, or None if it did not show that failure."""
        same = (s for s in self.symptoms if target.is_shown_by(s, lambda *at: marks.mark_at(self.program, *at)))
        return None if self.has_timed_out else next(same, None)

    def describe(self) -> str:
        if self.has_timed_out:
            return f"it did not end within {self.seconds:.0f} s"
        return marks.replace_marks(self.symptoms[0].summary, {}) if self.symptoms else "it did not fail"


class TrialRunner(contextlib.AbstractContextManager["TrialRunner"]):
    """Runs trials, from several threads at once. They use a warm start until `is_warm` is set to False."""

    def __init__(self, project: Project, sandboxes: Sandboxes | None, ignored_rules: list[str]) -> None:
        self._project, self._sandboxes, self._ignored_rules = project, sandboxes, ignored_rules
        self.variables = project.inherited_variables | _OFFLINE
        self.stop = threading.Event()
        self.is_warm = True
        self.seconds: list[float] = []  # the duration of each trial so far
        modules = [name.full_name for name in library_imports(project.program)]
        modules += ["IPython.core.interactiveshell"] if project.program.launcher == "notebook" else []
        self.server_variables = (
            case_variables(self.variables)
            | project.program.env
            | {CHECK_VARIABLE: CHECK_OF_A_CASE, STEPS_VARIABLE: "1"}
        )
        self._server = WarmServer(project.python, list(dict.fromkeys(modules)), "trial_server", self.server_variables)
        try:
            self.interpreter = inspect_interpreter(project.python, [], variables=self.variables)
        except BaseException:
            self._server.close()
            raise

    def __exit__(self, *_: object) -> None:
        self._server.close()

    @contextlib.contextmanager
    def sandbox(self, writable: Path | None = None) -> Iterator[Sandbox | None]:
        with self._sandboxes.new(writable) if self._sandboxes else contextlib.nullcontext() as sandbox:
            yield sandbox

    @contextlib.contextmanager
    def _start(self, program: Program, scratch: Path, sandbox: Sandbox | None) -> Iterator[SupervisedJob]:
        case = as_case(program, scratch / "case")
        plan = LaunchPlan.for_script(case, case.scripts[0], self.interpreter, program.ranks)
        plan = replace(plan, inherited_variables=self.variables)
        cells = fill_in_cells(program.cells, SCRIPT, program.args, self._project.python) if program.cells else None
        with PeerNodes().rendezvous() as rendezvous:
            supervisor = self._server.fork_supervisor(self.stop) if self.is_warm else None
            with SupervisedJob(
                [*(sandbox.wrapper if sandbox else []), *plan.command(rendezvous)],
                plan.variables(rendezvous, scratch),
                case.folder,
                Path("/dev/null"),
                scratch / "stderr",
                scratch=scratch,
                warm_supervisor=supervisor,
                arguments=[SCRIPT, *program.args],
                launcher=program.launcher,
                ranks=program.ranks,
                cells=cells or split_into_cells(program.files[SCRIPT]),
                shm_size=None,
                sandbox=sandbox and sandbox.settings,
                job_folders=[f"{self._project.cwd}/", *program.args],
                original_files=self._project.original_files,
            ) as job:
                yield job

    def run(self, program: Program, timeout: float) -> Trial:
        """Run a program until it exits, is proved to be in a deadlock, or has run for `timeout` seconds."""
        # Any other failure may be one of torch's own timeouts, which comes after all ranks have waited.
        may_wait = self._project.target.symptom.kind in ("error", "exit")
        limits = ScriptLimits(timeout, math.inf if may_wait else _SECONDS_TO_PROVE_DEADLOCK, self.stop)
        with tempfile.TemporaryDirectory(prefix="ddp", ignore_cleanup_errors=True) as name:
            scratch = Path(name).resolve()
            program.write(scratch / "case")
            (scratch / "evidence").mkdir()
            (scratch / "evidence" / "intact").touch()
            (scratch / "stderr").touch()
            with self.sandbox(scratch) as sandbox:
                with self._start(program, scratch, sandbox) as job:
                    started = time.monotonic()
                    ending, states = monitor_script(job, scratch, [scratch / "stderr"], limits, PeerNodes())
                    seconds = time.monotonic() - started
                    recording = read_recording(scratch, ending, job.returncode, states, self._project.masker)
                changed = sandbox.changed_files() if sandbox else set()
            changed |= {
                path for path in (*program.files, *program.links) if not os.path.lexists(scratch / "case" / path)
            }
            stderr, value_log = "", b""
            with contextlib.suppress(OSError):  # The trial may have deleted its own files.
                stderr = self._project.masker.text(read_tail(scratch / "stderr"))
                value_log = (scratch / "evidence" / values.LOG).read_bytes()
        self.seconds.append(seconds)
        recording = Recording([replace(recording.nodes[0], stderr=stderr)], recording.events)
        return Trial(program, recording, read_symptoms(recording, self._ignored_rules), seconds, changed, value_log)
