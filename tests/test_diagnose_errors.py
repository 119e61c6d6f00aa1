"""Tests that diagnose finds the real error in a log, whether or not a signature matches it."""

# Log lines are easier to read when they are not wrapped.
# ruff: noqa: E501

import subprocess
import sys

import pytest
from test_diagnose import CASES, PEER_GONE, SUMMARY, UNUSED, USER_BUG, from_rank, matched_ids, note_kinds, traceback

from ddprepro.diagnose import diagnose_text

pytestmark = pytest.mark.quick

FAILED = "ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: 1) local_rank: 2 (pid: 7) of binary: python\n"
DESTRUCTOR = "Exception ignored in: <function Writer.__del__ at 0x7f31>\n" + traceback(
    "AttributeError: 'Writer' object has no attribute 'file'", path="writer.py"
)
NOISE = "step 1 loss 0.5\n" * 20_000


def unmatched_error(text):
    diagnosis = diagnose_text(text, CASES)
    assert (diagnosis.matches, diagnosis.notes[0].kind) == ([], "unknown_error")
    return diagnosis.notes[0]


@pytest.mark.parametrize(
    "error",
    [
        "AssertionError",
        "NotImplementedError",
        "StopIteration",
        "_queue.Empty",
        "socket.timeout: timed out",
        "struct.error: unpack requires a buffer of 8 bytes",
        "subprocess.TimeoutExpired: Command 'ls' timed out after 5 seconds",
        "subprocess.CalledProcessError: Command '['ffmpeg']' returned non-zero exit status 1.",
    ],
)
@pytest.mark.parametrize("after", ["", FAILED, SUMMARY, PEER_GONE, DESTRUCTOR])
def test_an_exception_of_any_name_is_found_whatever_follows_it(error, after):
    note = unmatched_error(from_rank(3, traceback(error)) + after)
    assert (note.quote.text, note.rank, note.location) == (error, 3, "/home/me/train.py:31")


@pytest.mark.parametrize("after", [FAILED, FAILED.replace("ERROR:", " ERROR:"), DESTRUCTOR, f"{NOISE}{FAILED}"])
def test_an_error_without_a_traceback_is_found(after):
    assert unmatched_error(f"{NOISE}ValueError: the vocabulary is empty\n{after}").quote.line == 20_001


def test_the_launcher_names_the_rank_of_an_error_that_has_no_label():
    package, launcher = unmatched_error(traceback("AssertionError") + FAILED).facts
    assert "torch/nn/modules/module.py:1511" in package
    assert "local rank 2" in launcher


@pytest.mark.parametrize("source", ["raise KeyError", 'raise KeyError("{} is not {}".format(', "except KeyError:"])
def test_line_of_source_code_is_not_the_error_and_does_not_hide_it(source):
    text = f'Traceback (most recent call last):\n  File "a.py", line 3, in f\n    {source}\nKeyError: 4'
    assert unmatched_error(text).quote.line == 4


def test_a_cpp_exception_gives_its_type_and_its_message():
    thrown = "terminate called after throwing an instance of 'std::out_of_range'\n  what():  map::at\n"
    note = unmatched_error(thrown + FAILED.replace("exitcode: 1", "exitcode: -6"))
    assert (note.quote.text, "std::out_of_range" in note.support.text) == ("what(): map::at", True)
    (fact,) = note.facts
    assert "SIGABRT" in fact and "local rank 2" in fact.lower()


def test_error_in_a_destructor_is_shown_only_if_it_is_the_only_one():
    assert unmatched_error(DESTRUCTOR + USER_BUG).quote.text == "KeyError: 'labels'"
    assert "ignored" in unmatched_error(DESTRUCTOR).text


def test_a_known_error_in_a_destructor_does_not_hide_the_one_before_it():
    after = DESTRUCTOR.replace(
        "'Writer' object has no attribute 'file'", "'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'"
    )
    assert unmatched_error(USER_BUG + after).quote.text == "KeyError: 'labels'"
    assert matched_ids("RuntimeError: Error building extension 'cpu_adam'\n" + after) == ["deepspeed_error"]


@pytest.mark.parametrize(
    "where", ["replica 1 on device 1", "DataLoader worker process 0", "pin memory thread for device 0"]
)
def test_the_error_inside_a_wrapper_is_preferred(where):
    outer = traceback(f"KeyError: Caught KeyError in {where}.")
    note = unmatched_error(f"{outer}Original {traceback('KeyError: 7', path='data.py')}")
    assert (note.quote.text, note.location) == ("KeyError: 7", "data.py:31")


def test_both_ends_of_an_exception_chain_are_shown():
    chained = f"{USER_BUG}\nDuring handling of the above exception, another exception occurred:\n\n"
    note = unmatched_error(chained + traceback("ValueError: no such column"))
    assert (note.quote.text, note.support.text) == ("KeyError: 'labels'", "ValueError: no such column")


