"""Tests that diagnose reads a whole log in order: its launches, how the last one ended, and the errors it survived."""

# Log lines are easier to read when they are not wrapped.
# ruff: noqa: E501

import json
import os
import signal
import subprocess
import sys

import pytest
from builders import started, wait_until
from test_diagnose import CASES, HANGS, PEER_GONE, SUMMARY, TIMEOUT, UNUSED, USER_BUG, from_rank, matched_ids, traceback
from test_diagnose_facts import failed, watchdog

from ddprepro import api
from ddprepro.cli.screens.diagnosis import diagnosis_lines
from ddprepro.diagnose import diagnose_text
from ddprepro.diagnose.reading.prefilter import BLOCK_CHARS, MAX_FIRST_REPEATS

quick = pytest.mark.quick

OMP = (
    "W0101 10:00:00.1 40 run.py:792] Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"
)
DEEPSPEED = "[INFO] [runner.py:607:main] cmd = python -u -m deepspeed.launcher.launch tune.py\n"
GREETING = "Reading the corpus from /data/books, 12 shards\n"
PORT = traceback("RuntimeError: The server socket has failed to listen on any local network address. EADDRINUSE, address already in use", "return TCPStore(")  # fmt: skip
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
INTERRUPT = traceback("KeyboardInterrupt", "dist.barrier()", "wait.py").replace("nn/modules/module.py", "distributed/distributed_c10d.py").replace("_call_impl", "barrier")  # fmt: skip


def steps(count, first=0):
    return "".join(f"step {step}: loss {3 / (step + 1):.4f}\n" for step in range(first, first + count))


def caught(error):
    return traceback(error, path="rewards.py").replace("in main", "in grade")


def diagnosed(text):
    return diagnose_text(text, CASES)


def screen(text):
    return " ".join(" ".join(line for line, _ in diagnosis_lines(diagnosed(text))).split())


def assert_healthy(text, ending):
    diagnosis = diagnosed(text)
    assert (diagnosis.ending, diagnosis.matches) == (ending, [])
    assert {note.kind for note in diagnosis.notes} <= {
        "survived_error",
        "launches",
        "earlier_launch",
        "skipped_repeats",
    }
    assert "shows no failure" in screen(text)[:60]


@quick
@pytest.mark.parametrize("start", [OMP, DEEPSPEED, "nohup: ignoring input\n", GREETING])
@pytest.mark.parametrize("training", ["", steps(4)])
def test_the_last_launch_is_diagnosed_and_the_earlier_one_gets_a_line(start, training):
    first = start + PORT + failed(1)
    diagnosis = diagnosed(first + start + training + failed(-9))
    assert [match.case.id for match in diagnosis.matches] == ["host_oom_kill"]
    assert (diagnosis.ending, diagnosis.runs) == ("failed", 2)
    launches, earlier = (note.text for note in diagnosis.notes if "launch" in note.kind)
    assert f"line {first.count(chr(10)) + 1}" in launches
    assert "port_in_use" in earlier and "line 7" in earlier


@quick
@pytest.mark.parametrize(("end", "ending"), [("", "unknown"), ("Training complete\n", "finished")])
@pytest.mark.parametrize("stop", [UNUSED + failed(1), INTERRUPT, "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T10:00:00 DUE TO PREEMPTION ***\n"])  # fmt: skip
@pytest.mark.parametrize("start", [OMP, GREETING])
def test_a_healthy_last_launch_is_not_blamed_for_an_earlier_one(start, stop, end, ending):
    text = start + steps(3) + stop + start + steps(3, first=3) + end
    assert_healthy(text, ending)
    assert diagnosed(text).runs == 2


@quick
def test_a_launch_without_any_marker_is_known_by_its_steps_and_its_own_ending():
    diagnosis = diagnosed(UNUSED + failed(1) + steps(3) + USER_BUG + failed(1))
    assert (diagnosis.runs, diagnosis.matches, diagnosis.notes[0].quote.text) == (2, [], "KeyError: 'labels'")


