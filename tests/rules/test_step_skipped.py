"""Tests for the step_skipped rule."""

import pytest
from rule_tools import (
    PRELUDE,
    assert_matches_example,
    broken,
    call,
    calls,
    findings,
    has_torch,
    line_of,
    needs_torch,
    numbers_after,
    ranks_in,
    recording,
    rules_and_cases,
    run_and_get_finding,
)

LOOP = {"loops": ["train.py:2"], "skips": ["train.py:4"]}


def one_step_behind(counters, flow=LOOP):
    """Return a recording in which rank 1 calls a barrier, with these counters, while rank 0 runs another step."""
    step = call(5, via="backward", ways=flow)
    table = calls([step, step], [step, call(9, "barrier", tally=counters)])
    return recording(calls=table, ending="timeout", returncode=None)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("counter", "term", "line", "case"),
    [
        ("dropped_batches", "fetched", 4, "skipped_batch"),
        ("dropped_forwards", "forward pass with", 4, "skipped_batch"),
        ("raised", "exception", 4, None),
        ("without_allreduce", "detached", 5, None),
        ("under_no_sync", "no_sync()", 5, None),
    ],
)
def test_the_step_counters_give_the_reason(counter, term, line, case):
    (finding,) = findings(one_step_behind({counter: 1}))
    assert (finding.rule, finding.case, finding.location) == ("step_skipped", case, f"train.py:{line}")
    assert any(term in text and ranks_in(text) == {1} for text in finding.evidence)


@pytest.mark.quick
def test_forward_pass_whose_backward_cannot_be_skipped_may_be_an_evaluation():
    recorded = one_step_behind({"dropped_forwards": 1}, {"loops": ["train.py:2"]})
    assert "step_skipped" not in dict(rules_and_cases(recorded))


def test_real_skipped_batch(tmp_path):
    loop = """\
for index, inputs in enumerate(DataLoader(data[rank::2], 8)):
    if index == 2 and inputs[0, 0] == data[33, 0]:
        continue
    step(inputs)
dist.all_gather_object([None, None], rank)
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.case, finding.location) == ("step_skipped", "skipped_batch", "train.py:15")
    # Before torch 2.14, the probe does not see the collectives with which DDP sets up its buckets.
    mismatch = 9 if has_torch("2.14") else 5
    assert numbers_after("collective", finding.message) == {mismatch}
    reason = finding.evidence[2]
    assert (ranks_in(reason), numbers_after("step", reason)) == ({1}, {2})
    assert numbers_after("collective", reason) == {mismatch - 1}
    if has_torch("2.14"):
        assert_matches_example(finding)


def test_real_caught_exception(tmp_path):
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
    assert any("exception" in line and ranks_in(line) == {1} for line in finding.evidence)


def test_real_case(tmp_path):
    assert run_and_get_finding(tmp_path, broken("skipped_batch")).case == "skipped_batch"


@pytest.mark.quick
def test_without_the_graph_each_reason_for_an_unreduced_backward_pass_is_given():
    (finding,) = findings(one_step_behind({"without_allreduce": 1}))
    assert any("detached" in line and "unused" in line and "does not show" in line for line in finding.evidence)


TWO_HEADS = """\
class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    def forward(self, inputs, both):
        return (self.rare(inputs) if both else 0) + self.common(inputs)
model = torch.nn.parallel.DistributedDataParallel(Heads(), OPTIONS)
for index in range(6):
    model.zero_grad(set_to_none=False)
    model(data, both=(rank, index) != (FAULTY, 5)).sum().backward()