def test_truncated_exception_of_an_old_launcher_is_its_summary():
    error = "subprocess.CalledProcessError: Command '['python', '-u', 'main.py', '--lo"
    assert note_kinds(traceback(error, path="/env/site-packages/torch/distributed/launch.py")) == ["launcher_summary"]


@pytest.mark.parametrize(
    "text",
    [
        "main.py: error: argument --lr: invalid float value: 'x'",
        "srun: error: eio_handle_mainloop: Abandoning IO 60 secs after job shutdown",
        "2025-01-01 10:00:00 ERROR the shard list is empty",
        "Fatal Python error: init_sys_streams: can't initialize sys standard streams",
        "node1:7:7 [0] init.cc:99 NCCL WARN Attribute rank of node gpu not found",
        "Process finished with exit code 3",
        "[INFO] Return code: -1",
        "trainer exited with status 3",
        "exit code: 2",
        "[error] 10.0.0.7 is unreachable",
        "error: 3.5 GB could not be reserved",
        "10:00:00 [Error] [scene.plugin] no renderer for GPU 1",
        "[2025-01-01 10:00:00.120] [loader] [critical] the index is unreadable",
        "node1:7:9 [2] NCCL INFO init.cc:1303 -> 2",
        'Traceback (most recent call last):\n  File "/opt/conda/bin/tor',
        "frame #3: <unknown function> + 0x5aee23a (0x733a96c4323a in libtorch_cpu.so)",
    ],
)
def test_every_type_of_error_line_is_quoted(text):
    assert diagnose_text(text, CASES).notes[0].quote


def test_a_healthy_log_gets_no_note():
    text = "word error rate 0.31\nErrorRate: 0.2\nerror_if_nonfinite=False\nKilled 3 enemies\nProcess finished with exit code 0"
    diagnosis = diagnose_text(text, CASES)
    assert (diagnosis.matches, diagnosis.notes) == ([], [])


def interleaved(texts):
    lines = [from_rank(rank, text).splitlines(True) for rank, text in enumerate(texts)]
    return "".join(line for row in zip(*lines, strict=True) for line in row)


def test_same_error_on_1024_interleaved_ranks_keeps_every_rank_and_the_user_frame():
    (match,) = diagnose_text(
        interleaved([UNUSED.replace("new one.", "new one." + " Advice." * 100)] * 1024), CASES
    ).matches
    assert (match.case.id, match.location) == ("unused_parameters", "/home/me/train.py:31")
    assert match.ranks == list(range(1024))


def test_one_rank_among_1024_keeps_its_own_frame():
    failing = USER_BUG.replace("train.py", "loss.py")
    note = unmatched_error(interleaved([failing if rank == 700 else PEER_GONE for rank in range(1024)]))
    assert (note.rank, note.location, note.quote.line) == (700, "/home/me/loss.py:31", 5 * 1024 + 701)


KEYS = 'RuntimeError: Error(s) in loading state_dict for DataParallel:\n\tMissing key(s) in state_dict: "module.a.weight".\n'


@pytest.mark.parametrize(
    ("text", "case"),
    [
        (
            traceback("AttributeError: 'module' object has no attribute '__spec__'", "main_module.__spec__"),
            "notebook_spec",
        ),
        ("AttributeError: module '__mp_main__' has no attribute '__spec__'", "notebook_spec"),
        ("AttributeError: Can't get attribute 'work' on <module '__mp_main__' from 'a.py'>", "notebook_function"),
        (
            "RuntimeError: params[1] appears not to match strides of the same param in process 0.",
            "param_shape_mismatch",
        ),
        ("RuntimeError: Cannot re-initialize CUDA in forked subproc", "cuda_fork"),
        ("RuntimeError: Cannot re-initialize CUDA in forked subproc...", "cuda_fork"),
        ("RuntimeError: Expected all tensors to be on the same", "device_mismatch"),
        (f'{KEYS}\tUnexpected key(s) in state_dict: "a.weight".', "module_prefix_checkpoint"),
        (f'{KEYS}\tUnexpected key(s) in state_dict: "model.a.weight".', "module_prefix_checkpoint"),
        (f'{KEYS}\tUnexpected key(s) in state_dict: "state_dict".', "checkpoint_mismatch"),
        (f'{KEYS}\tUnexpected key(s) in state_dict: "model".', "checkpoint_mismatch"),
        (f'{KEYS}\tUnexpected key(s) in state_dict: "epoch", "arch", "state_dict".', "checkpoint_mismatch"),
    ],
)
def test_less_common_wordings_match(text, case):
    assert matched_ids(text) == [case]


STEPS = "".join(f"step {step} loss 0.5\n" for step in range(5))