@quick
def test_tracebacks_from_many_places_in_a_file_of_standard_error_are_separate_launches():
    errors = [UNUSED, traceback("NameError: x", path="a.py"), traceback("KeyError: 3", path="b.py")]
    diagnosis = diagnosed("".join(errors))
    assert (diagnosis.runs, diagnosis.matches, diagnosis.notes[0].quote.text) == (3, [], "KeyError: 3")
    assert diagnosed("".join(errors) + failed(1)).runs == 1
    assert diagnosed("".join(from_rank(rank, error) for rank, error in enumerate(errors))).runs == 1


@quick
@pytest.mark.parametrize(
    "text",
    [
        OMP + "loading the tokenizer\n" + OMP + steps(3) + UNUSED + failed(1),
        GREETING + UNUSED + GREETING + steps(3) + PEER_GONE,
        GREETING + UNUSED + GREETING + failed(1),
        UNUSED + failed(1) + steps(200),
        "| distributed init (rank 0)\n" + UNUSED + OMP + failed(1),
        UNUSED
        + DEEPSPEED
        + steps(3)
        + "[ERROR] [launch.py:325:sigkill_handler] ['python'] exits with return code = 1\n",
        UNUSED + "****\nSetting OMP_NUM_THREADS environment variable for each process to be 1 in default\n****\n",
        steps(3) + from_rank(1, UNUSED) + steps(100, first=3) + from_rank(0, PEER_GONE),
    ],
    ids=[
        "two nodes",
        "buffered output",
        "slow rank",
        "stdout after stderr",
        "banner before the report",
        "banner in stdout",
        "buffered banner",
        "steps from a peer",
    ],
)
def test_late_output_is_neither_a_new_launch_nor_proof_that_the_job_survived(text):
    diagnosis = diagnosed(text)
    assert (diagnosis.runs, diagnosis.ending, diagnosis.matches[0].case.id) == (1, "failed", "unused_parameters")


@quick
def test_steps_between_a_time_limit_and_the_kill_do_not_cancel_it():
    limit = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***\n"
    (match,) = diagnosed(steps(3) + limit + steps(40, first=3)).matches
    assert (match.case.id, match.confidence, match.causes) == ("job_signalled", "certain", [2])


