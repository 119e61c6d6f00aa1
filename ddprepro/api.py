"""The public Python API of ddprepro. See docs/api.md.

By default these functions print nothing and do not change signal handlers. They raise UsageError for bad input.
Each one imports what it needs when it is called, so that `diagnose` starts quickly and also works outside Linux.
"""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ddprepro.api_validation import validate_arguments
from ddprepro.errors import UsageError, require_linux
from ddprepro.text import printable

if TYPE_CHECKING:
    from ddprepro.check.report import CheckReport as CheckReport
    from ddprepro.check.report import Finding as Finding
    from ddprepro.compare.report import CompareReport as CompareReport
    from ddprepro.diagnose import Diagnosis as Diagnosis
    from ddprepro.evidence.recording import Recording
    from ddprepro.reduce.report import ReduceReport as ReduceReport
    from ddprepro.reproduce.progress_listener import Listener as Listener
    from ddprepro.reproduce.results.model import RunReport as RunReport

__all__ = [
    *("run", "check", "check_recordings", "attach", "compare", "reduce", "diagnose"),
    *("RunReport", "CheckReport", "CompareReport", "ReduceReport", "Finding", "Diagnosis", "Listener", "UsageError"),
]
_LAZY_CLASSES = {  # these classes are imported when they are first used
    "CheckReport": "ddprepro.check.report",
    "CompareReport": "ddprepro.compare.report",
    "Finding": "ddprepro.check.report",
    "Diagnosis": "ddprepro.diagnose",
    "Listener": "ddprepro.reproduce.progress_listener",
    "ReduceReport": "ddprepro.reduce.report",
    "RunReport": "ddprepro.reproduce.results.model",
}

StrOrPath = str | os.PathLike[str]
StrOrPaths = StrOrPath | Sequence[StrOrPath]


def __getattr__(name: str) -> object:
    if name not in _LAZY_CLASSES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY_CLASSES[name]), name)


def _strings(names: StrOrPaths) -> list[str]:
    return [os.fspath(names)] if isinstance(names, str | os.PathLike) else [os.fspath(name) for name in names]


def _path(name: StrOrPath | None) -> Path | None:
    return None if name is None else Path(name)


@validate_arguments
def run(
    cases: StrOrPaths | None = None,
    *,
    tags: StrOrPaths = (),
    exclude: StrOrPaths = (),
    cases_dir: StrOrPath | None = None,
    gpus: int = 2,
    device: str = "auto",
    strict: bool = False,
    timeout: float | None = None,
    jobs: int | None = None,
    cold: bool = False,
    torch: str | None = None,
    packages: StrOrPaths = (),
    python: StrOrPath | None = None,
    log_dir: StrOrPath | None = None,
    shard: str | None = None,
    nnodes: int = 1,
    node_rank: int | None = None,
    rdzv_endpoint: str | None = None,
    rdzv_timeout: float = 300,
    listener: Listener | None = None,
) -> RunReport:
    """Run cases, and return their verdicts. The keyword arguments are the options of `ddprepro run`.

    If `cases` is None, run all the cases that `tags` selects, except for those in `exclude`.
    """
    require_linux()
    from ddprepro.catalog.selection import choose_cases
    from ddprepro.reproduce.interpreters.extra_packages import parse_extras
    from ddprepro.reproduce.nodes.node_options import Topology
    from ddprepro.reproduce.options import RunOptions
    from ddprepro.reproduce.progress_listener import Listener
    from ddprepro.reproduce.run_commands import run_cases, select_torch

    names = None if cases is None else _strings(cases)
    selected = choose_cases(names, _strings(tags), _strings(exclude), _path(cases_dir))
    extras = parse_extras(_strings(packages))
    options = RunOptions(gpus, device, strict, timeout, jobs, cold, nnodes, _path(log_dir), shard, extras)
    options = select_torch(options, torch, None if python is None else os.fspath(python))
    topology = Topology.parse(nnodes, node_rank, rdzv_endpoint, rdzv_timeout)
    return run_cases(selected, topology, options, listener or Listener())


