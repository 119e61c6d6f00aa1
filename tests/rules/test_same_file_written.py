"""Tests of the rule same_file_written."""

import pytest
from rule_tools import PRELUDE, assert_matches_example, at, line_of, ranks_in, recording, report_on, rules_and_cases

from ddprepro.probe.protocol import FileSaved


def assert_reports_file(finding, file, source):
    assert (finding.rule, finding.location, ranks_in(finding)) == ("same_file_written", line_of(file, source), {0, 1})
    assert file in finding.message.split()


@pytest.mark.quick
@pytest.mark.parametrize(("file", "steps", "is_reported"), [("a.pt", 5, True), ("b.pt", 5, False), ("a.pt", 9, False)])
def test_the_saves_must_be_to_the_same_file_at_the_same_step(file, steps, is_reported):
    recorded = recording((0, FileSaved("a.pt", 5, at(3))), (1, FileSaved(file, steps, at(3))))
    assert bool(rules_and_cases(recorded)) == is_reported


def test_real_saves_to_shared_and_separate_files(tmp_path):
    source = (
        PRELUDE
        + """\
import io, pickle
torch.save(model.state_dict(), ["model.pt", os.path.abspath("model.pt")][rank])
pickle.dump(rank, open("state.pkl", "wb"))
for harmless in (f"rank{rank}.pt", io.BytesIO(), os.devnull):
    torch.save(data, harmless)
open("train.log", "w")
"""
    )
    first, second = report_on(tmp_path, source).findings
    assert_matches_example(first)
    assert_reports_file(first, "model.pt", source)
    assert_reports_file(second, "state.pkl", source)


def test_real_ranks_that_take_turns(tmp_path):
    source = """\
for turn in range(2):
    if turn == rank:
        torch.save({**(torch.load("merged.pt") if turn else {}), rank: 1}, "merged.pt")
        torch.save(rank, "replaced.pt")
    dist.barrier()
torch.save(rank, "raced.pt")
"""
    report = report_on(tmp_path, PRELUDE + source)
    (finding,) = report.findings
    assert_reports_file(finding, "raced.pt", PRELUDE + source)
    (advice,) = report.advice
    assert_reports_file(advice, "replaced.pt", PRELUDE + source)
    assert "--ignore same_file_written" in advice.fix
