"""Runs a command in a sandbox with a plan, under the recorder of `check`."""

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from ddprepro.check.record.launch import launch
from ddprepro.check.record.options import RecordOptions
from ddprepro.check.record.scratch_and_sources import scratch_folder
from ddprepro.check.report import CheckReport
from ddprepro.compare.run_log import RunLog
from ddprepro.evidence.recording import Recording
from ddprepro.probe import import_without_gc
from ddprepro.probe.replay.formats import COPIED, COPY_SUFFIX, DONE_SUFFIX, GIVEN_UP, PROGRESS_SUFFIX, Plan
from ddprepro.process.sandbox import TRACKERS_OFF, Sandbox, Sandboxes
from ddprepro.text import counted

Analyser = Callable[[], Callable[[Recording], CheckReport]]  # It loads the rules when it is first called.
_SECONDS_FOR_OTHER_RANKS = 30.0
_SECONDS_BETWEEN_NOTICES = 15.0
# A run is short, so much of its time goes to imports, and to the page faults of new tensors on the CPU.
_FASTER_RUNS = {import_without_gc.VARIABLE: "torch torch._dynamo", "THP_MEM_ALLOC_ENABLE": "1"}
_TRACKERS_OFF = TRACKERS_OFF | {"MLFLOW_ALLOW_FILE_STORE": "true"}  # The probe makes MLflow log to a folder.


@dataclass(frozen=True)
class Run:
    """A finished run."""

    plan: Plan
    log: RunLog
    recording: Recording
    refused_file: str | None  # an existing file that it was about to change, where there is no overlay
    saved_files: Path | None  # for the first run under --resumed, the copy of what it has saved
    copied_at: int | None  # the step at whose end that copy was made; None if it was made after the run


class _Watcher:
    """Answers the requests of one run's ranks, and decides when the run is over."""

    def __init__(self, folder: Path, sandbox: Sandbox, notify: Callable[[str], None], stop: threading.Event) -> None:
        self._folder, self._sandbox, self._notify, self._stop = folder, sandbox, notify, stop
        self._first_seen: dict[str, float] = {}
        self._noticed_at = time.monotonic()
        self.copied_at: int | None = None
        self.saved_files = folder.parent.with_name(f"saved-{folder.name}")

    def _have_all_marked(self, suffix: str) -> bool:
        """Return True if every rank has made this marker, or if some have and the others are not coming."""
        markers = list(self._folder.glob(f"*{suffix}"))
        if not markers:
            return False
        waited = time.monotonic() - self._first_seen.setdefault(suffix, time.monotonic())
        return len(markers) >= int(markers[0].stem.partition("-")[2]) or waited > _SECONDS_FOR_OTHER_RANKS

    def _steps(self) -> int:
        return max((path.stat().st_size for path in self._folder.glob(f"*{PROGRESS_SUFFIX}")), default=0)

    def _show_progress(self) -> None:
        if time.monotonic() - self._noticed_at > _SECONDS_BETWEEN_NOTICES:
            self._noticed_at = time.monotonic()
            self._notify(
                f"  This run has taken {counted(steps, 'step')} so far."
                if (steps := self._steps())
                else "  This run is still starting."
            )

    def is_finished(self) -> bool:
        if not self.saved_files.exists() and self._have_all_marked(COPY_SUFFIX):
            self._sandbox.save_changes(self.saved_files)
            self.copied_at = self._steps()
            (self._folder / COPIED).touch()
        self._show_progress()
        has_given_up = (self._folder / GIVEN_UP).exists() or bool(self._sandbox.refused_file())
        return self._stop.is_set() or has_given_up or self._have_all_marked(DONE_SUFFIX)


class Runner:
    """Starts the runs of one comparison, which share one store."""

    def __init__(self, scratch: Path, cwd: Path | None, notify: Callable[[str], None], analyser: Analyser) -> None:
        self._shared = scratch / "shared"
        (self._shared / "store").mkdir(parents=True)
        self._base = (cwd or Path.cwd()).resolve()
        self.sandboxes = Sandboxes.choose(scratch, self._shared, cwd)
        self._notify, self._analyser = notify, analyser
        self._numbers = itertools.count()
        self._stop = threading.Event()

    @classmethod
    @contextlib.contextmanager
    def open(cls, cwd: Path | None, notify: Callable[[str], None], analyser: Analyser) -> Iterator["Runner"]:
        with scratch_folder() as scratch:
            yield cls(scratch, cwd, notify, analyser)

    def _variables(self, options: RecordOptions) -> dict[str, str]:
        variables = _FASTER_RUNS | options.variables | _TRACKERS_OFF
        return variables if self.sandboxes.has_overlay else variables | {"PYTHONDONTWRITEBYTECODE": "1"}

    def _run(self, options: RecordOptions, plan: Plan, start_from: Path | None, shows_notices: bool) -> Run:
        folder = self._shared / str(next(self._numbers))
        folder.mkdir()
        plan = replace(plan, folder=str(folder), store=str(self._shared / "store"))
        (folder / "plan.json").write_text(json.dumps(plan, default=vars))
        notify = self._notify if shows_notices else lambda _: None
        with self.sandboxes.new() as sandbox:
            if start_from:
                sandbox.start_from(start_from)
            watcher = _Watcher(folder, sandbox, notify, self._stop)
            options = replace(options, variables=self._variables(options), plan_file=folder / "plan.json")
            options = replace(options, wrapper=sandbox.wrapper, is_finished=watcher.is_finished)
            launched = launch(options, notify, lambda recording: self._analyser()(recording).likely_cause())
            keeps_files = plan.tests_resume and plan.is_first_run and not self._stop.is_set()
            if keeps_files and not watcher.saved_files.exists():
                sandbox.save_changes(watcher.saved_files)
                plan = replace(plan, runs_to_end=True)
            saved_files = watcher.saved_files if keeps_files else None
            return Run(
                plan,
                RunLog.read(folder, self._base),
                launched.recording,
                sandbox.refused_file(),
                saved_files,
                watcher.copied_at,
            )

    def run(self, options: RecordOptions, *plans: Plan, start_from: Path | None = None) -> list[Run]:
        """Run the command once for each plan, all at the same time. An interrupt kills them before it is raised."""
        with ThreadPoolExecutor(len(plans)) as pool:
            try:
                futures = [pool.submit(self._run, options, plan, start_from, plan is plans[0]) for plan in plans]
                return [future.result() for future in futures]
            except BaseException:
                self._stop.set()
                raise
