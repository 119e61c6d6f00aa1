"""The choices that run, run-all, matrix and bisect share."""

from dataclasses import dataclass
from pathlib import Path

from ddprepro.errors import UsageError, check_seconds
from ddprepro.process.machine import check_ranks


@dataclass(frozen=True)
class RunOptions:
    ranks: int = 2  # on each node
    device: str = "auto"
    strict: bool = False
    timeout: float | None = None
    jobs: int | None = None
    cold: bool = False
    nodes: int = 1
    log_dir: Path | None = None
    shard: str | None = None
    extras: tuple[str, ...] = ()  # for each environment that is built

    def __post_init__(self) -> None:
        check_ranks(self.ranks)
        check_seconds("--timeout", self.timeout)
        if self.device not in ("auto", "cpu", "cuda"):
            raise UsageError(f"--device is auto, cpu or cuda, not '{self.device}'")
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"--jobs must be at least 1, not {self.jobs}")

    @property
    def seconds_per_script(self) -> float:
        # Each rank imports torch, and on a small machine they take turns.
        return self.timeout or 150 + 15 * self.ranks