def _analyser(ignore: StrOrPaths, strict: bool, cases_dir: StrOrPath | None) -> Callable[[Recording], CheckReport]:
    """Return a function that analyses a recording. The arguments are validated now, and not after a long job."""
    from ddprepro.catalog.selection import BuiltInCatalog, all_catalog_items
    from ddprepro.check.analysis import analyse
    from ddprepro.check.rules import all_rules, find_rule

    rules, catalog = all_rules(), all_catalog_items(_path(cases_dir)) if cases_dir else BuiltInCatalog()
    ignored = [find_rule(name).id for name in _strings(ignore)]
    return lambda recording: replace(analyse(recording, catalog, ignored, rules), strict=strict)


@validate_arguments
def check(
    command: Sequence[StrOrPath],
    *,
    steps: int | None = None,
    timeout: float | None = None,
    stall: float = 60,
    on_deadlock: Literal["end", "report"] = "end",
    record: StrOrPath | None = None,
    ignore: StrOrPaths = (),
    strict: bool = False,
    cases_dir: StrOrPath | None = None,
    cwd: StrOrPath | None = None,
    env: Mapping[str, str] | None = None,
    output: Literal["hidden", "shown", "on_stderr"] = "hidden",
    notify: Callable[[str], None] = lambda _: None,
    foreground: bool = False,
) -> CheckReport:
    """Run a command with the probe in its Python processes, and return a report of the problems found.

    The arguments from `steps` to `cases_dir` are the options of `ddprepro check`. `output` says where the command's own
    output goes. `notify` is called with each notice that ddprepro has while the job runs, such as a stall.

    With `foreground`, the command gets this process's standard input, file descriptors and signals. The signals stay
    blocked in this process afterwards, so use it only in a program that exits next.
    """
    require_linux()
    from ddprepro.check.record.launch import launch
    from ddprepro.check.record.options import RecordOptions

    request = RecordOptions(
        command=_strings(command),
        variables=dict(os.environ if env is None else env),
        cwd=_path(cwd),
        steps=steps,
        timeout=timeout,
        stall=stall,
        on_deadlock=on_deadlock,
        record_folder=_path(record),
        output=output,
        foreground=foreground,
    )
    analyse = _analyser(ignore, strict, cases_dir)
    launched = launch(request, notify, likely_cause=lambda recording: analyse(recording).likely_cause())
    return replace(
        analyse(launched.recording),
        job_status=launched.job_status,
        died_of_ctrl_c=launched.died_of_ctrl_c,
        recording_problem=launched.recording_problem,
    )


@validate_arguments
def check_recordings(
    folders: StrOrPaths, *, ignore: StrOrPaths = (), strict: bool = False, cases_dir: StrOrPath | None = None
) -> CheckReport:
    """Analyse the recording that `record` saved in a folder, or the recordings of several nodes of one job."""
    from ddprepro.evidence.merge_nodes import merge_recordings
    from ddprepro.evidence.storage import read_recording
    from ddprepro.masking import Masker

    analyse = _analyser(ignore, strict, cases_dir)
    report = analyse(merge_recordings([(name, read_recording(Path(name))) for name in _strings(folders)]))
    return Masker().fields(report)  # a stored recording may hold text that is not masked


@validate_arguments
def attach(pid: int, *, record: StrOrPath | None = None) -> CheckReport:
    """Watch a running job for a few seconds, and return a report whose `is_stuck` says whether it is stuck.

    `pid` is the process id of the job's launcher or of any of its ranks. `is_stuck` is None if ddprepro cannot tell.
    """
    require_linux()
    from ddprepro.check.record.attach import attach
    from ddprepro.evidence.storage import RecordingWriter, require_empty_folder

    analyse = _analyser((), False, None)
    if record is not None:
        require_empty_folder(Path(record))
    recording = attach(pid)
    try:
        if record is not None:
            RecordingWriter(Path(record)).save(recording.nodes[0], [], [])
    except UsageError as error:
        return replace(analyse(recording), recording_problem=str(error))
    return analyse(recording)


