"""Showing a bisection as it goes."""

import sys

from ddprepro.cli.printer import Printer
from ddprepro.process.signals import ignore_interrupts, raise_on_interrupt
from ddprepro.reproduce.bisection.flow import BisectListener
from ddprepro.reproduce.bisection.report import BisectReport, Trial
from ddprepro.reproduce.results.changes import other_differences
from ddprepro.text import counted, one_line


class BisectDisplay(BisectListener):
    def __init__(self, on_stderr: bool) -> None:
        self._printer = Printer(sys.stderr if on_stderr else sys.stdout)

    def starting(self) -> None:
        raise_on_interrupt()

    def finishing(self) -> None:
        ignore_interrupts()

    def note(self, text: str) -> None:
        self._printer.say((f"  {text}", "dim"))

    def releases(self, releases: list[str]) -> None:
        most = 2 + (len(releases) - 2).bit_length()
        self._printer.say(f"{len(releases)} releases from {releases[0]} to {releases[-1]}: about {most} to try")

    def trying(self, release: str, others_in_question: int) -> None:
        self._printer.say(
            (f"torch {release}", "bold"), (f" ({counted(others_in_question, 'other')} in question)", "dim")
        )

    def tried(self, trial: Trial) -> None:
        if trial.behaviour:
            self._printer.say(f"  {one_line(trial.seen, 160)} ", (f"({trial.seconds:.1f} s)", "dim"))
        else:
            self._printer.say(("  passed over: ", "yellow"), trial.seen)

    def _side_by_side(self, *trials: Trial) -> None:
        for trial in trials:
            self._printer.say((f"  {trial.torch:8}", "bold"), one_line(trial.seen))
        for trial in trials:
            self._printer.say((f"  logs: {' '.join(trial.logs)}", "dim"))

    def conclusion(self, report: BisectReport) -> None:
        if report.error:
            return
        self._printer.say()
        if report.interrupted:
            self._printer.say(("interrupted", "bold red"))
        elif report.before and report.after:
            self._change(report, report.trial_of(report.before), report.trial_of(report.after))
        else:
            first, last = report.tried
            self._printer.say(
                (f"torch {first.torch} and {last.torch} behave alike: there is nothing to bisect", "bold")
            )
            self._side_by_side(first, last)
            self._printer.say("A change that was undone between them shows only in a narrower range.")

    def _change(self, report: BisectReport, before: Trial, after: Trial) -> None:
        if report.passed_over_between:
            self._printer.say((f"The behaviour changes after torch {before.torch}, and by {after.torch}", "bold"))
        else:
            self._printer.say((f"The behaviour changes in torch {after.torch}", "bold"))
        self._side_by_side(before, after)
        if report.passed_over_between:
            self._printer.say(f"Between them, {', '.join(report.passed_over_between)} could not be tried.")
        for difference in other_differences((before.python, before.device), (after.python, after.device)):
            self._printer.say(f"They also differ in {difference}, which may be the cause instead.")
        if (last := report.tried[-1]).behaviour != after.behaviour:
            self._printer.say(f"It changes again later: bisect {after.torch}..{last.torch} to see where.")
