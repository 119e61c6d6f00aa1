"""Tests of the rule collective_drops_gradient."""

import pytest
from rule_tools import (
    PRELUDE,
    advice,
    assert_matches_example,
    at,
    findings,
    has_torch,
    line_of,
    recording,
    report_on,
    run_and_get_finding,
)

from ddprepro.probe.protocol import GradientDropped


@pytest.mark.quick
@pytest.mark.parametrize(
    ("how", "cases"), [("reduced", ["all_reduce_in_loss"]), ("gathered", [None]), ("gathered_with_own", [])]
)
def test_each_line_gets_one_finding_or_one_piece_of_advice(how, cases):
    recorded = recording(*((rank, GradientDropped(how, 2, at(5), at(6))) for rank in (0, 1)))
    assert ([finding.case for finding in findings(recorded)], len(advice(recorded))) == (cases, 1 - len(cases))


def test_real_all_reduce_of_a_mean_in_the_loss(tmp_path):
    source = PRELUDE + "mean = model(data[rank::2]).mean(0)\ndist.all_reduce(mean)\nmean.pow(2).sum().backward()"
    finding = run_and_get_finding(tmp_path, source)
    assert (finding.rule, finding.location) == ("collective_drops_gradient", line_of("all_reduce", source))
    assert line_of("sum().backward", source) in finding.message
    assert_matches_example(finding)


SIMILAR_COLLECTIVES = """\
def outputs():
    return model(data[rank::2])
def gathered(local):
    parts = [torch.empty_like(local) for _ in range(2)]
    dist.all_gather(parts, local)
    return parts

loss = outputs().mean()
dist.all_reduce(loss)  # for the log
loss.backward()

part = outputs().mean()
loss = part.exp()
dist.all_reduce(part)  # for the log, after its use
loss.backward()

loss = outputs().mean()
logged = loss.clone()
dist.all_reduce(logged)
loss.backward()

mean = outputs().mean(0)
dist.all_reduce(mean)  # compensated by the factor 2
(mean.pow(2).sum() * 2).backward()

local = outputs()
gathered(local)  # for a metric
local.pow(2).mean().backward()

loss = outputs().mean()
dist.all_reduce(loss)  # then halved
(loss / 2).backward()

local = outputs()
parts = [torch.empty_like(local) for _ in range(2)]
dist.all_gather(parts, local)  # as negatives
(local @ torch.cat(parts).T).logsumexp(1).mean().backward()

local = outputs()
dist.all_gather(parts, local)  # with this rank's tensor put back
parts[rank] = local
torch.cat(parts).var().backward()
"""


def test_real_correct_and_incorrect_collectives_are_told_apart(tmp_path):
    source = PRELUDE + SIMILAR_COLLECTIVES
    report = report_on(tmp_path, source)
    expected = [line_of("then halved", source), line_of("negatives", source)]
    if not has_torch("2.5"):  # The shapes in an autograd node, which show the use of gathered tensors, cannot be read.
        expected.pop()
    assert [finding.location for finding in report.findings] == expected
    assert [finding.location for finding in report.advice] == [line_of("put back", source)]
