"""What `bisect` does, step by step."""

import contextlib
from dataclasses import dataclass

from ddprepro import __version__
from ddprepro.errors import Interrupted, UsageError
from ddprepro.reproduce.bisection.command import Command
from ddprepro.reproduce.bisection.report import BisectReport, Trial
from ddprepro.reproduce.bisection.script import BrokenScript
from ddprepro.reproduce.bisection.search import search
from ddprepro.reproduce.interpreters.build import ExtrasFailed
from ddprepro.reproduce.interpreters.releases import Span, releases_in
from ddprepro.reproduce.interpreters.store import python_version_of, use_environment
from ddprepro.reproduce.interpreters.uv import NoRoom
from ddprepro.reproduce.listener import Listener
from ddprepro.reproduce.options import RunOptions
from ddprepro.reproduce.scheduling.logs import LogFolder
from ddprepro.text import one_line

# A package that has never yet installed is more likely at fault itself, and each try costs gigabytes.
_MAX_WASTED_DOWNLOADS = 3


class BisectListener(Listener):
    def releases(self, releases: list[str]) -> None:
        pass

    def trying(self, release: str, others_in_question: int) -> None:
        pass

    def tried(self, trial: Trial) -> None:
        pass


@dataclass
class Bisection:
    subject: BrokenScript | Command
    options: RunOptions
    drop_envs: bool
    listener: BisectListener
    _has_built: bool = False
    _wasted_downloads: int = 0

    def _try(self, release: str, logs: LogFolder) -> Trial:
        if reason := self.subject.why_not_on(release):
            return Trial(torch=release, seen=reason)
        with contextlib.ExitStack() as stack:
            try:
                python = stack.enter_context(
                    use_environment(release, self.listener.note, self.drop_envs, self.options.extras)
                )
            except NoRoom:
                raise
            except UsageError as error:
                self._wasted_downloads += isinstance(error, ExtrasFailed)
                if self._wasted_downloads == _MAX_WASTED_DOWNLOADS and not self._has_built:
                    raise UsageError(
                        f"on {self._wasted_downloads} releases up to {release}, {error}. "
                        "If they need a newer torch or Python, start the range later"
                    ) from None
                return Trial(torch=release, seen=f"it cannot be built: {error}")
            self._has_built = True
            return self._run_twice(release, python, logs)

    def _run_twice(self, release: str, python: str, logs: LogFolder) -> Trial:
        """The search would blame the wrong release for a failure that comes and goes, so each result is confirmed."""
        stem, second_stem = logs.path / f"torch-{release}", logs.path / f"torch-{release}-again"
        try:
            trial = self.subject.run(release, python, stem)
            second = self.subject.run(release, python, second_stem) if trial.behaviour else trial
        except OSError as error:
            raise UsageError(f"could not run on torch {release}: {error}") from None
        if second.behaviour != trial.behaviour:
            raise UsageError(
                f"two runs on torch {release} behaved differently, so no release can be blamed. "
                f"First: {one_line(trial.seen, 160)}. Second: {one_line(second.seen, 160)}. Logs: {logs.path}"
            )
        logs.settle(second_stem, wanted=False)
        trial.python = python_version_of(python)
        trial.logs = logs.settle(stem, wanted=True)
        return trial

    def run(self, span: Span) -> BisectReport:
        """Whatever ends it early, the report holds the trials so far."""
        with LogFolder(self.options.log_dir, private=True) as logs:
            report = BisectReport(ddprepro=__version__, releases=releases_in(span))
            self.listener.starting()
            self.listener.releases(report.releases)

            def behaviour_on(release: str, others_in_question: int) -> str | None:
                self.listener.trying(release, others_in_question)
                report.runs.append(self._try(release, logs))
                self.listener.tried(report.runs[-1])
                return report.runs[-1].behaviour

            try:
                found = search(report.releases, behaviour_on)
            except Interrupted:
                report.interrupted, found = True, None
            except UsageError as error:
                report.error, found = str(error), None
            self.listener.finishing()
        if found:
            report.before, report.after = found
            start, end = map(report.releases.index, found)
            report.passed_over_between = report.releases[start + 1 : end]
        return report
