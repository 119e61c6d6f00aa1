import pytest
from rule_tools import (
    PRELUDE,
    assert_is_the_sample,
    at,
    broken,
    ddp,
    named,
    really,
    recording,
)

from ddprepro.probe.protocol import (
    Sampler,
    Samples,
    TrainingPass,
)


def trained_on(shards, iterable=False, sampler=None, is_unsplit=False):
    passes = [(rank, TrainingPass(ddp(rank), iterable, 0, 64, sampler, at(5), is_unsplit)) for rank in (0, 1)]
    return recording(*passes, *((rank, Samples(list(shard))) for rank, shard in enumerate(shards)))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("loader", "case"),
    [
        ({"is_unsplit": True}, "missing_sampler"),
        ({"iterable": True}, "iterable_not_sharded"),
        ({"sampler": Sampler(0, 2, True, 0)}, None),
        ({}, None),
    ],
)
def test_the_case_depends_on_the_loader(loader, case):
    assert named(trained_on([range(32), range(32)], **loader)) == [("same_samples", case)]


@pytest.mark.quick
@pytest.mark.parametrize(
    "shards", [(range(32), range(31, 63)), ([0, 1] * 16, [0, 1] * 16)], ids=["padded", "all alike"]
)
def test_sound_shards(shards):
    assert named(trained_on(shards)) == []


def test_a_real_job(tmp_path):
    finding = really(tmp_path, PRELUDE + "for inputs in DataLoader(data, 8, shuffle=True):\n    step(inputs)")
    assert finding.case == "missing_sampler"
    assert_is_the_sample(finding)


def test_a_real_stream(tmp_path):
    assert really(tmp_path, broken("iterable_not_sharded")).case == "iterable_not_sharded"