"""


@pytest.mark.parametrize(
    ("options", "ranks", "case"),
    [
        ("", 3, "unused_parameters"),
        pytest.param("bucket_cap_mb=1e-6", 2, "unused_parameters", marks=needs_torch("2.14", "buckets are not seen")),
        ("static_graph=True", 2, None),
    ],
    ids=["no bucket is reduced", "some buckets are reduced", "static graph"],
)
def test_real_unused_head(tmp_path, monkeypatch, options, ranks, case):
    monkeypatch.setenv("FORKED_RANKS", str(ranks))
    source = PRELUDE + TWO_HEADS.replace("OPTIONS", options).replace("FAULTY", str(ranks - 1))
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.case, finding.suspect_ranks) == ("step_skipped", case, [ranks - 1])
    assert finding.location == line_of("both=", source)
    assert any(": rare.weight, rare.bias." in line for line in finding.evidence)
    assert "find_unused_parameters=True" in finding.fix


@pytest.mark.parametrize(
    ("loss", "fix"),
    [("model(data).sum().detach().requires_grad_()", "output.sum() * 0"), ("model.module(data).sum()", "DDP wrapper")],
    ids=["detached", "outside the wrapper"],
)
def test_real_backward_pass_that_ddp_does_not_see(tmp_path, loss, fix):
    loop = f"for index in range(6):\n    ({loss} if (rank, index) == (0, 5) else model(data).sum()).backward()\n"
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.case, finding.suspect_ranks) == ("step_skipped", None, [0])
    assert fix in finding.fix and "find_unused_parameters" not in finding.fix


FETCHES_THREE = """\
batches = iter(DataLoader(data[rank::2], 2))
for index in range(4):
    group = [next(batches) for _ in range(3)]
    dist.all_reduce(torch.tensor(sum(map(len, group))))
    for inputs in group:
        if (rank, index) == SKIPS and inputs is group[1]:
            continue
        model(inputs).sum().backward()
    optimizer.step()
"""


def test_real_batches_that_are_fetched_ahead_are_not_skipped(tmp_path):
    evaluation = "    if rank == 1 and index == 1:\n        evaluate()\n"
    helper = "def evaluate():\n    dist.all_reduce(torch.tensor(len(data)))\n    dist.barrier()\n"
    source = PRELUDE + helper + FETCHES_THREE.replace("SKIPS", "None") + evaluation
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.case, finding.suspect_ranks) == ("collective_skipped", "rank0_only_collective", [1])
    assert finding.location == line_of("if rank == 1", source)


FETCHES_ONE_AHEAD = """\
def fetch_ahead(loader):
    batches = iter(loader)
    waiting = next(batches)
    for batch in batches:
        yield waiting
        waiting = batch
    yield waiting
for index, inputs in enumerate(fetch_ahead(DataLoader(data[rank::2], 4))):
    if (rank, index) == SKIPS:
        continue
    model(inputs).sum().backward()
"""


@pytest.mark.parametrize("loop", [FETCHES_THREE, FETCHES_ONE_AHEAD], ids=["three at once", "one ahead"])
def test_real_skip_of_a_batch_that_was_fetched_ahead(tmp_path, loop):
    source = PRELUDE + loop.replace("SKIPS", "(0, 2)")
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.case, finding.suspect_ranks) == ("step_skipped", "skipped_batch", [0])
    assert finding.location == line_of("continue", source)


def test_real_extra_forward_pass_that_left_the_ranks_in_step_is_not_the_cause(tmp_path):
    loop = """\
for index, inputs in enumerate(DataLoader(data[rank::2], 4)):
    if inputs.isnan().any():
        continue
    step(inputs)
    if inputs[0, 0] == data[8, 0]:
        print(model(data).mean())
    if inputs[0, 0] == data[41, 0]:
        dist.barrier()
"""
    finding = run_and_get_finding(tmp_path, PRELUDE + loop)
    assert (finding.rule, finding.location, finding.suspect_ranks) == ("collective_skipped", "train.py:20", [1])


@pytest.mark.quick
def test_a_batch_that_may_have_been_replaced_is_not_named_as_the_cause():
    step = call(5, via="backward", ways={"loops": ["train.py:2"]})
    branch = call(9, "barrier", tally={"dropped_batches": 1}, ways={"conditions": ["train.py:8"]})
    (finding,) = findings(recording(calls=calls([step, step], [step, branch]), ending="timeout", returncode=None))
    assert (finding.case, finding.location, finding.suspect_ranks) == (None, "train.py:8", [])
