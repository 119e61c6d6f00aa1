"""Tests of the rule buffers_differ."""

import pytest
from rule_tools import COUNTING, advice, assert_matches_example, at, ddp, line_of, recording, run_and_get_advice

from ddprepro.probe.protocol import BufferChecksums


@pytest.mark.quick
@pytest.mark.parametrize(
    ("offset", "steps", "rules"), [(1, (2, 3), ["buffers_differ"]), (0, (2, 3), []), (1, (2,), [])]
)
def test_buffers_must_differ_in_more_than_one_step(offset, steps, rules):
    events = [
        (rank, BufferChecksums(ddp(rank), step, {"total": step + rank * offset}, {"total": at(4)}, is_broadcast=False))
        for rank in (0, 1)
        for step in steps
    ]
    assert [finding.rule for finding in advice(recording(*events))] == rules


def test_real_job_with_a_running_total(tmp_path):
    finding = run_and_get_advice(tmp_path, COUNTING.replace("(Counting())", "(Counting(), broadcast_buffers=False)"))
    assert (finding.rule, finding.location) == ("buffers_differ", line_of("self.total +=", COUNTING))
    assert_matches_example(finding)
