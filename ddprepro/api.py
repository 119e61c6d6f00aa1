"""ddprepro as a library. docs/api.md describes it.

These functions print nothing unless asked to, and leave the signal handlers as they were. Bad input raises UsageError.
Each imports what it needs when it is called, so that `diagnose` stays quick, and works off Linux.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ddprepro.arguments import checks_arguments
from ddprepro.errors import UsageError, require_linux
from ddprepro.text import printable

if TYPE_CHECKING:
    from ddprepro.check.report import CheckReport as CheckReport
    from ddprepro.check.report import Finding as Finding
    from ddprepro.diagnose import Diagnosis as Diagnosis
    from ddprepro.evidence.recording import Recording
    from ddprepro.reproduce.listener import Listener as Listener
    from ddprepro.reproduce.results.model import RunReport as RunReport

__all__ = [
    *("run", "check", "check_recordings", "attach", "diagnose"),
    *("RunReport", "CheckReport", "Finding", "Diagnosis", "Listener", "UsageError"),
]
_HOMES = {
    "CheckReport": "ddprepro.check.report",
    "Finding": "ddprepro.check.report",
    "Diagnosis": "ddprepro.diagnose",
    "Listener": "ddprepro.reproduce.listener",
    "RunReport": "ddprepro.reproduce.results.model",
}

Name = str | os.PathLike[str]
Names = Name | Sequence[Name]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def _strings(names: Names) -> list[str]:
    return [os.fspath(names)] if isinstance(names, str | os.PathLike) else [os.fspath(name) for name in names]


def _path(name: Name | None) -> Path | None:
    return None if name is None else Path(name)


@checks_arguments
def run(
    cases: Names | None = None,
    *,
    tags: Names = (),
    exclude: Names = (),
    cases_dir: Name | None = None,
    gpus: int = 2,
    device: str = "auto",
    strict: bool = False,
    timeout: float | None = None,
    jobs: int | None = None,
    cold: bool = False,
    torch: str | None = None,
    packages: Names = (),
    python: Name | None = None,
    log_dir: Name | None = None,
    shard: str | None = None,
    nnodes: int = 1,
    node_rank: int | None = None,
    rdzv_endpoint: str | None = None,
    rdzv_timeout: float = 300,
    listener: Listener | None = None,
) -> RunReport:
    """Runs the named cases or, with None, all that `tags` and `exclude` leave. The keywords are `run`'s options."""
    require_linux()
    from ddprepro.catalog.selection import choose_cases
    from ddprepro.reproduce.flow import Target, run_cases
    from ddprepro.reproduce.interpreters.extras import parse_extras
    from ddprepro.reproduce.listener import Listener
    from ddprepro.reproduce.nodes.topology import Topology
    from ddprepro.reproduce.options import RunOptions

    chosen = choose_cases(
        None if cases is None else _strings(cases), _strings(tags), _strings(exclude), _path(cases_dir)
    )
    extras = parse_extras(_strings(packages))
    target = Target.parse(torch, None if python is None else os.fspath(python), nnodes, extras)
    options = RunOptions(gpus, device, strict, timeout, jobs, cold, nnodes, _path(log_dir), shard, extras)
    topology = Topology.parse(nnodes, node_rank, rdzv_endpoint, rdzv_timeout)
    return run_cases(chosen, target, topology, options, listener or Listener())


def _analyser(ignore: Names, strict: bool, cases_dir: Name | None) -> Callable[[Recording], CheckReport]:
    """Whatever is wrong with these is said now, and not after a job that took days."""
    from ddprepro.catalog.selection import all_catalog_items
    from ddprepro.check.analysis import analyse
    from ddprepro.check.rules import all_rules, find_rule

    rules, catalog = all_rules(), all_catalog_items(_path(cases_dir))
    ignored = [find_rule(name).id for name in _strings(ignore)]
    return lambda recording: replace(analyse(recording, catalog, ignored, rules), strict=strict)


