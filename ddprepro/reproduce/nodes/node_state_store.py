"""A notice board in the store, which knows when a node has stopped coming to it."""

import contextlib
import threading
import time
from typing import NoReturn

from ddprepro.errors import Interrupted, NodeLost
from ddprepro.reproduce.nodes.store import Store, StoreError
from ddprepro.reproduce.nodes.topology import Topology

_SECONDS_OF_SILENCE = 20.0
_BEAT_SECONDS = 0.5
_SECONDS_TO_SEE_OTHERS_OUT = 5.0


class NodeStateStore:
    def __init__(self, store: Store, topology: Topology) -> None:
        self._store, self._topology = store, topology
        self._closing = threading.Event()
        self._loss: str | None = None
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()

    def post(self, topic: str, value: str | None = None) -> list[str]:
        """Every node's latest value on a topic, after posting this node's."""
        if self._loss:
            raise NodeLost(self._loss)
        return self._exchange(topic, value)

    def gather(self, topic: str, value: str, stop: threading.Event | None = None) -> list[str]:
        """Waits for every node's value. A node that posted and then left has still answered."""
        while True:
            loss, values = self._loss, self._exchange(topic, value)
            if all(values):
                return values
            if loss:
                raise NodeLost(loss)
            if stop and stop.is_set():
                raise Interrupted
            time.sleep(0.02)

    def leave(self, why: str) -> None:
        """Tells the others, so that they need not wait out the silence."""
        self._loss = self._loss or why
        self._closing.set()
        self._beating.join()
        with contextlib.suppress(NodeLost):
            deadline = time.monotonic() + _SECONDS_TO_SEE_OTHERS_OUT
            left = self._exchange("left", self._loss)
            # The store goes with node 0, which therefore leaves last.
            while self._topology.node_rank == 0 and not all(left) and time.monotonic() < deadline:
                time.sleep(0.05)
                left = self._exchange("left", None)

    def _exchange(self, topic: str, value: str | None) -> list[str]:
        keys = [f"ddprepro/{topic}/{node}" for node in range(self._topology.nodes)]
        values = {keys[self._topology.node_rank]: value} if value else {}
        try:
            return self._store.exchange(values, keys, within=_SECONDS_OF_SILENCE)
        except StoreError as error:
            self._lose(f"lost node 0, which holds the store ({error})")

    def _lose(self, why: str) -> NoReturn:
        self._loss = self._loss or why
        raise NodeLost(self._loss)

    def _beat(self) -> None:
        started = time.monotonic()
        heard = dict.fromkeys(range(self._topology.nodes), ("", started))
        with contextlib.suppress(NodeLost):
            while not self._closing.is_set():
                beats, now = self._exchange("beat", str(time.monotonic())), time.monotonic()
                for node, beat in enumerate(beats):
                    if beat != heard[node][0]:
                        heard[node] = beat, now
                    elif not beat and now - started > self._topology.patience:
                        self._lose(f"node {node} did not come within {self._topology.patience:g} s")
                    elif beat and now - heard[node][1] > _SECONDS_OF_SILENCE:
                        self._lose(f"lost node {node}: it has been silent for {_SECONDS_OF_SILENCE:g} s")
                if why := next(filter(None, self._exchange("left", None)), None):
                    self._lose(why)
                self._closing.wait(_BEAT_SECONDS)
