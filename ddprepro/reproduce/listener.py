"""What a run tells as it goes."""

import contextlib
from collections.abc import Iterator

from ddprepro.reproduce.results.model import CaseResult, Environment, RunReport


class Listener:
    """This one ignores it all; override what you want to hear."""

    def starting(self) -> None:
        """The request is sound. From here on, there may be something to clean up."""

    def note(self, text: str) -> None:
        """About building an environment, or waiting for other nodes."""

    def header(self, environment: Environment) -> None:
        pass

    @contextlib.contextmanager
    def live(self, scripts: int) -> Iterator[None]:
        """Around the running of this many scripts."""
        yield

    def progress(self, finished: int, running: list[str]) -> None:
        pass

    def case(self, case: CaseResult) -> None:
        pass

    def finishing(self) -> None:
        """No script is left to run."""

    def summary(self, run: RunReport, seconds: float | None = None) -> None:
        pass
