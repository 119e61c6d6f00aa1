"""The trials of `check`, `attach` and `compare` on a device, with the answer that each must give.

Every trial runs tests/jobs/on_device.py. The tests run the trials on the stand-in device, and
`make gpu-report` runs them on CUDA.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

ROOT = Path(__file__).resolve().parent.parent
JOB = ROOT / "tests" / "jobs" / "on_device.py"
_CLI = [sys.executable, "-m", "ddprepro"]
_MAX_SECONDS = 180.0  # for each process that a trial starts
_STALL_SECONDS = 5


@dataclass(frozen=True)
class Trial:
    """One run of a command on the job.

    Attributes:
        words: The arguments that turn on a fault or a way to train in the job.
        answer: What the command must say, in the form that `run_trial` returns.
        hangs: The job never ends, and is stopped once `check` has reported the stall.
    """

    command: Literal["check", "attach", "compare"]
    words: str
    answer: str
    hangs: bool = False
    needs_cuda: bool = False

    @property
    def name(self) -> str:
        return f"{self.command} {self.words}".strip()


NO_FINDINGS = "no findings"
TRIALS = [
    Trial("check", "", NO_FINDINGS),
    Trial("check", "amp", NO_FINDINGS),
    Trial("check", "amp fused", NO_FINDINGS, needs_cuda=True),
    Trial("check", "reduce_overhead", NO_FINDINGS, needs_cuda=True),
    Trial("check", "cuda_graph", NO_FINDINGS, needs_cuda=True),
    Trial("check", "fsdp", NO_FINDINGS, needs_cuda=True),
    Trial("check", "nan_input", "non_finite at its line, on rank 1"),
    Trial("check", "late_nan", "non_finite at its line, on rank 1"),
    Trial("check", "last_nan", "non_finite at its line, on rank 1"),
    Trial("check", "stuck_hook", "stalled at its line, on rank 1", hangs=True),
    Trial("check", "stuck_function", "stalled at its line, on rank 1", hangs=True),
    Trial("check", "stuck_rank", "stalled at its line, on rank 1", hangs=True),
    Trial("check", "extra_collective", "collective_skipped at its line, on rank 0", hangs=True),
    Trial("check", "skipped_batch", "step_skipped at its line, on rank 1", hangs=True),
    Trial("check", "short_epoch", "loop_left_early at its line, on rank 1", hangs=True),
    Trial("check", "both_receive", "deadlock at its line", hangs=True),
    Trial("check", "reduce_op", "collectives_differ at its line"),
    Trial("check", "reduced_mean", "collective_drops_gradient at its line"),
    Trial("check", "bypass", "gradients_not_averaged at its line"),
    Trial("check", "unused", "parameters_unused at its line"),
    Trial("check", "unwrapped_head", "parameters_outside_ddp at its line"),
    Trial("check", "lr_on_one_rank", "hyperparameters_differ at its line"),
    Trial("check", "edit_on_one_rank", "state_differs_before_step at its line"),
    Trial("check", "noisy_optimizer", "parameters_differ at its line"),
    Trial("check", "running_total", "buffer_updates_lost at its line"),
    Trial("check", "running_total own_buffers", "buffers_differ at its line"),
    Trial("check", "same_seed", "same_random_numbers at its line"),
    Trial("check", "no_sampler data_on_device", "same_samples at its line"),
    Trial("check", "sampler_seed data_on_device", "shards_overlap at its line"),
    Trial("check", "no_set_epoch data_on_device", "same_order_each_epoch at its line"),
    Trial("attach", "slow_kernel", "progressing", needs_cuda=True),
    Trial("attach", "stuck_hook", "stalled at its line, on rank 1"),
    Trial("attach", "stuck_rank", "stalled at its line, on rank 1"),
    Trial("compare", "", "same"),
    Trial("compare", "sum", "summed_loss_averaged at its line"),
    Trial("compare", "checkpoint", "same"),
    Trial("compare", "checkpoint reentrant", "same"),
    Trial("compare", "amp", "same"),
    Trial("compare", "fsdp", "same", needs_cuda=True),
    Trial("compare", "reduce_overhead", "same", needs_cuda=True),
]


def _describe_finding(finding: dict[str, Any], trial: Trial) -> str:
    """Describe a finding. A comment in the job names the fault at the end of each line where it must be found."""
    file, _, line = (finding["location"] or "").rpartition(":")
    comment = JOB.read_text().splitlines()[int(line) - 1].partition("  # ")[2] if file.endswith(JOB.name) else ""
    is_at_its_line = not set(trial.words.split()[:1]).isdisjoint(comment.split())
    place = "its line" if is_at_its_line else f"{Path(file).name}:{line}"
    ranks = "".join(f", on rank {rank}" for rank in finding["suspect_ranks"])
    return f"{finding['rule']} at {place}{ranks}"


def describe_report(report: dict[str, Any], trial: Trial) -> str:
    """Return the answer in a JSON report as one line. Advice counts only if the trial expects it."""
    errors = [text for text in report.get("not_checked", []) if text.startswith(("The probe could not", "The rule "))]
    advice = [finding for finding in report["advice"] if trial.answer.startswith(finding["rule"])]
    if findings := [_describe_finding(finding, trial) for finding in report["findings"] + advice] + errors:
        return "; ".join(findings)
    if trial.command == "compare":
        return str(report["result"])
    if trial.command == "attach":
        return "cannot tell" if report["stuck"] is None else "progressing"
    return NO_FINDINGS if report["returncode"] == 0 else f"the job ended by {report['ending']}"


def _terminate(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)


@contextlib.contextmanager
def _running(command: list[str], log: Path) -> Iterator[subprocess.Popen[str]]:
    """Start a command. At the end of the block, stop it, and copy the output that has not been read to the log."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        command, cwd=log.parent, env=environment, text=True, start_new_session=True, **streams
    ) as process:
        timer = threading.Timer(_MAX_SECONDS, _terminate, [process])
        timer.start()
        try:
            yield process
        finally:
            timer.cancel()
            _terminate(process)
            with log.open("a") as file:
                file.writelines(process.stdout or ())


def _read_until(process: subprocess.Popen[str], log: Path, *starts: str) -> None:
    """Copy the output to the log, up to a line that has one of these starts, or else to its end."""
    with log.open("a") as file:
        for line in process.stdout or ():
            file.write(line)
            if line.startswith(starts):
                return


def run_trial(trial: Trial, device: str, launcher: Sequence[str | Path], folder: Path) -> dict[str, Any]:
    """Run a trial on two ranks, and return its JSON report. That report and the output stay in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    report, log = folder / "report.json", folder / "output.log"
    report.unlink(missing_ok=True)
    job = [*map(str, launcher), str(JOB), device, *trial.words.split()]
    command = [*_CLI, trial.command, f"--json={report}"]
    if trial.command == "attach":
        with _running(job, folder / "job.log") as started:
            _read_until(started, folder / "job.log", "stuck", "busy")
            with _running([*command, str(started.pid)], log) as process:
                _read_until(process, log)
    else:
        stall = [f"--stall={_STALL_SECONDS}"] if trial.hangs else []
        with _running([*command, *stall, "--", *job], log) as process:
            _read_until(process, log, *(["ddprepro: The ranks have made no progress"] if trial.hangs else []))
    data: dict[str, Any] = json.loads(report.read_text())
    return data
