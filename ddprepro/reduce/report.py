"""The report of `reduce`."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Ending = Literal["finished", "budget", "interrupted"]


@dataclass(frozen=True)
class ReduceReport:
    """The result of a reduction. docs/reduce.md describes each field."""

    folder: str
    ending: Ending
    failure: dict[str, str]  # its kind, its rule, and a summary
    confirmed: bool | None  # None if no cold run was made
    not_confirmed_because: str | None
    fails_on_one_rank: bool | None  # None if that is not known
    intermittent: bool
    original_lines: int
    original_files: int
    lines: int
    files: list[str]
    ranks: int
    needs_files: list[str]
    needs_packages: list[str]
    trials: int
    seconds: float
    seconds_per_trial: float | None
    seconds_of_first_run: float
    notes: list[str]
    run_command: str

    @property
    def exit_status(self) -> int:
        return 130 if self.ending == "interrupted" else 0 if self.confirmed else 1

    def as_data(self) -> dict[str, Any]:
        """Return the data that --json writes."""
        return {"schema": 1} | asdict(self)
