import pytest
from rule_tools import (
    PRELUDE,
    advice,
    assert_matches_example,
    at,
    findings,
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
def test_one_finding_for_a_line(how, cases):
    recorded = recording(*((rank, GradientDropped(how, 2, at(5), at(6))) for rank in (0, 1)))
    assert ([finding.case for finding in findings(recorded)], len(advice(recorded))) == (cases, 1 - len(cases))


def test_a_real_mean(tmp_path):
    finding = run_and_get_finding(
        tmp_path, PRELUDE + "mean = model(data[rank::2]).mean(0)\ndist.all_reduce(mean)\nmean.pow(2).sum().backward()"
    )
    assert_matches_example(finding)


USES = """\
def outputs():
    return model(data[rank::2])
def gathered(own):
    parts = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(parts, own)
    return parts

loss = outputs().mean()
dist.all_reduce(loss)  # for the log
loss.backward()

part = outputs().mean()
loss = part.exp()
dist.all_reduce(part)  # for the log, after its use
loss.backward()

loss = outputs().mean()
shown = loss.clone()
dist.all_reduce(shown)
loss.backward()

mean = outputs().mean(0)
dist.all_reduce(mean)  # made up for
(mean.pow(2).sum() * 2).backward()

own = outputs()
gathered(own)  # for a metric
own.pow(2).mean().backward()

loss = outputs().mean()
dist.all_reduce(loss)  # then halved
(loss / 2).backward()

own = outputs()
parts = [torch.empty_like(own) for _ in range(2)]
dist.all_gather(parts, own)  # as negatives
(own @ torch.cat(parts).T).logsumexp(1).mean().backward()

own = outputs()
dist.all_gather(parts, own)  # with its own put back
parts[rank] = own
torch.cat(parts).var().backward()
"""


def test_real_uses_that_look_alike(tmp_path):
    source = PRELUDE + USES
    report = report_on(tmp_path, source)
    assert [one.location for one in report.findings] == [line_of("then halved", source), line_of("negatives", source)]
    assert [one.location for one in report.advice] == [line_of("put back", source)]
