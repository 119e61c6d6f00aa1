"""Accesses a c10d TCPStore through a helper process, because ddprepro itself does not import torch."""

import contextlib
import json
import select
import subprocess
import threading

from ddprepro.process.start_probe_program import start_program
from ddprepro.reproduce.nodes.node_options import Topology
from ddprepro.text import one_line

_MAX_TORCH_IMPORT_SECONDS = 120


class StoreError(Exception):
    """The store could not be reached, or it reported an error."""


class StoreConnection:
    """A connection to the c10d store. On node 0, the helper process also hosts the store."""

    def __init__(self, python: str, topology: Topology) -> None:
        arguments = [topology.host, topology.port, topology.timeout, *(["host"] if topology.node_rank == 0 else [])]
        self._process = start_program(python, "store_client", *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lock = threading.Lock()
        self._error = ""

    def connect(self, timeout: float) -> None:
        self._read_reply(timeout + _MAX_TORCH_IMPORT_SECONDS)

    def exchange(self, values: dict[str, str], keys: list[str], timeout: float) -> list[str]:
        """Set the given values, and then return the values of `keys`. A key that was never set has the value ""."""
        assert self._process.stdin
        with self._lock:
            if self._error:
                raise StoreError(self._error)
            with contextlib.suppress(OSError):  # if the helper has exited, reading its reply reports that
                self._process.stdin.write(json.dumps({"set": values, "get": keys}).encode() + b"\n")
                self._process.stdin.flush()
            return self._read_reply(timeout)

    def _read_reply(self, timeout: float) -> list[str]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            reply = {"error": f"no answer in {timeout:.0f} s"}
        else:
            reply = json.loads(self._process.stdout.readline() or '{"error": "the connection was closed"}')
        if "error" in reply:
            self._error = one_line(reply["error"].partition("\n")[0], 200)
            raise StoreError(self._error)
        return list(reply["values"])

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.communicate()
