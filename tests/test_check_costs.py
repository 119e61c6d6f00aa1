"""What `check` costs a job in disk space. `make benchmark` measures the rest."""

import json
import re
import subprocess
import sys

import pytest
from builders import CLI, JOBS, TORCHRUN, can_run, job
from rule_tools import numbers_after


def test_a_long_job_keeps_a_small_record_and_its_late_divergence_is_found(check):
    line = '"$@" && cd "$DDPREPRO_EVIDENCE" && du -b events measurements'
    result = check("sh", "-c", line, "sh", *TORCHRUN, JOBS / "long_job.py", "20000", "100")
    (finding,) = result.report["findings"]
    assert 19456 in numbers_after("step", finding["message"])
    assert "decoder_layers_0_attention_projection.weight" in finding["evidence"][0]
    events, measurements = map(int, result.stdout.split()[::2])
    assert events < 4000 * 115  # a line for each subprocess
    assert measurements < 2 * (70 * 4000 + 100_000)  # each rank's checked steps and first epochs


def test_a_failure_is_seen_after_any_number_of_processes(check, tmp_path):
    source = """\
import os, subprocess, sys
for _ in range(9000):
    os.waitpid(os.fork() or os._exit(0), 0)
print(os.path.getsize(os.environ["DDPREPRO_EVIDENCE"] + "/events"))
subprocess.run([sys.executable, "-c", "{}['the key']"], check=True)
"""
    result = check(sys.executable, job(tmp_path, source))
    assert 999_000 < int(result.stdout) <= 1_000_000
    assert re.search("KeyError.* helper|helper .*KeyError", result.report["findings"][0]["message"])


@pytest.mark.skipif(not can_run("unshare -m mount -t tmpfs small /tmp"), reason="needs the right to mount")
def test_a_full_scratch_disk_is_named_and_steps_still_stops(tmp_path):
    (tmp_path / "small").mkdir()
    fill = 'head -c 1M /dev/zero > "$TMPDIR/filler"; unset TMPDIR; exec "$@"'
    check = [*CLI, "check", "--steps=3", "--timeout=300", "--json=-", "--", "sh", "-c", fill, "sh"]
    mount = 'mount -t tmpfs -o size=64k small small && TMPDIR=$PWD/small exec "$@"'
    command = ["unshare", "-m", "sh", "-c", mount, "sh", *check, *TORCHRUN, JOBS / "quick_steps.py", "100000000"]
    report = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
    assert (report["ending"], report["returncode"], report["findings"], report["checked"]) == ("steps", None, [], [])
    assert f"{tmp_path}/small" in report["not_checked"][0] and "full" in report["not_checked"][0]


def test_a_scratch_folder_that_is_cleared_away_is_named(check):
    result = check("sh", "-c", f'rm -r "$DDPREPRO_EVIDENCE"; sleep 1; {sys.executable} -c "print(1)"')
    assert (result.cases, result.stdout) == ([], "1\n")
    assert "removed" in result.report["not_checked"][0]


def test_a_loader_worker_has_only_four_more_frames(check, tmp_path):
    """A dataset that seeds torch for each sample pays for every frame, since torch.manual_seed formats the stack."""
    source = """\
import traceback, torch
print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: len(traceback.extract_stack())))
"""
    command = [sys.executable, job(tmp_path, source)]
    assert int(check(*command).stdout) - int(subprocess.check_output(command, cwd=tmp_path)) == 4
