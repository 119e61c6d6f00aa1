"""Runs every case that uses CUDA in each setting that this machine's GPUs allow, and stores the verdicts for the docs.

`python -m tools.gpu_report [OPTION OF RUN...]` needs no installation and no network: only torch, the cases' modules and
the harness's own dependencies, uv aside.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

try:
    from ddprepro.catalog.selection import all_cases
    from ddprepro.catalog.versions import release_of
    from ddprepro.errors import UsageError
    from ddprepro.reproduce.interpreters.inspection import Interpreter, inspect_interpreter
    from tools.generate_docs import store_measurements, write_pages
except ModuleNotFoundError as absent:
    sys.exit(f"gpu-report: {sys.executable} lacks {absent.name}; docs/gpus.md says how to carry the dependencies")

ROOT = Path(__file__).resolve().parent.parent


def settings(interpreter: Interpreter) -> dict[str, tuple[int, list[str]]]:
    """By name, the number of ranks and the GPUs to show them."""
    gpus = list(interpreter.gpus)
    allowed = {"nccl-1-rank": (1, gpus[:1])}
    if gpus[0] not in interpreter.exclusive_gpus:
        allowed["shared-2-ranks"] = (2, gpus[:1])
    if len(gpus) > 1:
        allowed["nccl-2-ranks"] = (2, gpus[:2])
    return allowed


def main(options: list[str]) -> int:
    cases = [case for case in all_cases() if case.record.device != "cpu"]
    interpreter = inspect_interpreter(sys.executable, cases)
    if not interpreter.gpus:
        raise UsageError(f"torch {interpreter.torch} has no working GPU: {interpreter.gpu_problem}")
    folder, status = ROOT / "build" / "gpu-report", 0
    model = re.sub(r"\W+", "-", next(iter(interpreter.gpus.values()))).strip("-").lower()
    for name, (ranks, gpus) in settings(interpreter).items():
        report = folder / f"gpu-{model}-{release_of(interpreter.torch)}-{name}.json"
        report.unlink(missing_ok=True)
        command = [sys.executable, "-m", "ddprepro", "run", *(case.id for case in cases), "--device=cuda"]
        command += [f"--gpus={ranks}", f"--json={report}", f"--log-dir={folder / 'logs'}", *options]
        ended = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}).returncode
        if ended not in (0, 1) or not report.exists():
            return ended or 1
        status = max(status, ended)
        store_measurements([str(report)])  # now, in case the machine is taken away before the next
        write_pages()
    print(f"The verdicts are in docs/measured.json and the generated pages; the full reports and logs are in {folder}")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UsageError as error:
        sys.exit(f"gpu-report: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
