"""Showing a run as it goes."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ddprepro.report.console import say, say_command, width_of
from ddprepro.report.lines import case_lines, matrix_rows, placement_label, seconds_taken
from ddprepro.report.model import AnyReport, CaseResult, Environment, RunReport, Verdict
from ddprepro.text import one_line


def _style(failed: bool, verdict: Verdict | None = None) -> str:
    return "bold red" if failed else "bold yellow" if verdict is Verdict.SKIPPED else "bold green"


def _blocks(widths: list[int], screen: int | None) -> list[list[int]]:
    """A table's columns in groups that fit the screen, each led by the first column."""
    blocks = [[0]]
    for column in range(1, len(widths)):
        if screen and len(blocks[-1]) > 1 and sum(widths[other] + 2 for other in [*blocks[-1], column]) > screen:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


class RunDisplay:
    def __init__(self, console: Console, verbose: bool = False, brief: bool = False, name_torch: bool = False) -> None:
        """A `brief` display gives a passing case one line."""
        self._console, self._verbose, self._brief = console, verbose, brief and not verbose
        self._name_torch = name_torch
        self._progress: Progress | None = None

    def note(self, text: str) -> None:
        say(self._console, (text, "dim"))

    def header(self, environment: Environment) -> None:
        say(self._console, (environment.describe(), "bold"))

    @contextlib.contextmanager
    def live(self, scripts: int) -> Iterator[None]:
        columns = (
            SpinnerColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        if not self._console.is_interactive:
            yield
            return
        with Progress(*columns, console=self._console, transient=True, refresh_per_second=5) as self._progress:
            self._progress.add_task("starting", total=scripts)
            yield

    def progress(self, finished: int, running: list[str]) -> None:
        if self._progress:
            description = one_line(", ".join(running), max(20, self._console.width - 25))
            self._progress.update(self._progress.task_ids[0], completed=finished, description=description)

    def case(self, case: CaseResult) -> None:
        in_full = not self._brief or case.failed or any(script.warm_disagreement for script in case.scripts)
        if in_full:
            self._console.print()
        say(
            self._console,
            (f"{case.verdict.value:10}", _style(case.failed, case.verdict)),
            (f"  {case.id}", "bold"),
            f": {case.reason} ",
            (f"({placement_label(case, self._name_torch)}, {seconds_taken(case):.1f} s)", "dim"),
        )
        for line in case_lines(case, all_commands=self._verbose) if in_full else ():
            (say_command if line.lstrip().startswith("$ ") else say)(self._console, f"  {line}")
        for script in case.scripts if self._verbose else ():
            for line in script.stderr_tail.splitlines():
                say(self._console, (f"  {script.name} stderr | {line}", "dim"))

    def summary(self, run: RunReport, seconds: float | None = None) -> None:
        self._console.print()
        if run.error:
            say(self._console, ("error: ", "bold red"), run.error)
        took = "" if seconds is None else f" in {seconds:.1f} s"
        say(self._console, (run.summary(), _style(run.failed or run.interrupted)), took)

    def matrix(self, report: AnyReport) -> None:
        rows = matrix_rows(report)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        styles = {"reproduced": "green", "fixed": "cyan", "unaffected": "cyan", "skipped": "yellow", "not": "dim"}
        for columns in _blocks(widths, width_of(self._console)):
            self._console.print()
            for number, row in enumerate(rows):
                cells = []
                for column in columns:
                    cell = row[column]
                    style = "bold red" if "--strict" in cell else styles.get(cell.partition(" ")[0], "bold red")
                    cells.append((cell.ljust(widths[column] + 2), style if number and column else "bold"))
                say(self._console, *cells)
        for run in report.runs:
            if run.error:
                say(self._console, (f"torch {run.environment.torch}: ", "bold red"), run.error)
