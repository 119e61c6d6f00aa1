"""Showing a run as it goes."""

import contextlib
import sys
from collections.abc import Iterator

from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ddprepro.cli.printer import Printer
from ddprepro.process.signals import ignore_interrupts, raise_on_interrupt
from ddprepro.reproduce.formats.lines import (
    case_lines,
    comparison_groups,
    comparison_title,
    matrix_cells,
    matrix_rows,
    placement_label,
    seconds_taken,
)
from ddprepro.reproduce.listener import Listener
from ddprepro.reproduce.results.changes import comparisons
from ddprepro.reproduce.results.model import AnyReport, CaseResult, Environment, MatrixReport, RunReport, Verdict
from ddprepro.text import one_line


def _style(failed: bool, verdict: Verdict | None = None) -> str:
    return "bold red" if failed else "bold yellow" if verdict is Verdict.SKIPPED else "bold green"


def _cell_style(case: CaseResult | None) -> str:
    if not case:
        return "dim"
    if case.failed:
        return "bold red"
    return {Verdict.UNAFFECTED: "cyan", Verdict.SKIPPED: "yellow"}.get(case.verdict, "green")


def _blocks(widths: list[int], screen: int | None) -> list[list[int]]:
    """A table's columns in groups that fit the screen, each led by the first column."""
    blocks = [[0]]
    for column in range(1, len(widths)):
        if screen and len(blocks[-1]) > 1 and sum(widths[other] + 2 for other in [*blocks[-1], column]) > screen:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


class RunDisplay(Listener):
    """It also decides when Ctrl-C may stop the run."""

    def __init__(self, on_stderr: bool, verbose: bool = False, brief: bool = False, name_torch: bool = False) -> None:
        """A `brief` display gives a passing case one line."""
        self._printer = Printer(sys.stderr if on_stderr else sys.stdout)
        self._verbose, self._brief, self._name_torch = verbose, brief and not verbose, name_torch
        self._progress: Progress | None = None

    def starting(self) -> None:
        raise_on_interrupt()

    def finishing(self) -> None:
        ignore_interrupts()

    def note(self, text: str) -> None:
        self._printer.say((text, "dim"))

    def header(self, environment: Environment) -> None:
        self._printer.say((environment.describe(), "bold"))

    @contextlib.contextmanager
    def live(self, scripts: int) -> Iterator[None]:
        columns = (
            SpinnerColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        console = self._printer.as_console()
        if not console.is_interactive:
            yield
            return
        self._progress = Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=5,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        try:
            with self._progress:
                self._progress.add_task("starting", total=scripts)
                yield
        finally:
            self._progress = None

    def progress(self, finished: int, running: list[str]) -> None:
        if self._progress:
            description = one_line(", ".join(running), max(20, (self._printer.width or 0) - 25))
            self._progress.update(self._progress.task_ids[0], completed=finished, description=description)

    def case(self, case: CaseResult) -> None:
        if self._progress:  # the bar makes way, and is drawn again below
            self._progress.stop()
        self._show_case(case)
        if self._progress:
            self._progress.start()

    def _show_case(self, case: CaseResult) -> None:
        in_full = not self._brief or case.failed or any(script.warm_disagreement for script in case.scripts)
        if in_full:
            self._printer.say()
        self._printer.say(
            (f"{case.verdict.value:10}", _style(case.failed, case.verdict)),
            (f"  {case.id}", "bold"),
            f": {case.reason} ",
            (f"({placement_label(case, self._name_torch)}, {seconds_taken(case):.1f} s)", "dim"),
        )
        for line in case_lines(case, all_commands=self._verbose) if in_full else ():
            if line.is_command:
                self._printer.say_command(f"  {line.label}", line.text)
            else:
                self._printer.say(f"  {line}")
        for script in case.scripts if self._verbose else ():
            for said in script.stderr_tail.splitlines():
                self._printer.say((f"  {script.name} stderr | {said}", "dim"))

    def summary(self, run: RunReport, seconds: float | None = None) -> None:
        self._printer.say()
        if run.error:
            self._printer.say(("error: ", "bold red"), run.error)
        took = "" if seconds is None else f" in {seconds:.1f} s"
        self._printer.say((run.summary(), _style(run.failed or run.interrupted)), took)

    def matrix(self, report: AnyReport) -> None:
        rows = matrix_rows(report)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        styles = [["bold"] * len(widths), *(["bold", *map(_cell_style, row)] for row in matrix_cells(report).values())]
        for columns in _blocks(widths, self._printer.width):
            self._printer.say()
            for row, style in zip(rows, styles, strict=True):
                self._printer.say(*((row[column].ljust(widths[column] + 2), style[column]) for column in columns))
        for run in report.runs:
            if run.error:
                self._printer.say((f"torch {run.environment.torch}: ", "bold red"), run.error)
        for comparison in comparisons(report):
            self._printer.say()
            self._printer.say((comparison_title(comparison), "bold"))
            for heading, lines in comparison_groups(comparison).items():
                self._printer.say((f"  {heading}", "bold"))
                for line in lines:
                    self._printer.say(f"    {line}")


def show_whole_report(report: AnyReport, on_stderr: bool) -> None:
    display = RunDisplay(on_stderr, brief=True, name_torch=any(run.environments for run in report.runs))
    for run in report.runs:
        for environment in run.environments or [run.environment]:
            display.header(environment)
        for case in run.cases:
            display.case(case)
        display.summary(run)
    if isinstance(report, MatrixReport):
        display.matrix(report)
