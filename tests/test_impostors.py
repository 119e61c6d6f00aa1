"""Runs scripts that only imitate a failure or a fix, and checks that they do not get a passing verdict."""

import re

import pytest
from builders import FINISH, HEALTHY, JOIN, KEY_ERROR, RAISES, TRAIN, cases_of, script, write_case

HANG = '[[expect]]\nkind = "hang"\ncalls = ["barrier", "all_reduce"]'
WRONG_RESULT = '[[expect]]\nkind = "wrong_result"\nmeasure = "difference"\nhealthy_max = 0.0'
ABORT = '[[expect]]\nkind = "exit"\nsignal = "SIGABRT"\nstderr = "sizes differ"\nrole = "launcher"'
PRINTS_DONE = 'print("rank 0 done\\nrank 1 done")'
FAKE_TRACEBACK = "Traceback (most recent call last):\\nKeyError: 'no such setting'"


def script_that_measures(value):
    return HEALTHY + f'print("measured difference = {value}")'


# name: (arguments of write_case, verdict, key terms that one script's `seen` must contain)
CASES = {
    "real_error": ({}, "reproduced", "KeyError", "launch", "broken.py:1"),
    "custom_excepthook": ({"broken": f"import sys\nsys.excepthook = print\n{RAISES}"}, "reproduced", "KeyError"),
    "prints_and_exits_0": ({"broken": f'print("{FAKE_TRACEBACK}")'}, "not_reproduced", "exit status 0"),
    "prints_and_exits_1": ({"broken": f'raise SystemExit("{FAKE_TRACEBACK}")'}, "wrong_failure", "no exception"),
    "calls_excepthook": (
        {"broken": "import sys\nsys.excepthook(KeyError, KeyError('no such setting'), None)\nsys.exit(1)"},
        "wrong_failure",
        "no exception",
    ),
    "other_type": ({"broken": 'int("no such setting")'}, "wrong_failure", "ValueError"),
    "other_message": ({"broken": "{}[1]"}, "wrong_failure", "KeyError"),
    "other_role": ({"expect": KEY_ERROR.replace("launcher", "rank")}, "wrong_failure", "launch"),
    "other_traceback": ({"expect": KEY_ERROR + 'through = "torch/"'}, "wrong_failure", "KeyError"),
    "import_error": ({"broken": "import no_such_module"}, "wrong_failure", "ModuleNotFoundError"),
    "real_abort": (
        {"expect": ABORT, "broken": "import os\nos.write(2, b'sizes differ')\nos.abort()"},
        "reproduced",
        "SIGABRT",
    ),
    "abort_without_text": ({"expect": ABORT, "broken": "import os\nos.abort()"}, "wrong_failure", "SIGABRT"),
    "text_without_abort": ({"expect": ABORT, "broken": "exit('sizes differ')"}, "wrong_failure", "status 1"),
    "idle_fix": ({"fixed": "pass"}, "fix_failed", "ranks 0-1", "joined"),
    "fix_only_prints_done": ({"fixed": PRINTS_DONE}, "fix_failed", "joined"),
    "untrained_fix": ({"fixed": JOIN + FINISH}, "fix_failed", "DDP"),
    "early_exit_fix": (
        {"fixed": JOIN + TRAIN + "dist.barrier()\nrank or print('rank 0 done')\nos._exit(0)"},
        "fix_failed",
        "rank 1",
        "'rank N done'",
    ),
    "fix_with_killed_rank": (
        {"fixed": HEALTHY + "rank and os.kill(os.getpid(), signal.SIGKILL)"},
        "fix_failed",
        "rank 1",
        "SIGKILL",
    ),
    "failing_control": ({"control_suspect": "1 / 0"}, "fix_failed", "ZeroDivisionError"),
    "regressed": ({"expect": KEY_ERROR + 'torch = "<1.0"'}, "regressed", "KeyError"),
    "fixed_upstream": (
        {"expect": KEY_ERROR + 'torch = "<1.7"', "broken": HEALTHY, "launcher": "torchrun"},
        "unaffected",
        "2 ranks",
        "1 optimizer step",
    ),
    "idle_where_unaffected": (
        {"expect": KEY_ERROR + 'torch = "<1.7"', "broken": "pass"},
        "wrong_failure",
        "joined",
    ),
    "skipped": ({"expect": KEY_ERROR + "[requires]\nmodules = ['no_such_module']"}, "skipped", "no_such_module"),
    "real_hang": (
        {
            "expect": HANG,
            "launcher": "torchrun",
            "broken": JOIN + "dist.all_reduce(torch.ones(1)) if rank else dist.barrier()",
        },
        "reproduced",
        "deadlock",
    ),
    "hang_on_a_handle": (
        {
            "expect": HANG.replace("all_reduce", "wait"),
            "launcher": "torchrun",
            "broken": JOIN + "if rank:\n    dist.irecv(torch.ones(1), 0).wait()\ndist.barrier()",
        },
        "reproduced",
        "deadlock",
    ),
    "hang_in_other_collective": (
        {
            "expect": HANG,
            "launcher": "torchrun",
            "broken": JOIN + "dist.recv(torch.ones(1), 0) if rank else dist.barrier()",
        },
        "wrong_failure",
        "deadlock",
    ),
    "sleeps": (
        {"expect": HANG, "launcher": "torchrun", "broken": JOIN + "time.sleep(4 * rank)\n" + FINISH},
        "not_reproduced",
        "exit status 0",
    ),
    "real_wrong_result": (
        {
            "expect": WRONG_RESULT,
            "launcher": "torchrun",
            "broken": script_that_measures(0.25),
            "fixed": script_that_measures(0),
        },
        "reproduced",
        "difference",
        "0.25",
    ),
    "nan_result": (
        {
            "expect": WRONG_RESULT,
            "launcher": "torchrun",
            "broken": script_that_measures("nan"),
            "fixed": script_that_measures(0),
        },
        "reproduced",
        "difference",
        "nan",
    ),
    "only_prints_measurement": (
        {
            "expect": WRONG_RESULT,
            "broken": f"{PRINTS_DONE}\nprint('measured difference = 1')",
            "fixed": script_that_measures(0),
        },
        "wrong_failure",
        "joined",
    ),
    "fix_measures_nothing": (
        {"expect": WRONG_RESULT, "launcher": "torchrun", "broken": script_that_measures(1)},
        "fix_failed",
        "'measured difference",
    ),
}