def test_every_launch_of_a_long_file_is_counted_and_the_last_is_read():
    launch = OMP + steps(BLOCK_CHARS // 20)
    count = 3 * MAX_FIRST_REPEATS
    diagnosis = diagnosed((launch + UNUSED + failed(1)) * count + launch + USER_BUG + failed(1))
    assert (diagnosis.runs, diagnosis.matches, diagnosis.notes[0].quote.text) == (count + 1, [], "KeyError: 'labels'")
    assert len([note for note in diagnosis.notes if note.kind == "earlier_launch"]) < 10


@quick
def test_the_attempts_in_a_torchrun_log_folder_are_launches(tmp_path):
    for attempt, text in enumerate([UNUSED] * 10 + [USER_BUG]):
        (folder := tmp_path / f"attempt_{attempt}" / "1").mkdir(parents=True)
        (folder / "stderr.log").write_text(text)
    diagnosis = api.diagnose(tmp_path)
    assert (diagnosis.runs, diagnosis.matches, diagnosis.notes[0].quote.text) == (11, [], "KeyError: 'labels'")


NOISE = [
    caught("TypeError: 'NoneType' object is not iterable"),
    caught(OOM),
    "ERROR:grader:" + USER_BUG,
    USER_BUG + "skipping this sample\n",
    "Exception in thread Thread-3:\n" + USER_BUG.replace("in main", "in _bootstrap_inner"),
    f"{OOM}\n",
    USER_BUG.replace("in main", "in _bootstrap_inner").replace("last):\n", "last):\nException in thread Thread-2:\n"),
    "/bin/bash: line 4: module: command not found\n",
    "[W101 10:00:00.1 socket.cpp:7] [c10d] The IPv6 network addresses of (n1, 80) cannot be retrieved\n",
    "(Worker pid=7) *** SIGTERM received at time=1700000000 on cpu 3 ***\n",
]
PROGRESS = [
    steps(3),
    "".join(f"{{'loss': 1.{step}, 'epoch': 0.{step}}}\n" for step in range(3)),
    "".join(f"\r {step}%|#  | {step}/100 [00:0{step}<01:00, 1.0it/s]" for step in range(3)) + "\n",
]


@quick
@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize("progress", PROGRESS)
def test_an_error_that_the_job_survived_is_no_cause(noise, progress):
    assert_healthy(GREETING + noise + progress, "unknown")
    assert_healthy(GREETING + noise + progress + "rank 0: done\n", "finished")
    assert matched_ids(GREETING + noise + progress + failed(-9)) == ["host_oom_kill"]
    assert diagnosed(GREETING + noise + progress + traceback("IndexError: 9")).notes[0].quote.text == "IndexError: 9"


@quick
def test_one_more_copy_of_a_survived_error_counts_only_if_it_is_fatal():
    survived = caught(OOM) + steps(3)
    assert_healthy(survived + caught(OOM), "unknown")
    assert matched_ids(survived + traceback(OOM)) == ["cuda_oom"]


@quick
@pytest.mark.parametrize(
    "after",
    [
        "Job finished at Thu Jan  1 10:00:00\n",
        "wandb: Run summary:\nwandb: train/loss 0.5\nwandb: eval/loss 0.7\nwandb: epoch 3\n",
        " 3%|#  | 3/100 [00:04<01:00, 1.0it/s]\n 3%|#  | 3/100 [00:05<01:00, 1.0it/s]\n",
        "".join(f"Loading checkpoint shards: {n}/20 [00:0{n}<00:09, 1.0s/it]\n" for n in range(20)),
    ],
)
@pytest.mark.parametrize("error", [traceback(OOM), caught(OOM)])
def test_what_a_failed_job_prints_last_does_not_make_it_healthy(error, after):
    diagnosis = diagnosed(steps(3) + error + after)
    assert (diagnosis.ending, diagnosis.matches[0].case.id) == ("failed", "cuda_oom")


@quick
def test_noise_at_shutdown_is_ignored_but_an_exception_after_training_is_not():
    trained = steps(3) + "{'train_runtime': 9.1}\n"
    assert_healthy(trained + "Exception in thread Thread-1:\n" + caught("BrokenPipeError: Broken pipe"), "finished")
    assert diagnosed(trained + USER_BUG).ending == "failed"
    assert diagnosed("Training complete\n" + steps(5)).ending == "unknown"


@quick
def test_a_known_warning_in_a_job_that_has_not_failed_is_no_match():
    diagnosis = diagnosed(OMP + NOISE[8])
    assert (diagnosis.ending, diagnosis.matches, diagnosis.notes[0].kind) == ("unknown", [], "warning")


@quick
def test_an_unknown_error_comes_before_a_known_one_that_follows_it():
    diagnosis = diagnosed(from_rank(1, USER_BUG) + from_rank(0, UNUSED) + failed(1))
    assert (diagnosis.matches, diagnosis.notes[0].rank) == ([], 1)
    assert "unused_parameters" in diagnosis.notes[0].text


@quick
def test_a_copy_of_a_known_error_that_another_rank_damaged_does_not_come_first():
    assert matched_ids(traceback("RuntimeError: Expected to have finRuntime") + UNUSED) == ["unused_parameters"]


@quick
def test_an_error_that_was_only_logged_comes_after_the_one_that_ended_the_job():
    diagnosis = diagnosed(caught(OOM) + USER_BUG)
    assert (diagnosis.matches, [note.kind for note in diagnosis.notes]) == ([], ["unknown_error", "earlier_error"])
    assert "cuda_oom" in diagnosis.notes[1].text


@quick
def test_a_placeholder_does_not_reach_into_the_launchers_report():
    assert matched_ids("tune.py: error: unrecognized arguments: --fast\n" + failed(2, rank=0)) == []


@quick
@pytest.mark.parametrize(("ranks", "causes"), [([0, 1, 2], [1]), ([1, 2], [1, 2])])
@pytest.mark.parametrize(
    "before", ["", "".join(f"Loading weights: {n}/4 [00:0{n}<00:01, 1.0s/it]\n" for n in range(4))]
)
def test_timeout_in_the_first_collective_is_not_about_the_training_loop(before, ranks, causes):
    (match,) = diagnosed(before + "".join(watchdog(rank, 1, "BROADCAST") for rank in ranks) + failed(-6)).matches
    assert (match.case.id, match.causes) == ("first_collective_timeout", causes)


@quick
def test_first_collective_of_a_group_that_is_used_during_training_is_an_ordinary_timeout():
    assert set(matched_ids(steps(3) + watchdog(0, 1) + watchdog(1, 1))) == HANGS
    assert (
        set(matched_ids(steps(3) + "RuntimeError: retrieving ncclUniqueId from [0] got error: Socket Timeout")) == HANGS
    )
    assert matched_ids(watchdog(0, 1) + watchdog(1, 1, "BROADCAST")) == ["collective_desync"]


PIN_THREAD = (
    "Exception in thread Thread-2:\nTraceback (most recent call last):\n"
    '  File "/env/site-packages/torch/utils/data/_utils/pin_memory.py", line 37, in do_one_step\n    in_queue.get()\n'
    '  File "/usr/lib/python3.11/multiprocessing/connection.py", line 399, in _recv\n    raise EOFError\nEOFError\n'
)


@quick
@pytest.mark.parametrize(
    "text",
    [
        PIN_THREAD + "Detected KeyboardInterrupt, attempting graceful shutdown ...\n",
        "Received 2 death signal, shutting down workers\n" + USER_BUG + TIMEOUT,
        INTERRUPT + PEER_GONE + failed(-2),
        "[INFO] [launch.py:315:sigkill_handler] Killing subprocess 8\n[INFO] Main process received SIGINT, exiting\n",
    ],
)
def test_ctrl_c_is_no_cause_and_neither_are_the_errors_that_it_causes(text):
    diagnosis = diagnosed(steps(3) + text)
    assert (diagnosis.ending, diagnosis.matches, diagnosis.notes[0].kind) == ("failed", [], "interrupted")


@quick
def test_a_failure_before_ctrl_c_comes_first():
    assert set(matched_ids(TIMEOUT + INTERRUPT)) == HANGS
    assert diagnosed(caught("KeyError: 2") + INTERRUPT).notes[0].quote.text == "KeyError: 2"
    assert diagnosed("    except KeyboardInterrupt:\n" + steps(1)).ending == "unknown"


@quick
def test_an_error_that_is_shown_is_not_said_to_be_elsewhere():
    report = "[ERROR] [launch.py:325:sigkill_handler] ['python', 'tune.py'] exits with return code = 2\n"
    answer = screen("tune.py: error: argument --size: invalid int value: 'x'\n" + report)
    assert "invalid int value" in answer and "not in this log" not in answer and "torchrun" not in answer
    assert "not in this log" in screen(report) and "torchrun" not in screen(report)
    assert "--log-dir" in screen(
        "ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: 1) local_rank: 0"
    )


@quick
@pytest.mark.parametrize(
    ("outer", "header"),
    [
        ("EOFError: Caught EOFError in DataLoader worker process 1.", "Original Traceback (most recent call last):"),
        (
            "CheckpointException: CheckpointException ranks:dict_keys([2])",
            "Traceback (most recent call last): (RANK 2)",
        ),
    ],
)
def test_a_wrapper_asks_for_the_rest_only_if_the_inner_error_is_missing(outer, header):
    cut = f"{traceback(outer)}{header}\n"
    assert "rest of the log" in screen(cut)
    whole = screen(
        f'{cut}  File "index.py", line 8, in read\n    return pickle.load(file)\nEOFError: Ran out of input\n'
    )
    assert "index.py:8" in whole and "rest of the log" not in whole and "parent" not in whole


JOB = """
import os, sys, time, traceback
import torch.distributed as dist

def risky():
    try:
        {}["reward"]
    except KeyError:
        traceback.print_exc()

dist.init_process_group("gloo")
rank, mode = dist.get_rank(), sys.argv[1]
for step in range(6):
    if step == 1:
        risky()
    if step == 4 and rank == 1 and mode == "fail":
        raise LookupError("the shard is missing")
    if step == 4 and rank == 1 and mode == "hang":
        print("rank 1 sleeps")
        time.sleep(600)
    dist.barrier()
    print(f"step {step} loss {1 / (step + 1):.3f}")
time.sleep(0.1)
dist.destroy_process_group()
print("Training finished")
"""


def test_real_launches_that_are_appended_to_one_file(ddprepro, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    log = tmp_path / "nohup.out"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "job.py"]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}

    def launch(mode):
        with log.open("a") as output:
            options = {"stdout": output, "stderr": subprocess.STDOUT, "cwd": tmp_path, "env": environment}
            with started([*command, mode], **options) as job:
                if mode == "hang":
                    wait_until(lambda: "rank 1 sleeps" in log.read_text())
                    job.send_signal(signal.SIGINT)
                job.wait()
        report = json.loads(ddprepro("diagnose", log, "--json", "-").stdout)
        return report["runs"], report["ending"], report["matches"], report["notes"][0]

    *verdict, note = launch("fail")
    assert (*verdict, note["rank"], "shard is missing" in note["evidence"][0]["text"]) == (1, "failed", [], 1, True)
    *verdict, note = launch("hang")
    assert (*verdict, note["kind"]) == (2, "failed", [], "interrupted")
    assert any("Rank 1 was running" in fact and "job.py:20" in fact for fact in note["facts"])
    *verdict, note = launch("finish")
    assert (*verdict, note["kind"]) == (3, "finished", [], "survived_error")


