"""Runs cases one at a time for a test runner, and reuses environments and warm-start servers between them."""

import contextlib
import functools
from dataclasses import dataclass

from ddprepro.catalog.case import Case
from ddprepro.errors import UsageError
from ddprepro.reproduce.execution import PeerNodes
from ddprepro.reproduce.interpreters.environment_cache import newest_available, use_environment
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.launch.warm_server import WarmServer
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.results.model import AFFECTED, CaseResult
from ddprepro.reproduce.run_commands import TorchTarget
from ddprepro.reproduce.scheduling.affected_torch import INSTALLED, choose_torch, installed_interpreter
from ddprepro.reproduce.scheduling.log_folder import LogFolder
from ddprepro.reproduce.scheduling.suite import prepare_interpreter, run_suite, start_warm_server


@dataclass(frozen=True)
class _PreparedTorch:
    """An interpreter that is ready to run cases, and its warm-start server if it has one."""

    interpreter: Interpreter
    server: WarmServer | None


class CaseSession:
    """Runs single cases on request.

    `cases` lists every case that may be requested, so that one server can import the modules that any of them needs. A
    failure to prepare a torch version is remembered, so that the build is not repeated for each case.
    """

    def __init__(self, cases: list[Case], target: TorchTarget, options: RunOptions, listener: Listener) -> None:
        self._cases = cases
        self._target = target
        self._options = options
        self._listener = listener
        self._stack = contextlib.ExitStack()
        self._prepared: dict[str, _PreparedTorch | UsageError] = {}  # by torch version
        self._newest = functools.cache(functools.partial(newest_available, notify=listener.note))

    @functools.cached_property
    def _installed(self) -> Interpreter | None:
        return installed_interpreter(self._target.python, self._cases, self._options)

    def _interpreter_for(self, version: str) -> Interpreter:
        if version == INSTALLED and self._installed:
            return self._installed
        python = self._target.python
        if version != INSTALLED:
            environment = use_environment(version, self._listener.note, extras=self._options.extras)
            python = self._stack.enter_context(environment)
        return prepare_interpreter(python, self._cases, self._options)

    def _prepare(self, version: str) -> _PreparedTorch:
        interpreter = self._interpreter_for(version)
        if server := start_warm_server(self._cases, interpreter, self._options):
            self._stack.callback(server.close)
        return _PreparedTorch(interpreter, server)

    def run(self, case: Case) -> CaseResult:
        version = self._target.torch or INSTALLED
        if version == AFFECTED:
            version = choose_torch(case, self._installed, self._options, self._newest, self._listener)
        if version not in self._prepared:
            try:
                self._prepared[version] = self._prepare(version)
            except UsageError as error:
                self._prepared[version] = error
        if isinstance(torch := self._prepared[version], UsageError):
            raise torch
        with LogFolder(self._options.log_dir) as logs:
            report = run_suite(
                [case], torch.interpreter, self._options, logs, self._listener, PeerNodes(), torch.server
            )
        return report.cases[0]

    def close(self) -> None:
        self._stack.close()
