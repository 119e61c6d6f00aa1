import pytest
from rule_tools import PRELUDE, assert_matches_example, at, line_of, recording, report_on, rules_and_cases

from ddprepro.probe.protocol import FileSaved


@pytest.mark.quick
@pytest.mark.parametrize(("file", "steps", "is_found"), [("a.pt", 5, True), ("b.pt", 5, False), ("a.pt", 9, False)])
def test_it_needs_one_file_at_one_step(file, steps, is_found):
    assert (
        bool(rules_and_cases(recording((0, FileSaved("a.pt", 5, at(3))), (1, FileSaved(file, steps, at(3))))))
        == is_found
    )


def test_real_saves(tmp_path):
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
    assert (second.message, second.location) == ("ranks 0-1 each save to state.pkl", line_of("state.pkl", source))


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
    assert [finding.message for finding in report.findings] == ["ranks 0-1 each save to raced.pt"]
    (advice,) = report.advice
    assert (advice.message, "--ignore same_file_written" in advice.fix) == ("ranks 0-1 each save to replaced.pt", True)
