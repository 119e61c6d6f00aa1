"""Tests that a log gets the same diagnosis after it is wrapped, prefixed, encoded or mangled in other ways."""

import functools
from itertools import chain
from random import Random

import diagnose_manglings as mangle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddprepro.catalog.selection import all_cases
from ddprepro.cli.screens.diagnosis import diagnosis_lines
from ddprepro.diagnose import diagnose_sources, diagnose_text
from ddprepro.diagnose.reading.open_logs import open_sources
from ddprepro.diagnose.reading.prefilter import BLOCK_CHARS
from ddprepro.errors import UsageError
from ddprepro.text import printable

CASES = all_cases()
SIGNATURES = [case.record.signature for case in CASES if case.record.signature]
FAILURES = [log for signature in SIGNATURES for log in signature.must_match]
EXAMPLE_LOGS = FAILURES + [log for signature in SIGNATURES for log in signature.must_not_match]
# Logs with numbered source lines are left out. Only the layout shows that such a line is not a printed message.
# So are warnings, which name a case only if they are pasted alone or the job has failed.
ERROR_LOGS = [log for log in EXAMPLE_LOGS if not log.startswith("[W")]
MANGLEABLE_LOGS = [log for log in ERROR_LOGS if "-->" not in log and "KeyboardInterrupt" not in log]
FILLERS = [f"{mangle.NOISE[0]}\n", f"{mangle.NOISE[0]} ", "."]
each_mangling = pytest.mark.parametrize("mangling", list(chain(*mangle.STAGES)), ids=lambda m: m.__name__)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def answer(diagnosis):
    return [(match.case.id, match.confidence) for match in diagnosis.matches]


@functools.cache
def answer_to(text):
    return answer(diagnose_text(text, CASES))


@each_mangling
def test_one_mangling_changes_no_answer(mangling):
    random = Random(0)
    changed = [text for log in MANGLEABLE_LOGS if answer_to(text := mangling(log, random)) != answer_to(log)]
    assert changed == []


@seeded
@given(
    st.sampled_from(MANGLEABLE_LOGS),
    st.tuples(*(st.sampled_from([mangle.unchanged, *stage]) for stage in mangle.STAGES)),
    st.integers(0, 2**32),
)
def test_stacked_manglings_change_no_answer(log, manglings, seed):
    text, random = log, Random(seed)
    for mangling in manglings:
        text = mangling(text, random)
    assert answer_to(text) == answer_to(log), text


@seeded
@given(st.sampled_from(MANGLEABLE_LOGS), st.permutations([mangle.prefixed, mangle.hard_wrapped]), st.integers(0, 2**32))
def test_wraps_inside_or_outside_prefixes_change_no_answer(log, manglings, seed):
    random = Random(seed)
    text = manglings[1](manglings[0](log, random), random)
    assert answer_to(text) == answer_to(log), text


@pytest.mark.quick
def test_padding_between_two_prefixes_is_not_a_line_from_another_writer():
    lines = ["ncclSystemError: System call failed.", "Last error:", "socketStartConnect: Connect to a<1> failed"]
    log = "".join(f"[E1128 21:12:49 ProcessGroupNCCL.cpp:20] E   [1,2]<stdout>:{line}\n" for line in lines)
    assert answer_to(log) == [("nccl_network", "likely")]


@settings(seeded, max_examples=25)
@given(st.sampled_from(ERROR_LOGS), st.integers(-400, 100), st.sampled_from(FILLERS))
def test_a_failure_on_the_edge_of_a_block_keeps_its_answer(log, shift, filler):
    before = (filler * BLOCK_CHARS)[: 2 * BLOCK_CHARS + shift]
    after = before.replace("\n", " ")  # many more lines would show that the job survived the error
    assert answer_to(f"{before}\n{log}\n{after}") == answer_to(f"{filler}\n{log}\n{after[:80]}")


@pytest.mark.parametrize("encode", mangle.ENCODINGS.values(), ids=list(mangle.ENCODINGS))
@pytest.mark.quick
def test_the_encoding_changes_no_answer(encode, tmp_path):
    path = tmp_path / "log"
    for log in Random(0).sample(FAILURES, 12):
        path.write_bytes(encode(log))
        assert answer(diagnose_sources(open_sources([str(path)]), CASES)) == answer_to(log)


@each_mangling
@pytest.mark.quick
def test_user_frame_survives_each_mangling(mangling):
    log = next(log for log in FAILURES if "Attempted to send CUDA tensor" in log)
    assert diagnose_text(mangling(log, Random(0)), CASES).matches[0].location == "train.py:42"


MAGIC = [b"", b"\x1f\x8b", b"\x1f\x8b\x08\0\0\0\0\0\0\0", b"\xff\xfe", b'{"cells":', b'{"cells":[{"outputs":[']
PIECES = [
    *(line.encode() for log in FAILURES for line in log.splitlines()),
    *(prefix.encode() for prefix in mangle.PREFIXES),
    *(b"\n", b"\r", b"\0", b"\x1b[", b"\x1b]0;title\x07", b"\\n  File ", b"Error", b": ", b"\\ud800", b"\xe2\x80\xae"),
]


@seeded
@given(st.sampled_from(MAGIC), st.lists(st.binary(max_size=40) | st.sampled_from(PIECES), max_size=30))
def test_arbitrary_bytes_give_printable_lines_or_a_usage_error(tmp_path_factory, magic, pieces):
    path = tmp_path_factory.getbasetemp() / "arbitrary.log"
    path.write_bytes(magic + b"".join(pieces))
    try:
        diagnosis = diagnose_sources(open_sources([str(path)]), CASES)
    except UsageError as error:
        assert str(path) in str(error)
    else:
        lines = [text for text, _ in diagnosis_lines(diagnosis)]
        assert lines and lines == [printable(text) for text in lines]
