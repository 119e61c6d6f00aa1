"""Tests of the rule checkpoint_drops_state."""

import pytest
from rule_tools import (
    SHARDED_JOB,
    advice,
    assert_matches_example,
    at,
    findings,
    line_of,
    needs_meshes,
    recording,
    rules_and_cases,
    sharded_report,
)

from ddprepro.probe.protocol import (
    DistributedLoad,
    DistributedSave,
    SavedValue,
)


def saves(key, first, second):
    return [(rank, DistributedSave(1, [0, 1], {key: value}, at(9))) for rank, value in enumerate([first, second])]


def floats(total, shard=""):
    return SavedValue(hash(total), "floats", shard, total=total, tolerance=0.001)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("events", "cases"),
    [
        pytest.param(
            saves("cursor", SavedValue(1, "exact"), SavedValue(2, "exact")), ["dcp_one_key_for_all_ranks"], id="cursor"
        ),
        pytest.param(saves("step", SavedValue(1, "exact"), SavedValue(1, "exact")), [], id="equal"),
        pytest.param(saves("0.weight", floats(1.0), floats(2.0)), [None], id="two_stages_with_one_name"),
        pytest.param(saves("0.weight", floats(1.0), floats(1.0001)), [], id="rounding"),
        pytest.param(saves("0.weight", floats(1.0, "0"), floats(2.0, "1")), [], id="shards"),
        pytest.param(
            saves("optim.param_groups.0.params", SavedValue(1, "exact"), SavedValue(2, "exact")),
            [None],
            id="optimizers_of_two_stages",
        ),
        pytest.param([(0, DistributedLoad([], {"optim": ["step"]}, at(9)))], ["dcp_empty_optimizer"], id="unread"),
        pytest.param(
            [(0, DistributedLoad([], {"optim": ["step"]}, at(9))), (0, DistributedLoad(["optim"], {}, at(10)))],
            [],
            id="read_later",
        ),
    ],
)
def test_which_checkpoints_are_reported(events, cases):
    assert rules_and_cases(recording(*events)) == [("checkpoint_drops_state", case) for case in cases]


@pytest.mark.quick
def test_a_loss_that_differs_is_only_advice():
    recorded = recording(*saves("loss", SavedValue(1, "scalar", text="0.5"), SavedValue(2, "scalar", text="0.6")))
    assert (findings(recorded), [each.rule for each in advice(recorded)]) == ([], ["checkpoint_drops_state"])


@needs_meshes
@pytest.mark.parametrize(("ranks", "variant"), [(2, "fsdp+async"), (4, "hsdp")])
def test_real_save_under_one_key_and_load_into_a_new_optimizer(tmp_path, ranks, variant):
    save, load = sharded_report(tmp_path, ranks, f"{variant}+save+one_key+empty_optimizer").findings
    assert (save.case, save.location) == ("dcp_one_key_for_all_ranks", line_of("dcp.async_save", SHARDED_JOB))
    assert (load.case, load.location) == ("dcp_empty_optimizer", line_of("dcp.load", SHARDED_JOB))
    assert_matches_example(save)
