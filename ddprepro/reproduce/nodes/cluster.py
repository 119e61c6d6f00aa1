"""Nodes in lockstep: each runs its own torchrun, all share their evidence, and so all reach the same verdict."""

import contextlib
import dataclasses
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator

from pydantic import TypeAdapter

from ddprepro import __version__
from ddprepro.catalog.case import Case
from ddprepro.catalog.versions import in_range
from ddprepro.errors import NodeLost, UsageError
from ddprepro.evidence.model import RankState
from ddprepro.process.machine import can_mount_private_shm
from ddprepro.reproduce.execution import Peers
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.launch.plan import Rendezvous
from ddprepro.reproduce.launch.ports import reserved_port
from ddprepro.reproduce.nodes.node_state_store import NodeStateStore
from ddprepro.reproduce.nodes.store import Store, StoreError
from ddprepro.reproduce.nodes.topology import Topology
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.results.model import RunReport
from ddprepro.reproduce.script_evidence import Ending, Output, ScriptEvidence

# After one node's torchrun has failed, how long another's ranks get to record their own errors.
_SECONDS_TO_FOLLOW = 5.0


@dataclasses.dataclass(frozen=True)
class _State:
    ending: Ending | None
    returncode: int | None
    waits: list[RankState]


def _encode(value: object) -> str:
    return json.dumps(dataclasses.asdict(value))  # type: ignore[call-overload]


class Cluster(Peers):
    def __init__(self, board: NodeStateStore, topology: Topology, interface: str) -> None:
        self._board, self._topology, self._interface = board, topology, interface
        self._script = 0
        self._failed_at: float | None = None
        self._states, self._evidence = TypeAdapter(_State), TypeAdapter(ScriptEvidence)

    @contextlib.contextmanager
    def rendezvous(self) -> Iterator[Rendezvous]:
        self._script += 1
        self._failed_at = None
        with reserved_port() as port:
            ports = self._board.gather(f"{self._script}/port", str(port))
            yield Rendezvous(int(ports[0]), self._topology.host, self._topology.node_rank, self._interface)

    def exchange(
        self, ending: Ending | None, returncode: int | None, waits: list[RankState]
    ) -> tuple[Ending | None, list[RankState]]:
        posted = self._board.post(f"{self._script}/state", _encode(_State(ending, returncode, waits)))
        states = [self._states.validate_json(state) for state in posted if state]
        all_waits = [wait for state in states for wait in state.waits]
        if ending:
            return ending, all_waits
        if stopped := next((state.ending for state in states if state.ending not in (None, "exit")), None):
            return stopped, all_waits
        if any(state.returncode for state in states):
            # torchrun ends only its own node's ranks, and the others could wait for half an hour.
            self._failed_at = self._failed_at or time.monotonic()
            if time.monotonic() - self._failed_at > _SECONDS_TO_FOLLOW:
                return "exit", []
        return None, all_waits

    def announce(self, ending: Ending, waits: list[RankState]) -> None:
        self._board.post(f"{self._script}/state", _encode(_State(ending, None, waits)))

    def wait_for_others(self, stop: threading.Event) -> None:
        self._board.gather(f"{self._script}/read", "yes", stop)

    def combine(self, evidence: ScriptEvidence) -> ScriptEvidence:
        posted = self._board.gather(f"{self._script}/evidence", _encode(evidence))
        return _joined([self._evidence.validate_python(json.loads(part)) for part in posted])

    def finish(self, report: RunReport) -> None:
        if not report.interrupted and not report.error:
            try:
                failed = self._board.gather("failed", json.dumps(report.failed))
            except NodeLost as lost:
                report.error = str(lost)
                return
            if "true" in failed and not report.failed:
                report.error = f"node {failed.index('true')} had a failure of its own; see its output"


def _joined(parts: list[ScriptEvidence]) -> ScriptEvidence:
    outputs = [part.output for part in parts]
    stopped = next((part for part in parts if part.ending != "exit"), parts[0])
    return ScriptEvidence(
        ending=stopped.ending,
        returncode=next((part.returncode for part in parts if part.returncode), parts[0].returncode),
        seconds=max(part.seconds for part in parts),
        processes=[process for part in parts for process in part.processes],
        waits=max((part.waits for part in parts), key=len) if stopped.ending != "exit" else [],
        output=Output(
            done_ranks=sorted({rank for output in outputs for rank in output.done_ranks}),
            measurements={
                name: [value for output in outputs for value in output.measurements[name]]
                for name in outputs[0].measurements
            },
            stderr_matches={pattern: text for output in outputs for pattern, text in output.stderr_matches.items()},
            stderr_tail="\n".join(output.stderr_tail for output in outputs).strip(),
        ),
    )


def _setting(topology: Topology, interpreter: Interpreter, cases: list[Case], options: RunOptions) -> dict[str, object]:
    """What the nodes must have in common to take the same steps."""
    files = [path for case in cases for path in (case.folder / "case.toml", *(s.path for s in case.scripts))]
    return {
        "ddprepro": __version__,
        "--nnodes": topology.nodes,
        "--gpus": options.ranks,
        "--strict": options.strict,
        "torch": interpreter.torch,
        "Python": interpreter.python.rpartition(".")[0],
        "GPUs in use": min(len(interpreter.gpus), options.ranks),
        "backends": interpreter.backends,
        "the right to mount": any(s.shm_size for case in cases for s in case.scripts) and can_mount_private_shm(),
        "installed modules": interpreter.modules,
        "cases": [case.id for case in cases],
        "case files": hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12],
    }


@contextlib.contextmanager
def join_cluster(
    topology: Topology, interpreter: Interpreter, cases: list[Case], options: RunOptions, notify: Callable[[str], None]
) -> Iterator[Cluster]:
    if not in_range(interpreter.torch, ">=1.10"):
        raise UsageError(f"--nnodes needs torchrun, which came with torch 1.10; this is {interpreter.torch}")
    interface, endpoint = topology.interface(), f"{topology.host}:{topology.port}"
    notify(f"Node {topology.node_rank} of {topology.nodes}: waiting for the others at {endpoint}")
    serves = topology.node_rank == 0
    with contextlib.closing(
        Store(interpreter.executable, topology.host, topology.port, serves, topology.patience)
    ) as store:
        try:
            store.connect()
        except StoreError as error:
            if serves:
                raise UsageError(f"cannot serve --rdzv-endpoint {endpoint} from this host: {error}") from None
            raise NodeLost(f"node 0 did not come to {endpoint} within {topology.patience:g} s ({error})") from None
        board = NodeStateStore(store, topology)
        try:
            own = _setting(topology, interpreter, cases, options)
            settings = [json.loads(setting) for setting in board.gather("setting", json.dumps(own))]
            for node, setting in enumerate(settings):
                if key := next((key for key in own if setting.get(key) != settings[0].get(key)), None):
                    raise UsageError(
                        f"nodes differ in {key}: {settings[0].get(key)} on 0, {setting.get(key)} on {node}"
                    )
            yield Cluster(board, topology, interface)
        finally:
            board.leave(f"node {topology.node_rank} left the run")
