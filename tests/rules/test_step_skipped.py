import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    broken,
    call,
    calls,
    findings,
    recording,
    rules_and_cases,
    run_and_get_finding,
)

LOOP = {"loops": ["train.py:2"], "skips": ["train.py:4"]}


def one_step_short(miss, ways=LOOP):
    step = call(5, via="backward", ways=ways)
    return recording(
        calls=calls([step, step], [step, call(9, "barrier", tally=miss)]), ending="timeout", returncode=None
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("miss", "words", "line", "case"),
    [
        ("dropped_batches", "took a batch", 4, "skipped_batch"),
        ("dropped_forwards", "no backward after it", 4, "skipped_batch"),
        ("raised", "caught an exception", 4, None),
        ("cut_off", "cut off from the model", 5, None),
        ("unsynchronised", "no_sync()", 5, None),
    ],
)
def test_the_counts_say_why(miss, words, line, case):
    (finding,) = findings(one_step_short({miss: 1}))
    assert (finding.rule, finding.case, finding.location) == ("step_skipped", case, f"train.py:{line}")
    assert any(words in text for text in finding.evidence)


@pytest.mark.quick
def test_a_forward_with_no_way_round_its_backward_may_have_been_an_evaluation():
    assert "step_skipped" not in dict(
        rules_and_cases(one_step_short({"dropped_forwards": 1}, {"loops": ["train.py:2"]}))
    )


def test_a_real_skipped_batch(tmp_path):
    loop = """\
for index, inputs in enumerate(DataLoader(data[rank::2], 8)):
    if index == 2 and inputs[0, 0] == data[33, 0]:
        continue
    step(inputs)
dist.all_gather_object([None, None], rank)
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.case, finding.location) == ("skipped_batch", "train.py:15")
    assert_matches_example(finding)


def test_a_real_swallowed_exception(tmp_path):
    loop = """\
for index in range(4):
    try:
        step(data[:, :3] if (index, rank) == (2, 1) else data[rank::2])
    except RuntimeError as error:
        if "shapes" not in str(error):
            raise
dist.all_gather_object([None, None], rank)
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.location) == ("step_skipped", "train.py:16")
    assert any("rank 1 caught an exception" in line for line in finding.evidence)


def test_the_case(tmp_path):
    assert run_and_get_finding(tmp_path, broken("skipped_batch")).case == "skipped_batch"
