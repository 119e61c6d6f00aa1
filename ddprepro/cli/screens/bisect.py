"""Prints the progress and the result of `ddprepro bisect`."""

from ddprepro.cli.screens.run import TerminalListener
from ddprepro.reproduce.bisection.bisect_command import BisectListener
from ddprepro.reproduce.bisection.report import BisectReport, ReleaseResult
from ddprepro.reproduce.results.version_changes import other_differences
from ddprepro.text import counted, one_line


class BisectDisplay(TerminalListener, BisectListener):
    """Prints each release as it is tried."""

    def note(self, text: str) -> None:
        self._printer.print((f"  {text}", "dim"))

    def releases(self, releases: list[str]) -> None:
        tries = 2 + (len(releases) - 2).bit_length()
        self._printer.print(f"{len(releases)} releases from {releases[0]} to {releases[-1]}: about {tries} to try")

    def trying(self, release: str, remaining: int) -> None:
        candidates = counted(remaining, "other candidate")
        self._printer.print((f"torch {release}", "bold"), (f" ({candidates} left)", "dim"))

    def tried(self, trial: ReleaseResult) -> None:
        if trial.behaviour:
            self._printer.print(f"  {one_line(trial.seen, 160)} ", (f"({trial.seconds:.1f} s)", "dim"))
        else:
            self._printer.print(("  skipped: ", "yellow"), trial.seen)

    def _show_trials(self, *trials: ReleaseResult) -> None:
        for trial in trials:
            self._printer.print((f"  {trial.torch:8}", "bold"), one_line(trial.seen))
        for trial in trials:
            self._printer.print((f"  logs: {' '.join(trial.logs)}", "dim"))

    def show_result(self, report: BisectReport) -> None:
        if report.error:
            return
        self._printer.print()
        if report.interrupted:
            self._printer.print(("interrupted", "bold red"))
        elif report.before and report.after:
            self._show_change(report, report.result_on(report.before), report.result_on(report.after))
        else:
            first, last = report.tried
            self._printer.print((f"torch {first.torch} and {last.torch} behave the same: nothing to bisect.", "bold"))
            self._show_trials(first, last)
            self._printer.print("To find a change that was made and then reverted between them, use a narrower range.")

    def _show_change(self, report: BisectReport, before: ReleaseResult, after: ReleaseResult) -> None:
        skipped = ", ".join(report.passed_over_between)
        release = f"after torch {before.torch}, in {after.torch} or earlier" if skipped else f"in torch {after.torch}"
        self._printer.print((f"The behaviour changes {release}.", "bold"))
        self._show_trials(before, after)
        if skipped:
            self._printer.print(f"These releases between them could not be tried: {skipped}.")
        for difference in other_differences((before.python, before.device), (after.python, after.device)):
            self._printer.print(f"The two runs also differ in {difference}, which may be the cause instead.")
        if (last := report.tried[-1]).behaviour != after.behaviour:
            self._printer.print(f"The behaviour changes again later. To find where, bisect {after.torch}..{last.torch}")
