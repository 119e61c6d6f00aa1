"""Running cases one at a time, as a test runner asks for them, with what is slow to start kept between them."""

import contextlib
import functools
from dataclasses import dataclass

from ddprepro.catalog.case import Case
from ddprepro.errors import UsageError
from ddprepro.reproduce.execution import Peers
from ddprepro.reproduce.flow import Target
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.interpreters.store import newest_available, use_environment
from ddprepro.reproduce.launch.warm import WarmServer
from ddprepro.reproduce.listener import Listener
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.results.model import AFFECTED, CaseResult
from ddprepro.reproduce.scheduling.affected import INSTALLED, choose_torch, installed_interpreter
from ddprepro.reproduce.scheduling.logs import LogFolder
from ddprepro.reproduce.scheduling.suite import prepare_interpreter, run_suite, start_server


@dataclass(frozen=True)
class _Ready:
    interpreter: Interpreter
    server: WarmServer | None


class Session:
    """`cases` are all that it may be asked for, so that one server can preload what any of them needs."""

    def __init__(self, cases: list[Case], target: Target, options: RunOptions, listener: Listener) -> None:
        self._cases, self._target, self._options, self._listener = cases, target, options, listener
        self._stack = contextlib.ExitStack()
        self._ready: dict[str, _Ready | UsageError] = {}  # by torch version; a failed build is not tried for each case
        self._newest = functools.cache(functools.partial(newest_available, notify=listener.note))

    @functools.cached_property
    def _installed(self) -> Interpreter | None:
        return installed_interpreter(self._target.python, self._cases, self._options)

    def _interpreter(self, version: str) -> Interpreter:
        if version == INSTALLED and self._installed:
            return self._installed
        python = self._target.python
        if version != INSTALLED:
            environment = use_environment(version, self._listener.note, extras=self._options.extras)
            python = self._stack.enter_context(environment)
        return prepare_interpreter(python, self._cases, self._options)

    def _prepare(self, version: str) -> _Ready:
        interpreter = self._interpreter(version)
        if server := start_server(self._cases, interpreter, self._options):
            self._stack.callback(server.close)
        return _Ready(interpreter, server)

    def run(self, case: Case) -> CaseResult:
        version = self._target.torch or INSTALLED
        if version == AFFECTED:
            version = choose_torch(case, self._installed, self._options, self._newest, self._listener)
        if version not in self._ready:
            try:
                self._ready[version] = self._prepare(version)
            except UsageError as error:
                self._ready[version] = error
        if isinstance(ready := self._ready[version], UsageError):
            raise ready
        with LogFolder(self._options.log_dir) as logs:
            report = run_suite([case], ready.interpreter, self._options, logs, self._listener, Peers(), ready.server)
        return report.cases[0]

    def close(self) -> None:
        self._stack.close()