@pytest.fixture(scope="module")
def run_all(ddprepro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("impostors")
    for name, (options, *_) in CASES.items():
        write_case(folder / name, **options)
    return ddprepro("run-all", "--cases-dir", folder, "--json", "-")


@pytest.mark.parametrize("name", CASES)
def test_verdict_of_each_case(run_all, name):
    _, verdict, *terms = CASES[name]
    case = cases_of(run_all)[name]
    assert case["verdict"] == verdict, case
    assert any(all(term in result["seen"] for term in terms) for result in case["scripts"]), case


@pytest.mark.parametrize(
    ("name", "call", "line"),
    [("real_hang", "all_reduce", 6), ("hang_on_a_handle", "wait", 7), ("hang_in_other_collective", "recv", 6)],
)
def test_a_hang_reports_where_each_rank_is_blocked(run_all, name, call, line):
    broken = script(cases_of(run_all)[name], "broken")
    calls = {state["rank"]: (state["call"], state["location"]) for state in broken["waits"]}
    assert calls[1] == (call, f"broken.py:{line}")
    assert call in broken["seen"] and f"broken.py:{line}" in broken["seen"]


def test_a_failure_shows_expected_and_seen_and_keeps_its_logs(run_all):
    assert run_all.returncode == 1
    assert "expected: KeyError" in run_all.stderr
    assert "seen:     ValueError" in run_all.stderr
    cases = cases_of(run_all)
    with open(script(cases["other_type"], "broken")["logs"][1]) as stderr:
        assert "ValueError" in stderr.read()
    assert script(cases["real_error"], "broken")["logs"] == []


def test_the_reason_gives_measurements_and_versions(run_all):
    cases = cases_of(run_all)
    assert re.findall(r"[\d.]+", cases["real_wrong_result"]["reason"]) == ["0.25", "0"]
    assert cases["fixed_upstream"]["fixed_upstream_in"] == "1.7"
    assert "1.7" in cases["fixed_upstream"]["reason"]
    assert cases["fixed_upstream"]["reason"].endswith("--torch 1.6")


def test_a_failure_after_a_warm_start_is_repeated_with_a_cold_start(run_all):
    cases = cases_of(run_all)
    assert script(cases["real_error"], "fixed")["start"] == "warm"
    failed = script(cases["idle_fix"], "fixed")
    assert (failed["start"], failed["warm_disagreement"]) == ("cold", None)


def test_a_fix_fails_if_a_rank_crashes_and_its_parent_exits_0(ddprepro, tmp_path):
    fixed = f"""
import multiprocessing, os
def work(rank):
    os.environ["RANK"] = str(rank)
    exec({HEALTHY!r})
    os._exit(3 * rank)
for process in [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(2)]:
    process.start()
"""
    case = write_case(tmp_path / "unnoticed", fixed=fixed, expect=KEY_ERROR + "[scripts.fixed]\nlauncher = 'python'")
    result = cases_of(ddprepro("run", case, "--cold", "--json", "-"))["unnoticed"]
    assert result["verdict"] == "fix_failed"
    assert script(result, "fixed")["returncode"] == 0
    assert re.search("rank 1 .*status 3", script(result, "fixed")["seen"])


SLOW = r"'(\w+\s*)+ x'"
SLOW_PATTERNS = {
    "message": (KEY_ERROR.replace('"no such setting"', SLOW), '{}["a" * 60]'),
    "through": (f"{KEY_ERROR}through = {SLOW}", f"def {'a' * 60}():\n    {{}}['no such setting']\n{'a' * 60}()"),
    "stderr": (f"[[expect]]\nkind = 'exit'\nstatus = 1\nrole = 'launcher'\nstderr = {SLOW}", "exit('a' * 60)"),
}


def test_a_slow_pattern_is_an_error_of_only_its_case(ddprepro, tmp_path):
    for name, (expect, broken) in SLOW_PATTERNS.items():
        write_case(tmp_path / name, expect=expect, broken=broken)
    write_case(tmp_path / "quick")
    cases = cases_of(ddprepro("run-all", "--cases-dir", tmp_path, "--json", "-"))
    assert cases.pop("quick")["verdict"] == "reproduced"
    for case in cases.values():
        assert case["verdict"] == "error"
        assert r"/(\w+\s*)+ x/" in case["reason"] and "too slow" in case["reason"]
