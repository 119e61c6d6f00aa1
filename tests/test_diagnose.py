"""Tests of which case diagnose reports as the root cause of a log."""

import pytest

from ddprepro.catalog.selection import all_cases
from ddprepro.diagnose import diagnose_text
from ddprepro.diagnose.next_steps_text import has_several_causes
from ddprepro.diagnose.reading.prefilter import BLOCK_CHARS, MAX_FIRST_REPEATS
from ddprepro.diagnose.signature_selftest import example_log_problems

pytestmark = pytest.mark.quick

CASES = all_cases()
HANGS = {case.id for case in CASES if any(expected.kind == "hang" for expected in case.record.expect)}
VISIBLE_IN_LOGS = [case for case in CASES if any(expected.kind != "wrong_result" for expected in case.record.expect)]


def traceback(error, source="model(inputs)", path="/home/me/train.py"):
    return (
        "Traceback (most recent call last):\n"
        f'  File "{path}", line 31, in main\n    {source}\n'
        '  File "/env/lib/python3.11/site-packages/torch/nn/modules/module.py", line 1511, in _call_impl\n'
        f"    return forward_call(*args, **kwargs)\n{error}\n"
    )


def from_rank(rank, text):
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


UNUSED = traceback(
    "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one."
)
PEER_GONE = traceback("RuntimeError: [pair.cc:534] Connection closed by peer [127.0.0.1]:4021", "loss.backward()")
TIMEOUT = traceback("RuntimeError: Timed out waiting 1800000ms for recv operation to complete", "loss.backward()")
USER_BUG = traceback("KeyError: 'labels'")
SUMMARY = traceback(
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\ntrain.py FAILED",
    "raise ChildFailedError(",
    "/env/bin/torchrun",
)


def matched_ids(text):
    return [match.case.id for match in diagnose_text(text, CASES).matches]


def note_kinds(text):
    return [note.kind for note in diagnose_text(text, CASES).notes]


@pytest.mark.parametrize("case", VISIBLE_IN_LOGS, ids=lambda case: case.id)
def test_each_failure_that_shows_in_a_log_has_a_signature_that_passes_its_examples(case):
    signature = case.record.signature
    assert signature
    assert example_log_problems(case, CASES) == []
    confidences = {confidence for rule in signature.rules for confidence in (rule.confidence, rule.unsupported)}
    if confidences - {"certain", None} or case.id in HANGS:
        assert signature.tell_apart or has_several_causes(case)


def test_copies_from_many_ranks_become_one_match():
    (match,) = diagnose_text("".join(from_rank(rank, UNUSED) for rank in (2, 0, 3)), CASES).matches
    assert (match.case.id, match.confidence) == ("unused_parameters", "certain")
    assert (match.rank, match.ranks, match.copies, match.location) == (2, [0, 2, 3], 3, "/home/me/train.py:31")
    assert [quote.line for quote in match.evidence] == [6]


def test_root_cause_comes_first_even_if_secondary_errors_were_printed_first():
    diagnosis = diagnose_text(from_rank(0, PEER_GONE) + from_rank(2, TIMEOUT) + from_rank(1, UNUSED) + SUMMARY, CASES)
    assert [(match.case.id, match.rank) for match in diagnosis.matches] == [("unused_parameters", 1)]
    assert [note.kind for note in diagnosis.notes] == ["after_effect"] * 3


def test_interleaved_ranks_keep_their_own_frames():
    ours, theirs = from_rank(1, UNUSED), from_rank(0, USER_BUG.replace("train.py", "other.py"))
    text = "".join(a + b for a, b in zip(ours.splitlines(True), theirs.splitlines(True), strict=True))
    assert diagnose_text(text, CASES).matches[0].location == "/home/me/train.py:31"


def test_rank_is_read_from_the_report_of_mp_spawn():
    text = f"ProcessRaisedException: \n\n-- Process 3 terminated with the following error:\n{UNUSED}"
    diagnosis = diagnose_text(text, CASES)
    assert (diagnosis.matches[0].rank, diagnosis.notes) == (3, [])


def test_a_timeout_gives_every_hang_as_a_candidate():
    diagnosis = diagnose_text(TIMEOUT + SUMMARY, CASES)
    assert {(match.case.id, match.confidence) for match in diagnosis.matches} == {(id, "possible") for id in HANGS}
    assert diagnosis.notes[0].kind == "timeout"
    assert "slow" in diagnosis.notes[0].text


def test_timeout_after_an_unmatched_traceback_is_a_secondary_error():
    diagnosis = diagnose_text(from_rank(1, USER_BUG) + from_rank(0, TIMEOUT), CASES)
    assert diagnosis.matches == []
    assert (diagnosis.notes[0].kind, diagnosis.notes[0].rank) == ("unknown_error", 1)
    assert "labels" in diagnosis.notes[0].quote.text


