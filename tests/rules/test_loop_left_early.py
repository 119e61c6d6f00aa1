import pytest
from rule_tools import PRELUDE, assert_matches_example, broken, deadlocked, rules_and_cases, run_and_get_finding, wait

from ddprepro.probe.protocol import Progress

LOOP = ["train.py:2"]
EXIT, SKIP = {"exits": ["train.py:6"]}, {"skips": ["train.py:3"]}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("left", "stayed", "ways", "case"),
    [
        (Progress(7, True), Progress(8), EXIT | SKIP, "uneven_inputs"),  # a shorter shard
        (Progress(7, True), Progress(5, whole_pass=8), {}, "uneven_inputs"),  # and some epochs later
        (Progress(8, True), Progress(8), {}, None),  # an extra backward somewhere
        (Progress(8, True), Progress(8, True), EXIT | {"resumable": LOOP}, None),
        (Progress(8, True), Progress(8), SKIP, None),  # a skipped batch, perhaps
        (Progress(8, True), Progress(8, True), EXIT, "early_stop_one_rank"),  # the other has begun a further epoch
        (Progress(3), Progress(4), EXIT, "early_stop_one_rank"),  # a break in mid-epoch
        (Progress(4), Progress(4), EXIT, None),  # both may have been about to break
        (Progress(), Progress(), {}, "uneven_inputs"),  # with no loader, there is no other way out
        (Progress(), Progress(), EXIT, None),
        (Progress(), Progress(), EXIT | {"rank_exits": ["train.py:6"]}, "early_stop_one_rank"),
    ],
)
def test_a_case_is_named_only_where_one_reason_is_left(left, stayed, ways, case):
    waits = wait(0, "barrier", 9, left), wait(1, "backward", 4, stayed, loops=LOOP, **ways)
    assert rules_and_cases(deadlocked(*waits)) == [("loop_left_early", case)]


@pytest.mark.quick
@pytest.mark.parametrize("where", [{"loops": LOOP}, {"conditions": ["train.py:8"]}])
def test_a_rank_inside_the_loop_or_under_a_condition_of_its_own_may_not_have_left(where):
    assert rules_and_cases(deadlocked(wait(0, "barrier", 9, **where), wait(1, "backward", 4, loops=LOOP))) == [
        ("deadlock", None)
    ]


def test_a_real_shorter_shard(tmp_path):
    finding = run_and_get_finding(
        tmp_path,
        PRELUDE
        + "for inputs in DataLoader(data[:24] if rank == 0 else data[24:], 8):\n    step(inputs)\ndist.barrier()",
    )
    assert finding.case == "uneven_inputs"
    assert_matches_example(finding)


def test_a_real_early_stop(tmp_path):
    finding = run_and_get_finding(tmp_path, broken("early_stop_one_rank"))
    assert (finding.case, finding.location) == ("early_stop_one_rank", "train.py:34")
