"""Runs one script of a case until it exits or must be killed, and collects the evidence for its verdict."""

import contextlib
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.case_toml_schema import ExpectExit
from ddprepro.errors import Interrupted
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_deadlock, read_rank_states
from ddprepro.process.job import SupervisedJob
from ddprepro.reproduce.launch.command_line import LaunchPlan, Rendezvous
from ddprepro.reproduce.launch.ports import reserved_port
from ddprepro.reproduce.launch.warm_server import WarmServer
from ddprepro.reproduce.results.model import RunReport
from ddprepro.reproduce.script_evidence import Ending, ScriptEvidence, read_processes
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
    plan: LaunchPlan, stem: Path, limits: ScriptLimits, peers: PeerNodes, server: WarmServer | None = None
) -> ScriptEvidence:
    """Run a script in a copy of its case's folder, with a warm start if a server is given. Return the evidence.

    The logs are written to the path `stem` with the suffixes .stdout and .stderr.
    """
    stdout, stderr = log_files(stem)
    stem.parent.mkdir(parents=True, exist_ok=True)
    for path in (stdout, stderr):
        path.write_bytes(b"")
    with _scratch_copy(plan.case.folder) as scratch, peers.rendezvous() as rendezvous:
        supervisor = server.fork_supervisor(limits.stop) if server else None
        started = time.monotonic()
        with SupervisedJob(
            plan.command(rendezvous),
            plan.variables(rendezvous, scratch),
            scratch / "case",
            stdout,
            stderr,
            scratch=scratch,
            warm_supervisor=supervisor,
            script=plan.script.path.name,
            shm_size=plan.script.shm_size,
            launcher=plan.script.launcher,
            ranks=plan.placement.local_ranks,
        ) as job:
            ending, rank_states = _monitor(job, scratch, [stdout, stderr], limits, peers)
            # Read this before any node kills its processes, because the signals cause secondary errors.
            processes = read_processes(scratch / "evidence", job.returncode, base=scratch / "case")
            peers.wait_for_others(limits.stop)
        patterns = [expected.stderr for expected in plan.case.record.expect if isinstance(expected, ExpectExit)]
        evidence = ScriptEvidence(
            ending=ending,
            returncode=job.returncode,
            seconds=time.monotonic() - started,
            warm=supervisor is not None,
            processes=processes,
            waits=rank_states,
            output=read_output(stdout, stderr, [expected.measure for expected in plan.case.measures], patterns),
        )
    return peers.merge_evidence(evidence)


@contextlib.contextmanager
def _scratch_copy(folder: Path) -> Iterator[Path]:
    """Make a temporary folder that holds a copy of the case's folder and an empty folder for the evidence.

    Its name is short because sockets are created in it, and the path of a socket is limited to 107 bytes.
    """
    with tempfile.TemporaryDirectory(prefix="ddp", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        shutil.copytree(folder, scratch / "case", ignore=shutil.ignore_patterns(".*", "__pycache__"))
        (scratch / "case").chmod(0o700)  # the original may be read-only
        (scratch / "evidence").mkdir()
        yield scratch


def _monitor(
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
            if time.monotonic() > deadline:
                ending = "timeout"
            elif sum(path.stat().st_size for path in logs) > _MAX_OUTPUT_BYTES:
                ending = "flood"
        if limits.stop.is_set():
            raise Interrupted
        ending, all_states = peers.exchange_state(ending, job.returncode, rank_states)
        if ending:
            return ending, all_states
        if is_deadlock(all_states, limits.deadlock_after):
            peers.exchange_state("deadlock", None, rank_states)  # tell the other nodes before the script is killed
            return "deadlock", all_states
