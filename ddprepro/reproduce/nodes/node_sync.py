"""Keeps the nodes of a multi-node run synchronized.

Each node runs its own torchrun. The nodes share their evidence, so they all reach the same verdict.
"""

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
from ddprepro.reproduce.execution import PeerNodes
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.launch.command_line import Rendezvous
from ddprepro.reproduce.launch.ports import reserved_port
from ddprepro.reproduce.nodes.node_options import Topology
from ddprepro.reproduce.nodes.node_state_store import NodeStateStore
from ddprepro.reproduce.nodes.store_connection import StoreConnection, StoreError
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.results.model import RunReport
from ddprepro.reproduce.script_evidence import Ending, ScriptEvidence, ScriptOutput

# After torchrun fails on one node, the ranks on the other nodes get this long to record their own errors.
_FAILURE_GRACE_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class _NodeState:
    """The state of the current script on one node."""

    ending: Ending | None
    returncode: int | None
    rank_states: list[RankState]


def _to_json(value: object) -> str:
    return json.dumps(dataclasses.asdict(value))  # type: ignore[call-overload]


class Cluster(PeerNodes):
    """The other nodes of a multi-node run, reached through the c10d store on node 0."""

    def __init__(self, store: NodeStateStore, topology: Topology, interface: str) -> None:
        self._store = store
        self._topology = topology
        self._interface = interface
        self._script_number = 0
        self._failed_at: float | None = None
        self._state_parser = TypeAdapter(_NodeState)

    @contextlib.contextmanager
    def rendezvous(self) -> Iterator[Rendezvous]:
        self._script_number += 1
        self._failed_at = None
        with reserved_port() as port:
            ports = self._store.gather(f"{self._script_number}/port", str(port))
            yield Rendezvous(int(ports[0]), self._topology.host, self._topology.node_rank, self._interface)

    def exchange_state(
        self, ending: Ending | None, returncode: int | None, rank_states: list[RankState]
    ) -> tuple[Ending | None, list[RankState]]:
        posted = self._store.post(f"{self._script_number}/state", _to_json(_NodeState(ending, returncode, rank_states)))
        states = [self._state_parser.validate_json(state) for state in posted if state]
        all_rank_states = [rank_state for state in states for rank_state in state.rank_states]
        if ending:
            return ending, all_rank_states
        if kill_reason := next((state.ending for state in states if state.ending not in (None, "exit")), None):
            return kill_reason, all_rank_states
        if any(state.returncode for state in states):
            # torchrun kills only the ranks on its own node. The other ranks could wait for half an hour.
            self._failed_at = self._failed_at or time.monotonic()
            if time.monotonic() - self._failed_at > _FAILURE_GRACE_SECONDS:
                return "exit", []
        return None, all_rank_states

    def wait_for_others(self, stop: threading.Event) -> None:
        self._store.gather(f"{self._script_number}/read", "yes", stop)

    def merge_evidence(self, evidence: ScriptEvidence) -> ScriptEvidence:
        posted = self._store.gather(f"{self._script_number}/evidence", _to_json(evidence))
        return _merge_node_evidence(TypeAdapter(list[ScriptEvidence]).validate_python(list(map(json.loads, posted))))

    def sync_exit_status(self, report: RunReport) -> None:
        if not report.interrupted and not report.error:
            try:
                failed = self._store.gather("failed", json.dumps(report.failed))
            except NodeLost as error:
                report.error = str(error)
                return
            if "true" in failed and not report.failed:
                report.error = f"node {failed.index('true')} failed for a local reason; see the output of that node"


def _merge_node_evidence(parts: list[ScriptEvidence]) -> ScriptEvidence:
    outputs = [part.output for part in parts]
    decisive = next((part for part in parts if part.ending != "exit"), parts[0])
    return ScriptEvidence(
        ending=decisive.ending,
        returncode=next((part.returncode for part in parts if part.returncode), parts[0].returncode),
        seconds=max(part.seconds for part in parts),
        processes=[process for part in parts for process in part.processes],
        waits=max((part.waits for part in parts), key=len) if decisive.ending != "exit" else [],
        output=ScriptOutput(
            done_ranks=sorted({rank for output in outputs for rank in output.done_ranks}),
            measurements={
                name: [value for output in outputs for value in output.measurements[name]]
                for name in outputs[0].measurements
            },
            stderr_matches={pattern: text for output in outputs for pattern, text in output.stderr_matches.items()},
            stderr_tail="\n".join(output.stderr_tail for output in outputs).strip(),
        ),
    )


def _node_configuration(
    topology: Topology, interpreter: Interpreter, cases: list[Case], options: RunOptions
) -> dict[str, object]:
    """Return everything that must be equal on all nodes for them to run the same scripts in the same way."""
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
        "mount permission": any(s.shm_size for case in cases for s in case.scripts) and can_mount_private_shm(),
        "installed modules": interpreter.modules,
        "cases": [case.id for case in cases],
        "case files": hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12],
    }


@contextlib.contextmanager
def join_cluster(
    topology: Topology, interpreter: Interpreter, cases: list[Case], options: RunOptions, notify: Callable[[str], None]
) -> Iterator[Cluster]:
    """Connect to the other nodes and check that all have the same configuration. Tell them when this node leaves."""
    if not in_range(interpreter.torch, ">=1.10"):
        raise UsageError(f"--nnodes needs torch 1.10 or later for torchrun, but this is torch {interpreter.torch}")
    interface = topology.interface()
    endpoint = f"{topology.host}:{topology.port}"
    notify(f"Node {topology.node_rank} of {topology.nodes} is waiting for the other nodes at {endpoint}.")
    with contextlib.closing(StoreConnection(interpreter.executable, topology)) as connection:
        try:
            connection.connect(topology.timeout)
        except StoreError as error:
            if topology.node_rank == 0:
                raise UsageError(f"cannot listen at --rdzv-endpoint {endpoint} on this node: {error}") from None
            raise NodeLost(f"node 0 did not join at {endpoint} within {topology.timeout:g} s ({error})") from None
        store = NodeStateStore(connection, topology)
        try:
            configuration = _node_configuration(topology, interpreter, cases, options)
            first, *others = map(json.loads, store.gather("setting", json.dumps(configuration)))
            for node, other in enumerate(others, start=1):
                if key := next((key for key in configuration if other.get(key) != first.get(key)), None):
                    values = f"{first.get(key)} on node 0, {other.get(key)} on node {node}"
                    raise UsageError(f"the nodes differ in {key}: {values}")
            yield Cluster(store, topology, interface)
        finally:
            store.leave(f"node {topology.node_rank} left the run")
