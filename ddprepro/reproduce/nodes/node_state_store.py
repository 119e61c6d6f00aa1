"""Exchanges values between nodes through the c10d store, and detects a lost node with heartbeats."""

import contextlib
import threading
import time
from typing import NoReturn

from ddprepro.errors import Interrupted, NodeLost
from ddprepro.reproduce.nodes.node_options import Topology
from ddprepro.reproduce.nodes.store_connection import StoreConnection, StoreError

_MAX_SILENCE_SECONDS = 20.0
_HEARTBEAT_SECONDS = 0.5
_MAX_SHUTDOWN_WAIT_SECONDS = 5.0


class NodeStateStore:
    """Holds one value for each topic and node. Its methods raise NodeLost once a node has been lost."""

    def __init__(self, store: StoreConnection, topology: Topology) -> None:
        self._store = store
        self._topology = topology
        self._closing = threading.Event()
        self._loss_reason: str | None = None
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat, daemon=True)
        self._heartbeat_thread.start()

    def post(self, topic: str, value: str) -> list[str]:
        """Publish this node's value for a topic, and return the latest value of every node ("" if it has none)."""
        if self._loss_reason:
            raise NodeLost(self._loss_reason)
        return self._exchange(topic, value)

    def gather(self, topic: str, value: str, stop: threading.Event | None = None) -> list[str]:
        """Publish this node's value for a topic, and block until every node has published one. Return them all.

        A node that published its value and then left does not cause an error.
        """
        while True:
            loss_reason = self._loss_reason  # read first, so that a value published before the loss is still seen
            values = self._exchange(topic, value)
            if all(values):
                return values
            if loss_reason:
                raise NodeLost(loss_reason)
            if stop and stop.is_set():
                raise Interrupted
            time.sleep(0.02)

    def leave(self, reason: str) -> None:
        """Tell the other nodes that this node is leaving, so that they do not wait for the heartbeat timeout.

        Node 0 leaves last, because the store stops when it exits.
        """
        self._loss_reason = self._loss_reason or reason
        self._closing.set()
        self._heartbeat_thread.join()
        with contextlib.suppress(NodeLost):
            deadline = time.monotonic() + _MAX_SHUTDOWN_WAIT_SECONDS
            while not all(self._exchange("left", self._loss_reason)):
                if self._topology.node_rank != 0 or time.monotonic() > deadline:
                    return
                time.sleep(0.05)

    def _exchange(self, topic: str, value: str | None) -> list[str]:
        keys = [f"ddprepro/{topic}/{node}" for node in range(self._topology.nodes)]
        values = {keys[self._topology.node_rank]: value} if value else {}
        try:
            return self._store.exchange(values, keys, timeout=_MAX_SILENCE_SECONDS)
        except StoreError as error:
            self._raise_node_lost(f"lost node 0, which hosts the store ({error})")

    def _raise_node_lost(self, reason: str) -> NoReturn:
        self._loss_reason = self._loss_reason or reason
        raise NodeLost(self._loss_reason)

    def _run_heartbeat(self) -> None:
        """Publish this node's heartbeat regularly, until another node leaves, fails to join or stops responding."""
        started = time.monotonic()
        last_heartbeat = dict.fromkeys(range(self._topology.nodes), ("", started))
        with contextlib.suppress(NodeLost):
            while not self._closing.is_set():
                heartbeats = self._exchange("beat", str(time.monotonic()))
                now = time.monotonic()
                for node, heartbeat in enumerate(heartbeats):
                    if heartbeat != last_heartbeat[node][0]:
                        last_heartbeat[node] = heartbeat, now
                    elif not heartbeat and now - started > self._topology.timeout:
                        self._raise_node_lost(f"node {node} did not join within {self._topology.timeout:g} s")
                    elif heartbeat and now - last_heartbeat[node][1] > _MAX_SILENCE_SECONDS:
                        self._raise_node_lost(f"lost node {node}: it sent no heartbeat for {_MAX_SILENCE_SECONDS:g} s")
                if reason := next(filter(None, self._exchange("left", None)), None):
                    self._raise_node_lost(reason)
                self._closing.wait(_HEARTBEAT_SECONDS)
