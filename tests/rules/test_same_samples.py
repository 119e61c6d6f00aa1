"""Tests of the rule same_samples."""

import pytest
from rule_tools import (
    PRELUDE,
    SHARDED,
    advice,
    assert_matches_example,
    at,
    broken,
    catalog,
    ddp,
    findings,
    forwarded,
    line_of,
    loaded,
    needs_fsdp2,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
)

from ddprepro.check.analysis import analyse
from ddprepro.probe.protocol import SamplerInfo, Samples, TrainingEpoch


def trained_on(shards, iterable=False, sampler=None, is_unsplit=False):
    epochs = [(rank, TrainingEpoch(ddp(rank), iterable, 0, 64, sampler, at(5), is_unsplit)) for rank in (0, 1)]
    return recording(*epochs, *((rank, Samples(list(shard))) for rank, shard in enumerate(shards)))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("loader", "case"),
    [
        ({"is_unsplit": True}, "missing_sampler"),
        ({"iterable": True}, "iterable_not_sharded"),
        ({"sampler": SamplerInfo(0, 2, True, 0)}, None),
        ({}, None),
    ],
)
def test_the_case_depends_on_the_loader(loader, case):
    assert rules_and_cases(trained_on([range(32), range(32)], **loader)) == [("same_samples", case)]


@pytest.mark.quick
@pytest.mark.parametrize(
    "shards", [(range(32), range(31, 63)), ([0, 1] * 16, [0, 1] * 16)], ids=["padded", "all alike"]
)
def test_correct_data_shards_are_not_reported(shards):
    assert rules_and_cases(trained_on(shards)) == []


def test_real_dataloader_without_a_distributed_sampler(tmp_path):
    source = PRELUDE + "for inputs in DataLoader(data, 8, shuffle=True):\n    step(inputs)"
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.case) == ("same_samples", "missing_sampler")
    assert (finding.location, ranks_in(finding)) == (line_of("for inputs", source), {0, 1})
    assert_matches_example(finding)


def test_real_iterable_dataset(tmp_path):
    assert run_and_get_finding(tmp_path, broken("iterable_not_sharded")).case == "iterable_not_sharded"


@pytest.mark.quick
@pytest.mark.parametrize(("contents", "cases"), [(1, ["missing_sampler"]), (0, [])])
def test_augmented_samples_are_compared_by_index_only_if_the_datasets_match(contents, cases):
    events = loaded(range(64), range(64), size=64, values=lambda *pair: hash(pair), contents=contents, is_unsplit=True)
    report = analyse(recording(*events), catalog())
    assert [finding.case for finding in report.findings] == cases
    assert ("same_samples" not in report.unchecked_rules) == bool(cases)


@pytest.mark.quick
def test_the_same_batch_in_every_step_is_only_advice():
    recorded = recording(*forwarded(list(range(8)) * 5, list(range(8)) * 5))
    assert (rules_and_cases(recorded), [finding.rule for finding in advice(recorded)]) == ([], ["same_samples"])


def test_real_batches_drawn_without_a_dataloader_from_one_seed(tmp_path):
    source = PRELUDE + "for _ in range(8):\n    step(data[torch.randint(64, (8,))])"
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.case, finding.location) == ("same_samples", None, line_of("model(inputs)", source))
    assert not any(line.startswith("Batch") for line in finding.evidence)


def test_real_batches_whose_seed_is_the_step_plus_the_rank(tmp_path):
    source = PRELUDE + "for index in range(20):\n    torch.manual_seed(index + rank)\n    step(torch.randn(8, 4))"
    finding = run_and_get_finding(tmp_path, source)
    assert finding.rule == "same_samples" and "Batch 2 of rank 0 is batch 1 of rank 1." in finding.evidence


@needs_fsdp2
def test_real_augmented_samples_under_fsdp(tmp_path):
    loop = """\
torch.manual_seed(rank)
augment = lambda rows: torch.stack(rows) + torch.rand(())
for inputs in DataLoader(data, 8, shuffle=True, num_workers=1, collate_fn=augment):
    step(inputs)
"""
    assert run_and_get_finding(tmp_path, SHARDED + loop).case == "missing_sampler"


@pytest.mark.quick
def test_ranks_that_are_not_adjacent():
    (finding,) = findings(recording(*loaded(*(range(rank % 2, 128, 2) for rank in range(4)), size=256)))
    assert (finding.rule, ranks_in(finding)) == ("same_samples", {0, 2})
