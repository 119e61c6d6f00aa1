"""Runs cases one at a time for a test runner, and reuses environments and warm-start servers between them."""

import contextlib

from ddprepro.catalog.case import Case
from ddprepro.errors import UsageError
from ddprepro.reproduce.interpreters.environment_cache import use_environment
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.launch.warm_server import WarmServer
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.results.model import AFFECTED, CaseResult
from ddprepro.reproduce.scheduling.affected_torch import INSTALLED, TorchChooser
from ddprepro.reproduce.scheduling.log_folder import LogFolder
from ddprepro.reproduce.scheduling.script_runner import ScriptRunner
from ddprepro.reproduce.scheduling.suite import prepare_interpreter, run_suite, start_warm_server


class CaseSession:
    """Runs single cases on request.

    `cases` lists every case that may be requested, so that one server can import the modules that any of them needs. A
    failure to prepare a torch version is remembered, so that the build is not repeated for each case.
    """

    def __init__(self, cases: list[Case], options: RunOptions, listener: Listener) -> None:
        self._cases = cases
        self._options = options
        self._listener = listener
        self._stack = contextlib.ExitStack()
        self._prepared: dict[str, tuple[Interpreter, WarmServer | None] | UsageError] = {}  # by torch version
        self._chooser = TorchChooser(cases, options, listener)

    def _prepare(self, version: str) -> tuple[Interpreter, WarmServer | None]:
        """Return the interpreter for a torch version, and its warm-start server if any script would use one."""
        if version == INSTALLED:
            # If no torch is installed, inspecting the interpreter again raises the error that says so.
            interpreter = self._chooser.installed or prepare_interpreter(None, self._cases, self._options)
        else:
            environment = use_environment(version, self._listener.note, extras=self._options.extras)
            interpreter = prepare_interpreter(self._stack.enter_context(environment), self._cases, self._options)
        if server := start_warm_server(self._cases, interpreter, self._options):
            self._stack.callback(server.close)
        return interpreter, server

    def run(self, case: Case) -> CaseResult:
        version = self._options.torch or INSTALLED
        if version == AFFECTED:
            version = self._chooser.choose(case)
        if version not in self._prepared:
            try:
                self._prepared[version] = self._prepare(version)
            except UsageError as error:
                self._prepared[version] = error
        if isinstance(prepared := self._prepared[version], UsageError):
            raise prepared
        interpreter, server = prepared
        with LogFolder(self._options.log_dir) as logs:
            runner = ScriptRunner(self._options, logs, server=server)
            return run_suite([case], interpreter, runner, self._listener).cases[0]

    def close(self) -> None:
        self._stack.close()