@quick
def test_a_restart_of_torchrun_is_a_launch_but_a_second_node_is_not():
    attempts = from_rank(1, UNUSED) + failed(1) + from_rank(1, USER_BUG) + failed(1)
    restarted = diagnosed(attempts + SUMMARY)
    assert (restarted.runs, restarted.notes[0].quote.text) == (2, "KeyError: 'labels'")
    assert diagnosed(attempts + SUMMARY + SUMMARY).runs == 1


@quick
def test_a_caught_error_does_not_explain_a_kill():
    diagnosis = diagnosed(caught("KeyError: 2") + failed(-9))
    assert (diagnosis.matches[0].case.id, diagnosis.notes[0].kind) == ("host_oom_kill", "earlier_error")


@quick
def test_a_job_that_was_stopped_while_it_trained_had_survived_its_earlier_error():
    limit = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***\n"
    assert matched_ids(USER_BUG + steps(5) + limit) == ["job_signalled"]
    assert matched_ids(steps(5) + USER_BUG + limit) == []


@quick
def test_standard_output_shows_that_the_job_survived_the_errors_in_standard_error(tmp_path):
    (tmp_path / "job.out").write_text(steps(3) + "Finished training\n")
    for error, ending in ((caught("KeyError: 2"), "finished"), (USER_BUG, "failed")):
        (tmp_path / "job.err").write_text(error)
        assert api.diagnose(tmp_path).ending == ending


