"""The c10d store, reached through the interpreter under test."""

import contextlib
import json
import select
import subprocess
import threading

from ddprepro.process.programs import start_program
from ddprepro.text import one_line

_SECONDS_TO_IMPORT_TORCH = 120


class StoreError(Exception):
    pass


class Store:
    def __init__(self, python: str, host: str, port: int, serve: bool, patience: float) -> None:
        arguments = [host, port, patience, *(["host"] if serve else [])]
        self._process = start_program(python, "store_client", *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lock = threading.Lock()
        self._patience = patience
        self._problem = ""

    def connect(self) -> None:
        self._answer(self._patience + _SECONDS_TO_IMPORT_TORCH)

    def exchange(self, values: dict[str, str], keys: list[str], within: float) -> list[str]:
        """Sets the values, then reads the keys. One that was never set reads as empty."""
        assert self._process.stdin
        with self._lock:
            if self._problem:
                raise StoreError(self._problem)
            with contextlib.suppress(OSError):  # a helper that has gone gives no answer, which says so
                self._process.stdin.write(json.dumps({"set": values, "get": keys}).encode() + b"\n")
                self._process.stdin.flush()
            return self._answer(within)

    def _answer(self, within: float) -> list[str]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], within)[0]:
            answer = {"error": f"no answer in {within:.0f} s"}
        else:
            answer = json.loads(self._process.stdout.readline() or '{"error": "the connection ended"}')
        if "error" in answer:
            self._problem = one_line(answer["error"].partition("\n")[0], 200)
            raise StoreError(self._problem)
        return list(answer["values"])

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.communicate()
