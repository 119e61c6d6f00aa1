"""Callbacks that report the progress of a run."""

import contextlib
from collections.abc import Iterator

from ddprepro.reproduce.results.model import CaseResult, Environment, RunReport


class Listener:
    """Receives the progress of a run. Every method does nothing by default; override the ones that you need."""

    def starting(self) -> None:
        """Called when the arguments have been validated. After this, an interruption may need clean-up."""

    def note(self, text: str) -> None:
        """Called with a status message, for example about building an environment or waiting for other nodes."""

    def header(self, environment: Environment) -> None:
        """Called with the environment before any case runs in it."""

    @contextlib.contextmanager
    def live(self, scripts: int) -> Iterator[None]:
        """Return a context manager that is active while the scripts run. `scripts` is their number."""
        yield

    def progress(self, finished: int, running: list[str]) -> None:
        """Called regularly with the number of finished scripts and the names of the running scripts."""

    def case(self, case: CaseResult) -> None:
        """Called with the result of each case."""

    def finishing(self) -> None:
        """Called when no script is left to run."""

    def summary(self, run: RunReport, seconds: float | None = None) -> None:
        """Called with the report of a finished run and its duration."""