def test_unmatched_error_without_a_traceback_before_a_match_may_be_the_root_cause():
    diagnosis = diagnose_text("KeyError: 'labels'\n" + UNUSED, CASES)
    assert diagnosis.matches[0].case.id == "unused_parameters"
    assert (diagnosis.notes[0].kind, diagnosis.notes[0].quote.line) == ("unknown_error", 1)
    assert "root cause" in diagnosis.notes[0].text
    assert "root cause" not in diagnose_text(UNUSED + USER_BUG, CASES).notes[0].text


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (SUMMARY, "launcher_summary"),
        (PEER_GONE, "peer_gone"),
        ("ProcessExitedException: process 0 terminated with exit code 1", "spawn_summary"),
        ("EOFError: Ran out of input", "no_input"),
        ("RuntimeError: Caught ValueError in replica 1 on device 1.", "wrapped_error"),
        (
            "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 9 params, while rank 0 has"
            " inconsistent 0 params.",
            "failed_first_collective",
        ),
    ],
)
def test_secondary_error_alone_gives_a_note_and_no_match(text, kind):
    assert (matched_ids(text), note_kinds(text)) == ([], [kind])


@pytest.mark.parametrize(
    "source",
    [
        '    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with "',
        '    205     raise RuntimeError(\n    206         "Cannot re-initialize CUDA in forked subprocess. To use "',
        '\u2502   206 \u2502   \u2502   "Cannot re-initialize CUDA in forked subprocess. To use "   \u2502',
        '    if "Cannot re-initialize CUDA in forked subprocess" in str(error):',
        '    hint = "Cannot re-initialize CUDA in forked subprocess"',
        "    118 assert not forked, \\    119        'Cannot re-initialize CUDA in forked subprocess'    120 run()",
        "     12     # avoids Cannot re-initialize CUDA in forked subprocess",
    ],
)
def test_message_in_a_line_of_source_code_does_not_match(source):
    assert matched_ids(f"{source}\nAssertionError: no labels") == []


def test_a_message_is_found_after_the_source_line_that_raised_it():
    text = traceback("RuntimeError: context has already been set", "raise RuntimeError('context has already been set')")
    assert [quote.line for quote in diagnose_text(text, CASES).matches[0].evidence] == [6]


def test_unclosed_bracket_in_a_warning_hides_no_later_message():
    text = "  warnings.warn(\nCan't find a tokenizer\ntrain.py: error: unrecognized arguments: --local-rank=0"
    assert matched_ids(text) == ["local_rank_argument"]


def test_ruled_out_by_applies_only_to_its_own_traceback():
    error = "TypeError: cannot pickle '_thread.lock' object"
    copied = traceback(error).replace("in _call_impl", "in deepcopy")
    sent = traceback(error, "ForkingPickler(file, protocol).dump(obj)")
    assert matched_ids(copied) == []
    assert matched_ids(copied + sent) == matched_ids(sent + copied) == ["summary_writer"]


def test_message_without_frames_has_lower_confidence():
    error = "TypeError: cannot pickle '_thread.lock' object"
    texts = [traceback(error, "ForkingPickler(file, protocol).dump(obj)"), error]
    assert [diagnose_text(text, CASES).matches[0].confidence for text in texts] == ["likely", "possible"]


def test_truncated_traceback_gives_a_guess_from_its_last_frame():
    cut = UNUSED.partition("return forward_call")[0] + "if self.reducer._rebuild_buckets():"
    assert [(match.case.id, match.confidence) for match in diagnose_text(cut, CASES).matches] == [
        ("unused_parameters", "possible")
    ]
    assert note_kinds(cut) == ["cut_traceback"]
    assert matched_ids(f"{cut}\nRuntimeError: no labels") == []


def test_warning_is_not_a_truncated_traceback():
    assert (
        note_kinds("/env/torch/utils/data/dataloader.py:478: UserWarning: many workers\n  warnings.warn(\ndone") == []
    )


def test_prefix_on_both_sides_is_found_in_a_very_long_list_of_keys():
    keys = ", ".join(f'"module.layers.{number}.weight"' for number in range(10_000))
    text = f'Missing key(s) in state_dict: {keys}. \n\tUnexpected key(s) in state_dict: "module.head.weight".'
    assert all(match.confidence == "possible" for match in diagnose_text(text, CASES).matches)


def test_a_failure_in_the_middle_of_a_long_log_has_its_line_number():
    noise = "step 1 loss 0.5\n" * 50_000
    (match,) = diagnose_text(noise + UNUSED + noise, CASES).matches
    assert (match.evidence[0].line, match.copies) == (50_006, 1)


def test_endless_repeats_of_a_similar_message_do_not_hide_a_later_failure():
    noise = "".join(f"step {step} loss 0.5\n" for step in range(BLOCK_CHARS // 16))
    harmless = "Traceback (most recent call last):\n  in server_bind\nOSError: [Errno 98] Address already in use\n"
    real = traceback("RuntimeError: Address already in use", "return TCPStore(")
    diagnosis = diagnose_text((harmless + noise) * 3 * MAX_FIRST_REPEATS + real + "closing files\n" * 9000, CASES)
    assert [match.case.id for match in diagnosis.matches] == ["port_in_use"]
    assert diagnosis.notes[-1].kind == "skipped_repeats"
