"""The top-level steps of the `bisect` command."""

import contextlib
from dataclasses import dataclass

from ddprepro import __version__
from ddprepro.errors import Interrupted, UsageError
from ddprepro.reproduce.bisection.binary_search import bisect_releases
from ddprepro.reproduce.bisection.broken_script import BisectedScript
from ddprepro.reproduce.bisection.report import BisectReport, ReleaseResult
from ddprepro.reproduce.bisection.user_command import BisectedCommand
from ddprepro.reproduce.interpreters.build_environment import ExtrasFailed
from ddprepro.reproduce.interpreters.environment_cache import python_version_of, use_environment
from ddprepro.reproduce.interpreters.release_range import ReleaseRange, releases_in
from ddprepro.reproduce.interpreters.uv import CacheNotWritable
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.scheduling.log_folder import LogFolder
from ddprepro.text import one_line

_MAX_EXTRAS_FAILURES = 3


class BisectListener(Listener):
    """Receives the progress of a bisection. Every method does nothing by default."""

    def releases(self, releases: list[str]) -> None:
        """Called with all torch releases in the range, oldest first."""

    def trying(self, release: str, remaining: int) -> None:
        """Called before a release is tried, with the number of other releases that are still candidates."""

    def tried(self, trial: ReleaseResult) -> None:
        """Called with the result on one release."""


@dataclass
class Bisection:
    """One search for the torch release that changes the behaviour of a broken script or a command."""

    subject: BisectedScript | BisectedCommand
    options: RunOptions
    listener: BisectListener
    _has_built: bool = False
    _extras_failures: int = 0

    def _try_release(self, release: str, logs: LogFolder) -> ReleaseResult:
        """Build the environment of a release and run the script or command in it.

        A release that cannot be built is skipped. But if the --with packages fail several times before any build has
        succeeded, the search stops: the packages are probably at fault, and each attempt downloads gigabytes.
        """
        if reason := self.subject.skip_reason(release):
            return ReleaseResult(torch=release, seen=reason)
        with contextlib.ExitStack() as stack:
            try:
                environment = use_environment(release, self.listener.note, self.options.drop_envs, self.options.extras)
                python = stack.enter_context(environment)
            except CacheNotWritable:
                raise
            except UsageError as error:
                if isinstance(error, ExtrasFailed):
                    self._extras_failures += 1
                if self._extras_failures == _MAX_EXTRAS_FAILURES and not self._has_built:
                    raise UsageError(
                        f"on {self._extras_failures} releases up to {release}, {error}. "
                        "If they need a newer torch or Python, start the range at a later release"
                    ) from None
                return ReleaseResult(torch=release, seen=f"its environment could not be built: {error}")
            self._has_built = True
            return self._run_twice(release, python, logs)

    def _run_twice(self, release: str, python: str, logs: LogFolder) -> ReleaseResult:
        """Run twice and require the same behaviour, because a flaky failure would mislead the search."""
        stem = logs.path / f"torch-{release}"
        second_stem = logs.path / f"torch-{release}-again"
        try:
            trial = self.subject.run(release, python, stem)
            second = self.subject.run(release, python, second_stem) if trial.behaviour else trial
        except OSError as error:
            raise UsageError(f"could not run on torch {release}: {error}") from None
        if second.behaviour != trial.behaviour:
            raise UsageError(
                f"two runs on torch {release} behaved differently, so the search cannot continue. "
                f"First: {one_line(trial.seen, 160)}. Second: {one_line(second.seen, 160)}. Logs: {logs.path}"
            )
        logs.keep_or_delete(second_stem, keep=False)
        trial.python = python_version_of(python)
        trial.logs = logs.keep_or_delete(stem, keep=True)
        return trial

    def run(self, span: ReleaseRange) -> BisectReport:
        """Search a range of releases. After an error or an interruption, the report holds the results so far."""
        with LogFolder(self.options.log_dir, private=True) as logs:
            report = BisectReport(ddprepro=__version__, releases=releases_in(span))
            self.listener.starting()
            self.listener.releases(report.releases)

            def behaviour_on(release: str, remaining: int) -> str | None:
                self.listener.trying(release, remaining)
                report.runs.append(self._try_release(release, logs))
                self.listener.tried(report.runs[-1])
                return report.runs[-1].behaviour

            try:
                if boundary := bisect_releases(report.releases, behaviour_on):
                    report.before, report.after = boundary
                    start, end = map(report.releases.index, boundary)
                    report.passed_over_between = report.releases[start + 1 : end]
            except Interrupted:
                report.interrupted = True
            except UsageError as error:
                report.error = str(error)
            self.listener.finishing()
        return report
