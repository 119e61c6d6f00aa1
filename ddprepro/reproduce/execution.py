"""Runs one script of a case until it exits or must be killed, and collects the evidence for its verdict."""

import contextlib
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ddprepro.catalog.case import Script
from ddprepro.catalog.case_toml_schema import ExpectExit
from ddprepro.errors import Interrupted
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_deadlock, read_rank_states
from ddprepro.masking import Masker
from ddprepro.probe.protocol import BLOCKED_MARK
from ddprepro.process.job import SupervisedJob
from ddprepro.reproduce.launch.command_line import LaunchPlan, Rendezvous
from ddprepro.reproduce.launch.ports import reserved_port
from ddprepro.reproduce.launch.warm_server import WarmServer
from ddprepro.reproduce.results.model import RunReport
from ddprepro.reproduce.script_evidence import Ending, ScriptEvidence, read_processes
from ddprepro.reproduce.script_findings import apply_rules, read_recording
from ddprepro.reproduce.script_output import log_files, read_output

_POLL_SECONDS = 0.1
_MAX_OUTPUT_BYTES = 4 * 2**30


@dataclass(frozen=True)
class ScriptLimits:
    """The conditions under which ddprepro kills a script. Times are in seconds.

    `deadlock_after` is how long all ranks must be blocked to prove a deadlock. `stop` is set on an interruption.
    """

    timeout: float
    deadlock_after: float
    stop: threading.Event


class PeerNodes:
    """The interface to the other nodes of a run. This base class is for a run on a single node."""

    @contextlib.contextmanager
    def rendezvous(self) -> Iterator[Rendezvous]:
        """Reserve the address and port at which the ranks of the next script connect."""
        with reserved_port() as port:
            yield Rendezvous(port)

    def exchange_state(
        self, ending: Ending | None, returncode: int | None, rank_states: list[RankState]
    ) -> tuple[Ending | None, list[RankState]]:
        """Share this node's state. Return how the script ended (None if it still runs) and every rank's state."""
        return ending, rank_states

    def wait_for_others(self, stop: threading.Event) -> None:
        """Block until every node has read what its processes recorded."""

    def merge_evidence(self, evidence: ScriptEvidence) -> ScriptEvidence:
        """Return the evidence of all nodes, given the evidence of this node."""
        return evidence

    def sync_exit_status(self, report: RunReport) -> None:
        """Mark the report as failed if another node failed, so that all nodes exit with the same status."""


def execute_script(
    plan: LaunchPlan,
    stem: Path,
    limits: ScriptLimits,
    peers: PeerNodes,
    server: WarmServer | None = None,
    wrapper: Sequence[str] = (),
) -> ScriptEvidence:
    """Run a script in a copy of its case's folder, with a warm start if a server is given. Return the evidence.

    The logs are written to the path `stem` with the suffixes .stdout and .stderr. `wrapper` is a program that runs
    the script in a cold start, such as a sandbox.
    """
    stdout, stderr = log_files(stem)
    stem.parent.mkdir(parents=True, exist_ok=True)
    for path in (stdout, stderr):
        path.write_bytes(b"")
    with _scratch_copy(plan.case.folder, plan.script) as scratch, peers.rendezvous() as rendezvous:
        supervisor = server.fork_supervisor(limits.stop) if server else None
        started = time.monotonic()
        with SupervisedJob(
            [*wrapper, *plan.command(rendezvous)],
            plan.variables(rendezvous, scratch),
            scratch / "case",
            stdout,
            stderr,
            scratch=scratch,
            warm_supervisor=supervisor,
            arguments=[plan.script.path.name, *plan.script.args],
            shm_size=plan.script.shm_size,
            launcher=plan.script.launcher,
            ranks=plan.placement.local_ranks,
        ) as job:
            ending, rank_states = monitor_script(job, scratch, [stdout, stderr], limits, peers)
            # Read this before any node kills its processes, because the signals cause secondary errors.
            processes = read_processes(scratch / "evidence", job.returncode, base=scratch / "case")
            recording = (
                read_recording(scratch, ending, job.returncode, rank_states, Masker())
                if plan.case.expected_rules
                else None
            )
            peers.wait_for_others(limits.stop)
        exits = [expected for expected in plan.case.record.expect if isinstance(expected, ExpectExit)]
        patterns = [expected.stderr for expected in exits if expected.stderr]
        evidence = ScriptEvidence(
            ending=ending,
            returncode=job.returncode,
            seconds=time.monotonic() - started,
            warm=supervisor is not None,
            processes=processes,
            waits=rank_states,
            output=read_output(stdout, stderr, [expected.measure for expected in plan.case.measures], patterns),
        )
    if recording:
        findings, unchecked_rules = apply_rules(recording, plan.case.expected_rules)
        evidence = replace(evidence, findings=findings, unchecked_rules=unchecked_rules)
    return peers.merge_evidence(evidence)


@contextlib.contextmanager
def _scratch_copy(folder: Path, script: Script) -> Iterator[Path]:
    """Make a temporary folder that holds a copy of the case's folder and an empty folder for the evidence.

    Its name is short because sockets are created in it, and the path of a socket is limited to 107 bytes. The data
    files that the script requires are linked, because they may be large.
    """
    with tempfile.TemporaryDirectory(prefix="ddp", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        linked = {folder / name for name in script.requires.files}

        def ignore(parent: str, names: list[str]) -> list[str]:
            return [name for name in names if name[0] == "." or name == "__pycache__" or Path(parent, name) in linked]

        for source in filter(None, (folder, script.changed_files)):
            shutil.copytree(source, scratch / "case", ignore=ignore, copy_function=_copy_over, dirs_exist_ok=True)
        (scratch / "case").chmod(0o700)  # the original may be read-only
        for path in sorted(linked):
            _link(path, scratch / "case" / path.relative_to(folder))
        (scratch / "evidence").mkdir()
        (scratch / "evidence" / "intact").touch()
        yield scratch


def _link(original: Path, link: Path) -> None:
    """Link a file or a folder, apart from the files of it that a fix has replaced."""
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(original.resolve())
    elif original.is_dir() and not link.is_symlink():
        for entry in original.iterdir():
            _link(entry, link / entry.name)


def _copy_over(source: str, destination: str) -> None:
    """Copy a file, even over a read-only one."""
    Path(destination).unlink(missing_ok=True)
    shutil.copy2(source, destination)


def monitor_script(
    job: SupervisedJob, scratch: Path, logs: list[Path], limits: ScriptLimits, peers: PeerNodes
) -> tuple[Ending, list[RankState]]:
    """Poll the job until it exits or reaches a limit. Return how it ended and the last state of every rank."""
    deadline = time.monotonic() + limits.timeout
    while True:
        ending: Ending | None = None
        rank_states: list[RankState] = []
        if job.has_exited(within=_POLL_SECONDS):
            ending = "exit"
        else:
            rank_states = read_rank_states(scratch / "evidence", base=scratch / "case")
            if any((scratch / "evidence").glob(f"*.{BLOCKED_MARK}")):
                ending = "steps"
            elif time.monotonic() > deadline:
                ending = "timeout"
            elif sum(path.stat().st_size for path in logs if path.exists()) > _MAX_OUTPUT_BYTES:
                ending = "flood"
        if limits.stop.is_set():
            raise Interrupted
        ending, all_states = peers.exchange_state(ending, job.returncode, rank_states)
        if ending:
            return ending, all_states
        if is_deadlock(all_states, limits.deadlock_after):
            peers.exchange_state("deadlock", None, rank_states)  # tell the other nodes before the script is killed
            return "deadlock", all_states
