"""Prints the progress and the results of the run, run-all, matrix and merge commands."""

import contextlib
import sys
from collections.abc import Iterator

from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ddprepro.cli.printer import Printer
from ddprepro.process.signals import ignore_interrupts, raise_on_interrupt
from ddprepro.reproduce.formats import result_text
from ddprepro.reproduce.progress_listener import Listener
from ddprepro.reproduce.results.model import AnyReport, CaseResult, Environment, MatrixReport, RunReport, Verdict
from ddprepro.reproduce.results.version_changes import compare_versions
from ddprepro.text import one_line


def _result_style(failed: bool, verdict: Verdict | None = None) -> str:
    if failed:
        return "bold red"
    return "bold yellow" if verdict is Verdict.SKIPPED else "bold green"


def _cell_style(case: CaseResult | None) -> str:
    styles = {"passed": "green", "failed": "bold red", "warning": "yellow", "neutral": "cyan"}
    return styles[result_text.cell_status(case)] if case else "dim"


def _column_blocks(widths: list[int], screen: int | None) -> list[list[int]]:
    """Split a table's columns into blocks that fit the screen. Each block repeats the first column."""
    blocks = [[0]]
    for column in range(1, len(widths)):
        if screen and len(blocks[-1]) > 1 and sum(widths[other] + 2 for other in [*blocks[-1], column]) > screen:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


class TerminalListener(Listener):
    """The base class of the listeners that print progress. It also controls when Ctrl-C may interrupt the work."""

    def __init__(self, on_stderr: bool) -> None:
        self._printer = Printer(sys.stderr if on_stderr else sys.stdout)

    def starting(self) -> None:
        raise_on_interrupt()

    def finishing(self) -> None:
        ignore_interrupts()


class RunDisplay(TerminalListener):
    """Prints each case as it finishes, with a progress bar on a terminal."""

    def __init__(self, on_stderr: bool, verbose: bool = False, brief: bool = False, show_torch: bool = False) -> None:
        """With `brief`, a case that passes gets only one line. With `show_torch`, each case shows its torch version."""
        super().__init__(on_stderr)
        self._verbose = verbose
        self._brief = brief and not verbose
        self._show_torch = show_torch
        self._progress: Progress | None = None

    def note(self, text: str) -> None:
        self._printer.print((text, "dim"))

    def header(self, environment: Environment) -> None:
        self._printer.print((environment.describe(), "bold"))

    @contextlib.contextmanager
    def live(self, scripts: int) -> Iterator[None]:
        console = self._printer.rich_console()
        if not console.is_interactive:
            yield
            return
        description = TextColumn("{task.description}", markup=False)
        columns = SpinnerColumn(), MofNCompleteColumn(), TimeElapsedColumn(), description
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
        if self._progress:  # the progress bar is removed, and then drawn again below the case
            self._progress.stop()
        in_full = not self._brief or case.failed or any(script.warm_disagreement for script in case.scripts)
        if in_full:
            self._printer.print()
        verdict = f"{case.verdict.value:10}", _result_style(case.failed, case.verdict)
        details = f"({result_text.placement_label(case, self._show_torch)}, {result_text.seconds_taken(case):.1f} s)"
        self._printer.print(verdict, (f"  {case.id}", "bold"), f": {case.reason} ", (details, "dim"))
        for line in result_text.case_lines(case, all_commands=self._verbose) if in_full else ():
            if line.is_command:
                self._printer.print_command(f"  {line.label}", line.text)
            else:
                self._printer.print(f"  {line}")
        for script in case.scripts if self._verbose else ():
            for stderr_line in script.stderr_tail.splitlines():
                self._printer.print((f"  {script.name} stderr | {stderr_line}", "dim"))
        if self._progress:
            self._progress.start()

    def summary(self, run: RunReport, seconds: float | None = None) -> None:
        self._printer.print()
        if run.error:
            self._printer.print(("error: ", "bold red"), run.error)
        duration = "" if seconds is None else f" in {seconds:.1f} s"
        self._printer.print((run.summary(), _result_style(run.failed or run.interrupted)), duration)

    def show_matrix(self, report: AnyReport) -> None:
        """Print the table of cases and torch versions, and then what changes from one version to the next."""
        rows = result_text.matrix_rows(report)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        styles = [["bold"] * len(widths)]
        styles += (["bold", *map(_cell_style, row)] for row in result_text.matrix_cells(report).values())
        for columns in _column_blocks(widths, self._printer.width):
            self._printer.print()
            for row, style in zip(rows, styles, strict=True):
                self._printer.print(*((row[column].ljust(widths[column] + 2), style[column]) for column in columns))
        for run in report.runs:
            if run.error:
                self._printer.print((f"torch {run.environment.torch}: ", "bold red"), run.error)
        for comparison in compare_versions(report):
            self._printer.print()
            self._printer.print((result_text.comparison_title(comparison), "bold"))
            for heading, changes in result_text.comparison_groups(comparison).items():
                self._printer.print((f"  {heading}", "bold"))
                for change in changes:
                    self._printer.print(f"    {change}")


def show_stored_report(report: AnyReport, on_stderr: bool) -> None:
    """Print a report that was read from files, in the same form as the output of a run."""
    display = RunDisplay(on_stderr, brief=True, show_torch=any(run.environments for run in report.runs))
    for run in report.runs:
        for environment in run.environments or [run.environment]:
            display.header(environment)
        for case in run.cases:
            display.case(case)
        display.summary(run)
    if isinstance(report, MatrixReport):
        display.show_matrix(report)