@quick
@pytest.mark.parametrize(
    "line",
    [
        "Finished training epoch 4",
        "Training completed: 35%",
        "The weights are uploaded when training is done",
        "[INFO] [launch.py:351:main] Process 80 exits successfully.",
    ],
)
def test_words_about_a_part_of_the_job_do_not_mean_that_it_finished(line):
    assert diagnosed(f"{steps(3)}{line}\n").ending == "unknown"


@quick
def test_the_message_of_a_rank_that_exited_by_itself_is_shown():
    notes = diagnosed(steps(3) + "the vocabulary has the wrong size\n" + from_rank(0, PEER_GONE) + failed(1)).notes
    assert (notes[0].kind, notes[1].quote.text) == ("peer_gone", "the vocabulary has the wrong size")
    assert "local rank 1" in notes[0].facts[0]
    assert "last_output" not in [note.kind for note in diagnosed(steps(3) + failed(1)).notes]


@quick
def test_a_secret_in_the_error_of_an_earlier_launch_is_masked():
    secret = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL2o"
    first = OMP + traceback(f"ValueError: the hub did not accept the credential {secret}")
    notes = str(api.diagnose(text=first + OMP + UNUSED).notes)
    assert "did not accept" in notes and secret[3:6] not in notes


@quick
def test_the_last_line_of_a_batch_script_does_not_show_that_the_job_survived():
    assert matched_ids(traceback(OOM) + steps(8) + "Job finished at noon\n") == ["cuda_oom"]
    assert diagnosed(traceback(OOM) + steps(80) + "Job finished at noon\n").ending == "unknown"


