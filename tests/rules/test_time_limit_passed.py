import pytest
from rule_tools import assert_matches_example, findings, recording, run_and_get_finding, wait


@pytest.mark.quick
@pytest.mark.parametrize(("call", "shown"), [("barrier", True), (None, False)])
def test_doubts_are_given_only_if_every_rank_was_waiting(call, shown):
    waits = [wait(0, "barrier", 3), wait(1, call, 5)]
    (finding,) = findings(recording(ending="timeout", returncode=None, waits=waits, doubts=["a doubt"]))
    assert (finding.rule, "a doubt" in finding.evidence) == ("time_limit_passed", shown)


def test_a_real_job(tmp_path):
    source = "import time, torch.distributed as dist\n"
    source += "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\ntime.sleep(600)"
    assert_matches_example(run_and_get_finding(tmp_path, source, ranks=False, timeout=20))
