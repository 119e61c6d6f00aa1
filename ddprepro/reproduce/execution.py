"""Running one script to its end, and gathering what happened."""

import contextlib
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ddprepro.catalog.record import ExpectExit
from ddprepro.errors import Interrupted
from ddprepro.evidence.model import RankState
from ddprepro.evidence.rank_states import is_deadlock, read_rank_states
from ddprepro.process.job import Job
from ddprepro.reproduce.launch.plan import Plan, Rendezvous
from ddprepro.reproduce.launch.ports import reserved_port
from ddprepro.reproduce.launch.warm import WarmServer
from ddprepro.reproduce.output import log_files, read_output
from ddprepro.reproduce.results.model import RunReport
from ddprepro.reproduce.script_evidence import Ending, ScriptEvidence, read_processes

_POLL_SECONDS = 0.1
_MAX_OUTPUT_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Limits:
    timeout: float
    deadlock_after: float
    stop: threading.Event


class Peers:
    """The other nodes of a run. This one is for a run that has none."""

    @contextlib.contextmanager
    def rendezvous(self) -> Iterator[Rendezvous]:
        with reserved_port() as port:
            yield Rendezvous(port)

    def exchange(
        self, ending: Ending | None, returncode: int | None, waits: list[RankState]
    ) -> tuple[Ending | None, list[RankState]]:
        """Given this node's state, whether the script is over here, and every node's waits."""
        return ending, waits

    def announce(self, ending: Ending, waits: list[RankState]) -> None:
        """Tells the others that this node is about to stop the script."""

    def wait_for_others(self, stop: threading.Event) -> None:
        """Returns once every node has read what its processes recorded."""

    def combine(self, evidence: ScriptEvidence) -> ScriptEvidence:
        return evidence

    def finish(self, report: RunReport) -> None:
        """Brings the report's status in line with the other nodes'."""


def execute(plan: Plan, logs: Path, limits: Limits, peers: Peers, server: WarmServer | None = None) -> ScriptEvidence:
    stdout, stderr = log_files(logs)
    logs.parent.mkdir(parents=True, exist_ok=True)
    for path in (stdout, stderr):
        path.write_bytes(b"")
    with _scratch_copy(plan.case.folder) as scratch, peers.rendezvous() as rendezvous:
        keeper = server.new_keeper(limits.stop) if server else None
        started = time.monotonic()
        with Job(
            plan.command(rendezvous),
            plan.variables(rendezvous, scratch),
            scratch / "case",
            stdout,
            stderr,
            scratch=scratch,
            warm_keeper=keeper,
            script=plan.script.path.name,
            shm_size=plan.script.shm_size,
            launcher=plan.script.launcher,
            ranks=plan.placement.local_ranks,
        ) as job:
            ending, waits = _watch(job, scratch, [stdout, stderr], limits, peers)
            # Read before any node's clean-up, whose signals cause failures of their own.
            processes = read_processes(scratch / "evidence", job.returncode, base=scratch / "case")
            peers.wait_for_others(limits.stop)
        patterns = [expected.stderr for expected in plan.case.record.expect if isinstance(expected, ExpectExit)]
        evidence = ScriptEvidence(
            ending=ending,
            returncode=job.returncode,
            seconds=time.monotonic() - started,
            warm=keeper is not None,
            processes=processes,
            waits=waits,
            output=read_output(stdout, stderr, [expected.measure for expected in plan.case.measures], patterns),
        )
    return peers.combine(evidence)


@contextlib.contextmanager
def _scratch_copy(folder: Path) -> Iterator[Path]:
    # The name is short because sockets are made in here, and their paths may not pass 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ddp", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        shutil.copytree(folder, scratch / "case", ignore=shutil.ignore_patterns(".*", "__pycache__"))
        (scratch / "case").chmod(0o700)  # the original may be read-only
        (scratch / "evidence").mkdir()
        yield scratch


def _watch(job: Job, scratch: Path, logs: list[Path], limits: Limits, peers: Peers) -> tuple[Ending, list[RankState]]:
    deadline = time.monotonic() + limits.timeout
    while True:
        ending: Ending | None = None
        waits: list[RankState] = []
        if job.has_exited(within=_POLL_SECONDS):
            ending = "exit"
        else:
            waits = read_rank_states(scratch / "evidence", base=scratch / "case")
            if time.monotonic() > deadline:
                ending = "timeout"
            elif sum(path.stat().st_size for path in logs) > _MAX_OUTPUT_BYTES:
                ending = "flood"
        if limits.stop.is_set():
            raise Interrupted
        ending, all_waits = peers.exchange(ending, job.returncode, waits)
        if ending:
            return ending, all_waits
        if is_deadlock(all_waits, limits.deadlock_after):
            peers.announce("deadlock", waits)
            return "deadlock", all_waits