@checks_arguments
def check(
    command: Sequence[Name],
    *,
    steps: int | None = None,
    timeout: float | None = None,
    stall: float = 60,
    on_deadlock: Literal["end", "report"] = "end",
    record: Name | None = None,
    ignore: Names = (),
    strict: bool = False,
    cases_dir: Name | None = None,
    cwd: Name | None = None,
    env: Mapping[str, str] | None = None,
    output: Literal["hidden", "shown", "on_stderr"] = "hidden",
    notify: Callable[[str], None] = lambda _: None,
    foreground: bool = False,
) -> CheckReport:
    """Runs a command under the probe, and says what is wrong with it. The first eight keywords are `check`'s options.

    `output` is what becomes of the command's own, and `notify` gets ddprepro's notices while it runs. In the
    `foreground`, the command gets this process's input, descriptors and signals, which stay blocked afterwards: that is
    only for a program that exits next.
    """
    require_linux()
    from ddprepro.check.record.launch import launch
    from ddprepro.check.record.options import Request

    request = Request(
        command=_strings(command),
        variables=dict(os.environ if env is None else env),
        cwd=_path(cwd),
        steps=steps,
        timeout=timeout,
        stall=stall,
        on_deadlock=on_deadlock,
        keep_in=_path(record),
        output=output,
        foreground=foreground,
    )
    analyse = _analyser(ignore, strict, cases_dir)
    launched = launch(request, notify, likely_cause=lambda so_far: analyse(so_far).likely_cause())
    return replace(
        analyse(launched.recording),
        job_status=launched.job_status,
        died_of_ctrl_c=launched.died_of_ctrl_c,
        recording_problem=launched.recording_problem,
    )


@checks_arguments
def check_recordings(
    folders: Names, *, ignore: Names = (), strict: bool = False, cases_dir: Name | None = None
) -> CheckReport:
    """Analyses what `record` kept: one folder, or one from each node of a job."""
    from ddprepro.evidence.merge_nodes import join
    from ddprepro.evidence.storage import read_recording
    from ddprepro.masking import Masker

    analyse = _analyser(ignore, strict, cases_dir)
    report = analyse(join([(name, read_recording(Path(name))) for name in _strings(folders)]))
    return Masker().fields(report)  # a stored recording may hold text that is not masked


@checks_arguments
def attach(pid: int, *, record: Name | None = None) -> CheckReport:
    """Watches a running job for a few seconds, from its launcher's or any rank's process id. See `is_stuck`."""
    require_linux()
    from ddprepro.check.record.attach import attach
    from ddprepro.evidence.storage import RecordingWriter, require_unused

    analyse = _analyser((), False, None)
    if record is not None:
        require_unused(Path(record))
    recording, problem = attach(pid), None
    try:
        if record is not None:
            RecordingWriter(Path(record)).save(recording.nodes[0], [], [])
    except UsageError as error:
        problem = str(error)
    return replace(analyse(recording), recording_problem=problem)


@checks_arguments
def diagnose(logs: Names = (), *, text: str | None = None, cases_dir: Name | None = None) -> Diagnosis:
    """Names the failure in logs, Flight Recorder dumps or py-spy's output, as files and folders or as a `text`."""
    from ddprepro.catalog.selection import all_catalog_items
    from ddprepro.diagnose import diagnose_sources
    from ddprepro.diagnose.model import Note
    from ddprepro.diagnose.reading.dump_detection import Snapshots
    from ddprepro.diagnose.reading.sources import open_sources, text_source
    from ddprepro.masking import Masker

    names, catalog = _strings(logs), all_catalog_items(_path(cases_dir))
    if bool(names) == (text is not None):
        raise UsageError("give either the names of logs, or text")
    if any("\n" in name for name in names):
        raise UsageError("a log's name has a newline in it; to diagnose a string, give it as text=")
    snapshots, unreadable = Snapshots(), list[str]()
    sources = open_sources(names, snapshots, unreadable) if text is None else [text_source(text, snapshots)]
    diagnosis = diagnose_sources(sources, catalog)
    diagnosis.notes.extend(Note("unreadable", f"Not diagnosed: {printable(problem)}") for problem in unreadable)
    if snapshots.dumps or snapshots.stacks:
        from ddprepro.check.analyse_dumps import with_snapshots

        diagnosis = with_snapshots(diagnosis, snapshots, catalog)
    mask = Masker().fields
    matches = [replace(m, evidence=mask(m.evidence), facts=mask(m.facts, is_text=True)) for m in diagnosis.matches]
    return replace(diagnosis, matches=matches, notes=mask(diagnosis.notes), findings=mask(diagnosis.findings))