@pytest.mark.parametrize(
    "after",
    [
        "[rank0]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(",
        "[rank0]: RuntimeError: Connection reset by peer",
        "[rank0]:[W101 10:00:00.1 socket.cpp:7] [c10d] The IPv6 network addresses of (n1, 80) cannot be retrieved",
        "free(): invalid pointer",
    ],
)
def test_next_line_from_another_writer_is_not_part_of_the_error(after):
    assert unmatched_error(from_rank(1, USER_BUG) + after).quote.text == "KeyError: 'labels'"


@pytest.mark.parametrize(
    "harmless",
    [
        "--- Logging error ---\n" + traceback("TypeError: not all arguments converted"),
        traceback("OSError: [Errno 16] Device or resource busy: '.nfs01'").replace("in main", "in _run_finalizers"),
        "conv.py:4: UserWarning: Plan failed with a cudnnException: a descriptor failed\n",
        "MeanSquaredError: 0.012\n",
        f"retrying after ConnectionError: no route\n{STEPS}",
        f"skipping this batch: CUDA out of memory. Tried to allocate 2.00 GiB\n{STEPS}",
    ],
)
def test_survived_error_hides_neither_a_later_error_nor_a_signal(harmless):
    assert unmatched_error(harmless + USER_BUG).quote.text == "KeyError: 'labels'"
    assert matched_ids(harmless + FAILED.replace("exitcode: 1", "exitcode: -9")) == ["host_oom_kill"]
    assert all(match.confidence == "possible" for match in diagnose_text(harmless, CASES).matches)


def test_steps_flushed_after_a_traceback_do_not_lower_its_confidence():
    assert diagnose_text(UNUSED + STEPS, CASES).matches[0].confidence == "certain"


def test_the_last_error_of_the_rank_that_failed_is_shown_too():
    notes = diagnose_text(from_rank(0, traceback("OSError: no font")) + from_rank(2, USER_BUG) + FAILED, CASES).notes
    assert [(note.rank, note.quote.text) for note in notes[:2]] == [(0, "OSError: no font"), (2, "KeyError: 'labels'")]


def test_an_error_in_the_handler_of_a_known_one_is_shown():
    handled = traceback("AttributeError: 'Net' object has no attribute 'module'")
    text = f"{handled}During handling of the above exception, another exception occurred:\n{USER_BUG}"
    assert diagnose_text(text, CASES).notes[0].quote.text == "KeyError: 'labels'"


def test_lost_http_connection_is_not_a_lost_peer():
    text = traceback(
        "ConnectionResetError: [Errno 104] Connection reset by peer", path="/env/site-packages/urllib3/a.py"
    )
    assert unmatched_error(text).facts


@pytest.mark.parametrize(
    ("text", "case"),
    [
        ("RuntimeError: Cannot re-intialize CUDA in forked subprocess", "cuda_fork"),
        ("RuntimeError: expected all tensors to be on the same Device", "device_mismatch"),
    ],
)
def test_a_retyped_message_is_possible(text, case):
    assert [(match.case.id, match.confidence) for match in diagnose_text(text, CASES).matches] == [(case, "possible")]
    assert matched_ids(traceback(text)) == []


def test_a_message_is_not_found_in_the_end_of_another_word():
    assert matched_ids("sh: 1: mpirun: not found") != ["slurm_request_refused"]
    assert matched_ids("bash: torchrun: command not found") == ["launch_command_error"]


@pytest.mark.parametrize(
    "text",
    [
        "node1:7:9 [2] NCCL INFO misc/socket.cc:47 -> 3",
        "columns: [error, loss]",
        "[INFO] Return code: 0",
        "epoch 1 [loss] 0.52 [error] 0.031",
        "val error: 3.1e-02 loss: 0.4",
        "Test Error: 12.5%, loss 0.3",
    ],
)
def test_healthy_line_that_looks_like_an_error_is_ignored(text):
    assert (matched_ids(text), note_kinds(text)) == ([], [])


@pytest.mark.parametrize(
    ("line", "case"), [("Bus error (core dumped)", "sigbus_exit"), ("[INFO] Return code: -9", "host_oom_kill")]
)
def test_unclosed_bracket_in_a_warning_hides_no_later_signal(line, case):
    warning = "loader.py:9: UserWarning: 2 shards are empty\n  warnings.warn('%d shards '\n"
    assert matched_ids(f"{warning}{line}\n") == [case]


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("in_thread", [False, True])
def test_crash_location_is_the_innermost_frame_of_the_crashed_thread(tmp_path, in_thread, copies):
    call = "threading.Thread(target=load).start(); time.sleep(60)" if in_thread else "load()"
    (tmp_path / "train.py").write_text(f"import ctypes, threading, time\ndef load():\n    ctypes.string_at(0)\n{call}")
    crash = subprocess.run([sys.executable, "-Xfaulthandler", "train.py"], cwd=tmp_path, capture_output=True, text=True)
    (match,) = diagnose_text(crash.stderr * copies, CASES).matches
    assert (match.case.id, match.location) == ("sigsegv_exit", f"{tmp_path}/train.py:3")
