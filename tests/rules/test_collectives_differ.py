import pytest
from builders import JOIN
from rule_tools import advice, assert_matches_example, broken, call, calls, findings, recording, run_and_get_finding


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ours", "theirs", "words", "case"),
    [
        ({"reduce": "SUM"}, {"reduce": "MAX"}, "reduce operation is SUM on rank 0, and MAX on rank 1", None),
        ({"dtype": "int32"}, {}, "dtype is int32 on rank 0, and float32 on rank 1", "collective_dtype"),
        ({"shape": "[2]", "size": 8}, {}, "size is [2] on rank 0, and [1] on rank 1", "collective_mismatch"),
        ({"root": 0}, {"root": 1}, "root is 0 on rank 0, and 1 on rank 1", None),
    ],
)
def test_one_call_with_other_arguments(ours, theirs, words, case):
    (finding,) = findings(recording(calls=calls([call(3), call(5, **ours)], [call(3), call(5, **theirs)])))
    assert (finding.rule, finding.case, finding.location) == ("collectives_differ", case, "train.py:5")
    assert any(words in line for line in finding.evidence)


@pytest.mark.quick
def test_the_odd_rank_is_named_and_the_others_are_folded():
    ranks = [[call(5, reduce="MAX" if rank == 2 else "SUM")] for rank in range(5)]
    (finding,) = findings(recording(calls=calls(*ranks)))
    assert finding.evidence[0] == "the reduce operation is MAX on rank 2, and SUM on ranks 0-1, 3-4"
    assert finding.evidence[1].split() == ["|", "call", "ranks", "0-1,", "3-4", "rank", "2"]


@pytest.mark.quick
def test_equal_calls_on_swapped_lines_are_advice():
    swapped = recording(calls=calls([call(3), call(4)], [call(4), call(3)]))
    assert (findings(swapped), [one.rule for one in advice(swapped)]) == ([], ["collectives_differ"])


@pytest.mark.quick
def test_two_different_calls_are_both_shown_with_the_doubt():
    (finding,) = findings(recording(calls=calls([call(3)], [call(4, "barrier")]), ending="timeout", returncode=None))
    assert (finding.rule, finding.case) == ("collectives_differ", None)
    assert "all_reduce float32[1] against barrier: the evidence does not tell whether" in finding.evidence[2]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (call(3, "broadcast", root=0), call(5, "broadcast", root=0)),  # written once for the root, once for the rest
        (call(3, "all_to_all", shape="[2]", size=0), call(3, "all_to_all", shape="[7]", size=0)),
        (call(3, "barrier"), call(9, "barrier")),
    ],
)
def test_sound_calls_that_are_not_alike(ours, theirs):
    sound = recording(calls=calls([ours, call(10)], [theirs, call(10)]))
    assert findings(sound) + advice(sound) == []


def test_a_real_reduce_operation_is_found_after_many_later_calls(tmp_path):
    source = """\
loss = torch.ones(1)
dist.all_reduce(loss, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
for _ in range(1500):
    dist.barrier()
"""
    finding = run_and_get_finding(tmp_path, JOIN + source)
    assert finding.location == "train.py:7"
    assert_matches_example(finding)


@pytest.mark.parametrize("case", ["collective_order", "collective_dtype", "collective_mismatch"])
def test_the_cases(tmp_path, case):
    finding = run_and_get_finding(tmp_path, broken(case))
    assert (finding.rule, finding.case) == ("collectives_differ", case)
