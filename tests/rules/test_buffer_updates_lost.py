import pytest
from rule_tools import COUNTING, advice, assert_matches_example, at, ddp, line_of, recording, run_and_get_advice

from ddprepro.probe.protocol import BufferChecksums


@pytest.mark.quick
@pytest.mark.parametrize(("by_rank", "steps", "is_advised"), [(1, (2, 3), True), (0, (2, 3), False), (1, (2,), False)])
def test_the_updates_must_differ_more_than_once(by_rank, steps, is_advised):
    events = [
        (rank, BufferChecksums(ddp(rank), step, {"total": step + rank * by_rank}, {"total": at(4)}, is_broadcast=True))
        for rank in (0, 1)
        for step in steps
    ]
    assert [one.rule for one in advice(recording(*events))] == ["buffer_updates_lost"] * is_advised


def test_a_real_job(tmp_path):
    finding = run_and_get_advice(tmp_path, COUNTING)
    assert finding.location == line_of("self.total +=", COUNTING)
    assert_matches_example(finding)
