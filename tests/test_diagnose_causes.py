"""Tests for the catalog's choice among the numbered causes of an error, and for the texts that are printed alone."""

import pickle
import re
import traceback

import pytest

from ddprepro import api
from ddprepro.catalog.selection import all_catalog_items
from ddprepro.diagnose.next_steps_text import causes_and_fixes, has_several_causes, numbered_causes

pytestmark = pytest.mark.quick

WITH_RULES = [item for item in all_catalog_items() if item.record.signature and item.record.signature.rules]
WITH_SEVERAL_CAUSES = [item for item in all_catalog_items() if has_several_causes(item)]
GLOO_SIZE_CHECK = """\
terminate called after throwing an instance of 'gloo::EnforceNotMet'
  what():  [enforce fail at gloo/transport/tcp/pair.cc:464] op.preamble.length <= op.nbytes. 48 vs 40
"""
PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:545] Read error [127.0.0.1]:6565: Connection reset by peer"


def answer(log):
    return [(match.case.id, match.confidence, match.causes) for match in api.diagnose(text=log).matches]


def raised(source_line, error, file="train.py", function="main"):
    return f'Traceback (most recent call last):\n  File "{file}", line 9, in {function}\n    {source_line}\n{error}\n'


@pytest.mark.parametrize("item", WITH_SEVERAL_CAUSES, ids=lambda item: item.id)
def test_a_numbered_cause_or_fix_does_not_refer_to_the_others(item):
    entries = re.findall(r"(?m)^\d+\. .*(?:\n +.*)*", f"{item.section('Cause')}\n{item.fix()}")
    reference = re.compile(r"(?i)\b(as|see) (above|below)\b|\b(cause|fix|item) \d|^\d+\. (the same|likewise|otherwise)")
    assert [entry for entry in entries if reference.search(entry)] == []


@pytest.mark.parametrize("call", ["dist.all_reduce(total)", "dist.broadcast(flags, 0)", "dist.barrier()"])
def test_a_size_mismatch_on_gloo_is_not_called_an_all_gather(call):
    """The message names no collective, and the other rank may already be in a later one."""
    log = GLOO_SIZE_CHECK + raised(call, PEER_GONE)
    assert answer(log) == [("collective_mismatch", "likely", []), ("collective_desync", "likely", [1, 2])]
    case = api.diagnose(text=log).matches[0].case
    printed = [case.record.title, case.section("Cause").split("\n\n")[0], case.fix().split("\n\n")[0]]
    assert "gather" not in " ".join(printed)


def test_the_assertion_of_the_nan_check_is_not_called_an_index_out_of_range():
    assertion = "c10d/NanCheck.cu:52: check: block: [3,0,0], thread: [9,0,0] Assertion `!isnan(data[0])` failed.\n"
    error = raised("loss.backward()", "torch.AcceleratorError: CUDA error: device-side assert triggered")
    assert answer(assertion + error) == [("collective_nan", "certain", [])]
    assert answer(error) == [("cuda_runtime_error", "certain", [1])]


@pytest.mark.parametrize("size", [0, 100])
def test_a_truncated_pickle_file_is_recognized_from_its_real_traceback(tmp_path, size):
    path = tmp_path / "labels.pkl"
    path.write_bytes(pickle.dumps(list(range(1000)))[:size])
    with path.open("rb") as file, pytest.raises((EOFError, pickle.UnpicklingError)) as error:
        pickle.load(file)
    assert answer("".join(traceback.format_exception(error.value))) == [("data_file_truncated", "likely", [])]


@pytest.mark.parametrize(
    ("log", "is_truncated"),
    [
        (raised("array.shape = shape", "ValueError: cannot reshape array of size 3", function="read_array"), True),
        (raised("grid = row.reshape(4, 4)", "ValueError: cannot reshape array of size 3"), False),
        (raised("obj = unpickler.load()", "    raise EOFError\nEOFError", file="joblib/numpy_pickle.py"), True),
        (raised("raise EOFError", "EOFError", file="multiprocessing/connection.py"), False),
    ],
)
def test_other_readers_of_data_files_need_their_own_frames(log, is_truncated):
    assert answer(log) == ([("data_file_truncated", "likely", [])] if is_truncated else [])


@pytest.mark.parametrize(
    ("source_line", "expected"),
    [("self.ds_opt_adam.adam_update(self.opt_id)", [("deepspeed_error", "likely", [11])]), ("loss.backward()", [])],
)
def test_a_tensor_without_a_device_is_blamed_on_deepspeed_only_inside_its_op(source_line, expected):
    assert answer(raised(source_line, "RuntimeError: tensor does not have a device")) == expected


def test_a_printed_setting_is_no_evidence_of_tensor_parallelism():
    error = "RuntimeError: shape '[1, 1, 8, 4]' is invalid for input of size 8"
    log = "tensor_parallel_size=1, tp_plan=None\n" + raised("q = q.view(1, 1, self.num_heads, 4)", error)
    assert answer(log) == [("tp_head_count", "possible", [])]


@pytest.mark.parametrize("item", WITH_RULES, ids=lambda item: item.id)
def test_a_printed_cause_or_fix_does_not_describe_the_scripts_of_the_case(item):
    causes, fixes = causes_and_fixes(item, list(range(1, len(numbered_causes(item)) + 1)), None)
    assert not re.search(r"(?i)this case's|scripts of this case|(broken|fixed\w*)\.py", " ".join(causes + fixes))


@pytest.mark.parametrize(
    ("earlier_output", "expected"),
    [("", ["checkpoint_corrupt"]), ("Saving the model to last.pt\n", ["checkpoint_race", "checkpoint_corrupt"])],
)
def test_an_incomplete_checkpoint_suggests_a_race_only_if_the_job_saves(earlier_output, expected):
    error = raised("state = torch.load(path)", "RuntimeError: PytorchStreamReader failed reading zip archive")
    assert [case for case, _, _ in answer(earlier_output + error)] == expected
