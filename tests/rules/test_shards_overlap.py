"""Tests of the rule shards_overlap."""

import random
import re
from dataclasses import replace

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    at,
    catalog,
    findings,
    forwarded,
    line_of,
    loaded,
    recording,
    rules_and_cases,
    run_and_get_finding,
)

from ddprepro.check.analysis import analyse
from ddprepro.probe.protocol import DatasetInfo, SamplerInfo


def shuffled(seed, size=256):
    return random.Random(seed).sample(range(size), size)


def numbers_in(line):
    return [int(number) for number in re.findall(r"\d+", line)]


@pytest.mark.quick
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("contents", [0, 1], ids=["by value", "by index"])
def test_the_finding_counts_repeated_and_missed_samples(ranks, contents):
    shards = [shuffled(rank, 240)[rank::ranks] for rank in range(ranks)]
    rank_counts = [sum(index in shard for shard in shards) for index in range(240)]
    repeated = sum(count > 1 for count in rank_counts)
    (finding,) = findings(recording(*loaded(*shards, contents=contents)))
    assert (finding.rule, finding.case) == ("shards_overlap", None)
    assert numbers_in(finding.evidence[0]) == [1, 240, repeated]  # the epoch, the samples drawn, and those repeated
    assert numbers_in(finding.evidence[1]) == [240, rank_counts.count(0)]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("loader", "case"),
    [
        ({"sampler": lambda rank: SamplerInfo(0, 2, True, rank, seed=rank)}, "sampler_seed"),
        ({"sampler": lambda rank: SamplerInfo(0, 2, True, rank, seed=0)}, None),  # set_epoch on one rank
        (
            {"sampler": SamplerInfo(0, 2, True, 0), "dataset": lambda rank: DatasetInfo(256, 1, rank, at(3))},
            "split_per_rank",
        ),
    ],
)
def test_the_case_depends_on_what_differs_between_the_ranks(loader, case):
    assert rules_and_cases(recording(*loaded(shuffled(0)[::2], shuffled(1)[1::2], **loader))) == [
        ("shards_overlap", case)
    ]


@pytest.mark.quick
def test_correct_data_shards_are_not_reported():
    thrice = [index for index in shuffled(0) for _ in range(3)]
    correct = {
        "padded by a batch": loaded(range(128), [*range(128, 249), *range(7)], size=249),
        "repeated augmentation": loaded(*(thrice[rank::4] for rank in range(4)), size=256),
        "a different dataset on each rank": loaded(
            range(64),
            range(64),
            values=lambda *pair: hash(pair),
            dataset=lambda rank: DatasetInfo(64, rank + 1, 0, None),
        ),
        "new shards in each epoch": forwarded(
            *([i for epoch in range(3) for i in shuffled(epoch, 64)[rank::2]] for rank in (0, 1))
        ),
        "shards swapped between epochs": forwarded([*range(64), *range(64)], [*range(32, 64), *range(32)] * 2),
    }
    assert [name for name, events in correct.items() if rules_and_cases(recording(*events))] == []


@pytest.mark.quick
def test_sampling_with_replacement_is_not_reported():
    for seed in range(200):
        generator = random.Random(seed)
        size = generator.choice([200, 1000, 3000, 10_000])
        shards = [generator.choices(range(size), k=128) for _ in range(2)]
        assert (
            rules_and_cases(recording(*loaded(*shards, size=size)))
            == rules_and_cases(recording(*forwarded(*shards)))
            == []
        ), seed


@pytest.mark.quick
@pytest.mark.parametrize(("size", "is_checked"), [(256, True), (1_000_000, False)])
def test_the_rule_counts_as_checked_only_if_an_overlap_could_show(size, is_checked):
    events = [
        (rank, replace(event, is_last=False) if hasattr(event, "is_last") else event)
        for rank, event in loaded(range(128), range(128, 256), size=size)
    ]
    assert ("shards_overlap" not in analyse(recording(*events), catalog()).unchecked_rules) == is_checked


def test_real_sampler_seed_that_depends_on_the_rank(tmp_path):
    loop = """\
sampler = DistributedSampler(data, seed=rank)
for inputs in DataLoader(data, 8, sampler=sampler):
    step(inputs)
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.location) == ("shards_overlap", line_of("seed=rank", PRELUDE + loop))
    assert_matches_example(finding)


def test_real_random_split_that_depends_on_the_rank(tmp_path):
    source = (
        PRELUDE
        + """\
part, _ = torch.utils.data.random_split(data, [56, 8], torch.Generator().manual_seed(rank))
for inputs in DataLoader(part, 8, sampler=DistributedSampler(part)):
    step(inputs)
"""
    )
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.case, finding.location) == ("split_per_rank", line_of("random_split", source))


def test_real_overlapping_slices_without_a_dataloader(tmp_path):
    finding = run_and_get_finding(
        tmp_path, PRELUDE + "for inputs in data[rank * 16 :][:32].split(4) * 2:\n    step(inputs)"
    )
    assert (finding.rule, numbers_in(finding.evidence[0])) == ("shards_overlap", [8, 64, 16])  # steps, drawn, repeated


def test_real_loader_that_accelerate_splits_again(tmp_path):
    source = (
        PRELUDE
        + """\
from accelerate.data_loader import prepare_data_loader
loader = DataLoader(data, 4, sampler=DistributedSampler(data))
for inputs in prepare_data_loader(loader, num_processes=2, process_index=rank):
    step(inputs)
"""
    )
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, numbers_in(finding.evidence[0])) == ("shards_overlap", [32, 64])
    assert finding.location == line_of("loader = ", source)


def test_real_list_of_files_in_another_order_with_augmentation(tmp_path):
    source = (
        PRELUDE
        + """\
class Files(torch.utils.data.Dataset):
    def __init__(self):
        self.names = [str(int(index)) for index in torch.randperm(64)]
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return data[int(self.names[index])] + torch.rand(())
torch.manual_seed(rank)
files = Files()
for inputs in DataLoader(files, 8, sampler=DistributedSampler(files)):
    step(inputs)
"""
    )
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, "different orders" in finding.evidence[-1]) == ("shards_overlap", True)
