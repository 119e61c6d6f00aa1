"""The options that `run`, `run-all`, `matrix` and `bisect` have in common."""

from dataclasses import dataclass
from pathlib import Path

from ddprepro.errors import UsageError, check_seconds
from ddprepro.process.machine import require_supported_world_size


@dataclass(frozen=True)
class RunOptions:
    """Validated command-line options that control how cases run."""

    ranks: int = 2  # --gpus: the number of ranks on each node
    device: str = "auto"
    strict: bool = False
    timeout: float | None = None
    jobs: int | None = None
    cold: bool = False
    nodes: int = 1
    log_dir: Path | None = None
    shard: str | None = None
    extras: tuple[str, ...] = ()  # --with: packages to add to each environment that is built
    drop_envs: bool = False
    torch: str | None = None  # a version to build an environment for, or "affected"
    python: str | None = None  # an interpreter that has torch; without it or `torch`, ddprepro's own is used

    def __post_init__(self) -> None:
        require_supported_world_size(self.ranks)
        check_seconds("--timeout", self.timeout)
        if self.device not in ("auto", "cpu", "cuda"):
            raise UsageError(f"--device must be auto, cpu or cuda, not '{self.device}'")
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"--jobs must be at least 1, not {self.jobs}")

    @property
    def seconds_per_script(self) -> float:
        """The time limit of one script. The default grows with the ranks, because they share CPUs to import torch."""
        return self.timeout or 150 + 15 * self.ranks
