"""Tests for the collectives_differ rule."""

import re

import pytest
from builders import JOIN
from rule_tools import (
    advice,
    assert_matches_example,
    broken,
    call,
    calls,
    findings,
    numbers_after,
    ranks_in,
    recording,
    run_and_get_finding,
)


def has_in_order(text, *terms):
    return bool(re.search(".*".join(map(re.escape, terms)), text))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments_0", "arguments_1", "terms", "case"),
    [
        ({"reduce": "SUM"}, {"reduce": "MAX"}, ["reduce", "SUM", "MAX"], None),
        ({"dtype": "int32"}, {}, ["dtype", "int32", "float32"], "collective_dtype"),
        ({"shape": "[2]", "size": 8}, {}, ["size", "[2]", "[1]"], None),  # That case is about all_gather.
        ({"root": 7}, {"root": 8}, ["root", "7", "8"], None),
    ],
)
def test_one_collective_with_different_arguments(arguments_0, arguments_1, terms, case):
    table = calls([call(3), call(5, **arguments_0)], [call(3), call(5, **arguments_1)])
    (finding,) = findings(recording(calls=table))
    assert (finding.rule, finding.case, finding.location) == ("collectives_differ", case, "train.py:5")
    assert numbers_after("collective", finding) == {2}
    argument, value_0, value_1 = terms
    assert any(has_in_order(line, argument, value_0, "rank 0", value_1, "rank 1") for line in finding.evidence)


@pytest.mark.quick
def test_the_rank_that_differs_is_named_and_the_others_share_a_column():
    ranks = [[call(5, reduce="MAX" if rank == 2 else "SUM")] for rank in range(5)]
    (finding,) = findings(recording(calls=calls(*ranks)))
    reason, table_header = finding.evidence[:2]
    assert has_in_order(reason, "MAX", "rank 2", "SUM", "ranks 0-1, 3-4")
    assert table_header.split()[2:] == ["ranks", "0-1,", "3-4", "rank", "2"]


@pytest.mark.quick
def test_equal_collectives_on_swapped_lines_are_advice():
    swapped = recording(calls=calls([call(3), call(4)], [call(4), call(3)]))
    assert (findings(swapped), [item.rule for item in advice(swapped)]) == ([], ["collectives_differ"])


@pytest.mark.quick
def test_two_different_collectives_are_both_shown_with_both_possible_causes():
    (finding,) = findings(recording(calls=calls([call(3)], [call(4, "barrier")]), ending="timeout", returncode=None))
    assert (finding.rule, finding.case) == ("collectives_differ", None)
    assert has_in_order(finding.evidence[2], "all_reduce float32[1]", "barrier", "skipped", "order")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("collective_0", "collective_1"),
    [
        (call(3, "broadcast", root=0), call(5, "broadcast", root=0)),  # written once for the root, once for the rest
        (call(3, "all_to_all", shape="[2]", size=0), call(3, "all_to_all", shape="[7]", size=0)),
        (call(3, "barrier"), call(9, "barrier")),
    ],
)
def test_correct_collectives_that_differ_are_not_reported(collective_0, collective_1):
    correct = recording(calls=calls([collective_0, call(10)], [collective_1, call(10)]))
    assert findings(correct) + advice(correct) == []


def test_real_reduce_operation_mismatch_is_found_after_many_later_collectives(tmp_path):
    source = """\
loss = torch.ones(1)
dist.all_reduce(loss, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
for _ in range(1500):
    dist.barrier()
"""
    finding = run_and_get_finding(tmp_path, JOIN + source)
    assert (finding.rule, finding.location) == ("collectives_differ", "train.py:7")
    assert (ranks_in(finding), numbers_after("collective", finding)) == ({0, 1}, {1})
    assert_matches_example(finding)


@pytest.mark.parametrize("case", ["collective_order", "collective_dtype", "collective_mismatch"])
def test_real_cases(tmp_path, case):
    finding = run_and_get_finding(tmp_path, broken(case))
    assert (finding.rule, finding.case) == ("collectives_differ", case)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("operation", "via", "case", "term"),
    [
        ("all_gather", "", "collective_mismatch", "pad"),
        ("gather", "", None, "pad"),
        ("all_reduce", "", None, "same shape"),
        ("broadcast", "", None, "Broadcast the shape"),
        ("broadcast", "DDP.forward", None, "buffers"),
    ],
)
def test_the_fix_for_different_sizes_fits_the_call(operation, via, case, term):
    table = calls([call(5, operation, via, shape="[2]", size=8)], [call(5, operation, via)])
    (finding,) = findings(recording(calls=table))
    assert (finding.case, term in finding.fix, "pad" in finding.fix) == (case, True, term == "pad")


@pytest.mark.quick
def test_different_sizes_in_a_loop_that_can_skip_the_call_have_two_possible_causes():
    flow = {"loops": ["train.py:3"], "skips": ["train.py:4"]}
    short, long = (call(5, "all_gather", ways=flow, shape=f"[{length}]", size=4 * length) for length in (1, 2))
    (finding,) = findings(recording(calls=calls([short, long, short], [short, long, long])))
    assert finding.case is None
    assert any(has_in_order(line, "size", "train.py:4", "skipped") for line in finding.evidence)


TRAINER = """\
import torch, torch.distributed as dist
def count_tokens():
    dist.all_reduce(torch.ones(1, dtype=torch.int64))
def log_loss():
    dist.all_reduce(torch.ones(1))
def train(should_log):
    if should_log:
        log_loss()
    count_tokens()
"""


def test_real_different_calls_inside_a_library_are_not_one_call_with_two_dtypes(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "trainer.py").write_text(TRAINER)
    source = "sys.path.append(os.path.abspath('site-packages'))\nimport trainer\ntrainer.train(rank == 0)\n"
    finding = run_and_get_finding(tmp_path, JOIN + source)
    assert (finding.rule, finding.case, finding.suspect_ranks) == ("collectives_differ", None, [])
    assert any(has_in_order(line, "log_loss", "rank 0", "count_tokens", "rank 1") for line in finding.evidence)
