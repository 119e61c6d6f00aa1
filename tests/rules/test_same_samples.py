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
    recording,
    rules_and_cases,
    run_and_get_finding,
)

from ddprepro.check.analysis import analyse
from ddprepro.probe.protocol import SamplerInfo, Samples, TrainingEpoch


def trained_on(shards, iterable=False, sampler=None, is_unsplit=False):
    passes = [(rank, TrainingEpoch(ddp(rank), iterable, 0, 64, sampler, at(5), is_unsplit)) for rank in (0, 1)]
    return recording(*passes, *((rank, Samples(list(shard))) for rank, shard in enumerate(shards)))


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
def test_sound_shards(shards):
    assert rules_and_cases(trained_on(shards)) == []


def test_a_real_job(tmp_path):
    finding = run_and_get_finding(
        tmp_path, PRELUDE + "for inputs in DataLoader(data, 8, shuffle=True):\n    step(inputs)"
    )
    assert finding.case == "missing_sampler"
    assert_matches_example(finding)


def test_a_real_stream(tmp_path):
    assert run_and_get_finding(tmp_path, broken("iterable_not_sharded")).case == "iterable_not_sharded"


@pytest.mark.quick
@pytest.mark.parametrize(("contents", "is_found"), [(1, True), (0, False)])
def test_indices_see_through_augmentation_only_in_one_dataset(contents, is_found):
    events = loaded(range(64), range(64), size=64, values=lambda *pair: hash(pair), contents=contents, is_unsplit=True)
    report = analyse(recording(*events), catalog())
    assert [finding.case for finding in report.findings] == ["missing_sampler"] * is_found
    assert ("samples across ranks" in report.checked) == is_found


@pytest.mark.quick
def test_one_batch_throughout_is_advice():
    recorded = recording(*forwarded(list(range(8)) * 5, list(range(8)) * 5))
    assert (rules_and_cases(recorded), [one.rule for one in advice(recorded)]) == ([], ["same_samples"])


def test_real_batches_drawn_by_hand_with_one_seed(tmp_path):
    source = PRELUDE + "for _ in range(8):\n    step(data[torch.randint(64, (8,))])"
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.case, finding.location) == ("same_samples", None, line_of("model(inputs)", source))


def test_real_augmented_samples_under_fsdp(tmp_path):
    loop = """\
torch.manual_seed(rank)
augment = lambda rows: torch.stack(rows) + torch.rand(())
for inputs in DataLoader(data, 8, shuffle=True, num_workers=1, collate_fn=augment):
    step(inputs)
"""
    assert run_and_get_finding(tmp_path, SHARDED + loop).case == "missing_sampler"


@pytest.mark.quick
def test_ranks_that_are_no_neighbours():
    (finding,) = findings(recording(*loaded(*(range(rank % 2, 128, 2) for rank in range(4)), size=256)))
    assert finding.message == "ranks 0 and 2 train on the same samples"