@quick
@pytest.mark.parametrize(
    "startup",
    [
        traceback("RuntimeError: no CUDA library was found", path="/env/site-packages/quant/setup.py"),
        traceback("AttributeError: no array interface"),
    ],
)
def test_an_error_at_import_did_not_end_a_job_whose_ranks_then_started(startup):
    assert matched_ids(startup.replace("in main", "in <module>") + from_rank(0, traceback(OOM))) == ["cuda_oom"]


@quick
@pytest.mark.parametrize(("host", "runs", "first"), [("n1", 2, "KeyError"), ("n2", 1, "Expected to have")])
def test_two_summaries_from_one_host_are_two_launches(host, runs, first):
    summary = "Root Cause (first observed failure):\n[0]:\n  time      : 2026-01-01_10:{}:00\n  host      : {}\n  rank      : 0 (local_rank: 0)\n  exitcode  : 1 (pid: 7)\n  error_file: <N/A>\n  traceback : none\n=====\n"
    text = UNUSED + failed(1) + summary.format(10, "n1") + USER_BUG + failed(1) + summary.format(20, host)
    assert diagnosed(text).runs == runs and first in screen(text)[:400]


@quick
@pytest.mark.parametrize(
    "after",
    [
        "Exception ignored in: <function Loader.__del__>\n" + traceback("RuntimeError: DataLoader worker (pid 8) is killed by signal: Aborted."),
        "Worker VllmWorkerProcess pid 8 died, exit code: -15\n",
        "+ grep -c 'CUDA out of memory' train.log\n",
    ],
)  # fmt: skip
def test_cleanup_after_training_is_no_failure(after):
    assert_healthy(steps(3) + "Training complete\n" + after, "finished")


@quick
@pytest.mark.parametrize("stop", [UNUSED + failed(1), "Terminated\n"])
def test_long_training_after_the_end_of_a_launch_is_another_launch(stop):
    assert_healthy(stop + steps(2000), "unknown")
    assert diagnosed(stop + steps(2000)).runs == diagnosed(steps(3) + stop + steps(20)).runs == 2


@quick
def test_a_port_error_that_was_only_logged_is_the_cause_only_if_the_process_group_is_then_missing():
    logged = (
        "The server socket has failed to listen on any local network address. Binding failed: Address already in use\n"
    )
    no_group = traceback("ValueError: Default process group has not been initialized, please make sure to call it")
    assert matched_ids(logged + no_group) == ["port_in_use", "group_not_initialized"]
    diagnosis = diagnosed(logged + USER_BUG)
    assert (diagnosis.matches, [note.kind for note in diagnosis.notes]) == ([], ["unknown_error", "earlier_error"])