@validate_arguments
def compare(
    command: Sequence[StrOrPath],
    *,
    steps: int | None = 5,
    against: str | Sequence[StrOrPath] | None = None,
    resumed: str | Sequence[StrOrPath] | None = None,
    timeout: float | None = None,
    cwd: StrOrPath | None = None,
    env: Mapping[str, str] | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> CompareReport:
    """Run a command and its reference, and return their first difference. Nothing that the runs write is kept.

    The arguments from `steps` to `timeout` are the options of `ddprepro compare`, and `steps=None` means all steps.
    `against` and `resumed` take a shell command or a list of words. `notify` is called with each line of progress.
    """
    require_linux()
    from ddprepro.compare.comparison import compare
    from ddprepro.compare.options import CompareOptions

    against, resumed = (
        other if other is None or isinstance(other, str) else _strings(other) for other in (against, resumed)
    )
    variables = dict(os.environ if env is None else env)
    options = CompareOptions.parse(_strings(command), steps, against, resumed, timeout, _path(cwd), variables)
    return compare(options, notify, functools.cache(lambda: _analyser((), False, None)))


@validate_arguments
def reduce(
    command: Sequence[StrOrPath],
    *,
    out: StrOrPath,
    budget: float = 600,
    steps: int | None = None,
    ignore: StrOrPaths = (),
    allow_unconfined: bool = False,
    cwd: StrOrPath | None = None,
    env: Mapping[str, str] | None = None,
    notify: Callable[[str], None] = lambda _: None,
) -> ReduceReport:
    """Shrink a failing command to a small case in the folder `out`, and return a report about it.

    The arguments from `out` to `allow_unconfined` are the options of `ddprepro reduce`. `notify` is called with each
    line of progress. After Ctrl-C, the best case so far is written before KeyboardInterrupt is raised.
    """
    require_linux()
    from ddprepro.reduce.options import ReduceOptions
    from ddprepro.reduce.reduction import reduce

    variables = dict(os.environ if env is None else env)
    options = ReduceOptions(
        _strings(command), Path(out), budget, steps, _strings(ignore), allow_unconfined, _path(cwd), variables
    )
    return reduce(options, notify)


@validate_arguments
def diagnose(logs: StrOrPaths = (), *, text: str | None = None, cases_dir: StrOrPath | None = None) -> Diagnosis:
    """Identify the failure in logs, Flight Recorder dumps or py-spy output. Give either paths as `logs`, or `text`."""
    from ddprepro.catalog.selection import all_catalog_items
    from ddprepro.diagnose import diagnose_sources
    from ddprepro.diagnose.model import Note
    from ddprepro.diagnose.reading.dump_detection import DumpsAndStacks
    from ddprepro.diagnose.reading.open_logs import open_sources, text_source
    from ddprepro.masking import Masker

    names = _strings(logs)
    catalog = all_catalog_items(_path(cases_dir))
    if bool(names) == (text is not None):
        raise UsageError("give exactly one of logs (paths) and text")
    if any("\n" in name for name in names):
        raise UsageError("the path of a log contains a newline; to diagnose a string, pass it as text=")
    snapshots = DumpsAndStacks()
    unreadable: list[str] = []
    sources = open_sources(names, snapshots, unreadable) if text is None else [text_source(text, snapshots)]
    diagnosis = diagnose_sources(sources, catalog)
    diagnosis.notes.extend(Note("unreadable", f"Not diagnosed: {printable(problem)}") for problem in unreadable)
    if snapshots.dumps or snapshots.stacks:
        from ddprepro.check.analyse_dumps import add_dump_findings

        diagnosis = add_dump_findings(diagnosis, snapshots, catalog)
    mask = Masker().fields
    matches = [replace(m, evidence=mask(m.evidence), facts=mask(m.facts, is_text=True)) for m in diagnosis.matches]
    return replace(diagnosis, matches=matches, notes=mask(diagnosis.notes), findings=mask(diagnosis.findings))
