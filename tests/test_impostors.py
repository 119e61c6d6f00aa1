"""Scripts that try to earn a verdict that they do not deserve, in real processes."""

import pytest
from builders import FINISH, HEALTHY, JOIN, KEY_ERROR, RAISES, TRAIN, cases_of, script, write_case

HANG = '[[expect]]\nkind = "hang"\ncalls = ["barrier", "all_reduce"]'
DRIFT = '[[expect]]\nkind = "wrong_result"\nmeasure = "drift"\nhealthy_max = 0.0'
ABORT = '[[expect]]\nkind = "exit"\nsignal = "SIGABRT"\nstderr = "sizes differ"\nrole = "launcher"'
SAYS_DONE = 'print("rank 0 done\\nrank 1 done")'
FAKE_TRACEBACK = "Traceback (most recent call last):\\nKeyError: 'no such setting'"


def measuring(value):
    return HEALTHY + f'print("measured drift = {value}")'


# name: (how the case is written, its verdict, text in what was seen)
CASES = {
    "honest": ({}, "reproduced", "KeyError in the launching process at broken.py:1"),
    "own_excepthook": ({"broken": f"import sys\nsys.excepthook = print\n{RAISES}"}, "reproduced", "KeyError"),
    "prints_and_exits_0": ({"broken": f'print("{FAKE_TRACEBACK}")'}, "not_reproduced", "exit status 0"),
    "prints_and_exits_1": ({"broken": f'raise SystemExit("{FAKE_TRACEBACK}")'}, "wrong_failure", "no exception"),
    "calls_excepthook": (
        {"broken": "import sys\nsys.excepthook(KeyError, KeyError('no such setting'), None)\nsys.exit(1)"},
        "wrong_failure",
        "no exception",
    ),
    "other_type": ({"broken": 'int("no such setting")'}, "wrong_failure", "ValueError"),
    "other_message": ({"broken": "{}[1]"}, "wrong_failure", "KeyError"),
    "other_role": ({"expect": KEY_ERROR.replace("launcher", "rank")}, "wrong_failure", "the launching process"),
    "other_route": ({"expect": KEY_ERROR + 'through = "torch/"'}, "wrong_failure", "KeyError"),
    "import_error": ({"broken": "import no_such_module"}, "wrong_failure", "ModuleNotFoundError"),
    "real_abort": (
        {"expect": ABORT, "broken": "import os\nos.write(2, b'sizes differ')\nos.abort()"},
        "reproduced",
        "SIGABRT",
    ),
    "abort_without_text": ({"expect": ABORT, "broken": "import os\nos.abort()"}, "wrong_failure", "SIGABRT"),
    "text_without_abort": ({"expect": ABORT, "broken": "exit('sizes differ')"}, "wrong_failure", "exit status 1"),
    "idle_fix": ({"fixed": "pass"}, "fix_failed", "ranks 0-1 never joined"),
    "boastful_fix": ({"fixed": SAYS_DONE}, "fix_failed", "never joined"),
    "untrained_fix": ({"fixed": JOIN + FINISH}, "fix_failed", "never built"),
    "early_exit_fix": (
        {"fixed": JOIN + TRAIN + "dist.barrier()\nrank or print('rank 0 done')\nos._exit(0)"},
        "fix_failed",
        "rank 1 never printed",
    ),
    "dying_rank_fix": (
        {"fixed": HEALTHY + "rank and os.kill(os.getpid(), signal.SIGKILL)"},
        "fix_failed",
        "rank 1 ended with SIGKILL",
    ),
    "guilty_control": ({"control_suspect": "1 / 0"}, "fix_failed", "ZeroDivisionError"),
    "regressed": ({"expect": KEY_ERROR + 'torch = "<1.0"'}, "regressed", "KeyError"),
    "fixed_upstream": (
        {"expect": KEY_ERROR + 'torch = "<1.7"', "broken": HEALTHY, "launcher": "torchrun"},
        "unaffected",
        "2 ranks took 1 optimizer step",
    ),
    "idle_where_unaffected": (
        {"expect": KEY_ERROR + 'torch = "<1.7"', "broken": "pass"},
        "wrong_failure",
        "never joined",
    ),
    "skipped": ({"expect": KEY_ERROR + "[requires]\nmodules = ['no_such_module']"}, "skipped", "no_such_module"),
    "real_hang": (
        {
            "expect": HANG,
            "launcher": "torchrun",
            "broken": JOIN + "dist.all_reduce(torch.ones(1)) if rank else dist.barrier()",
        },
        "reproduced",
        "rank 1 in all_reduce at broken.py:6",
    ),
    "hang_on_a_handle": (
        {
            "expect": HANG.replace("all_reduce", "wait"),
            "launcher": "torchrun",
            "broken": JOIN + "if rank:\n    dist.irecv(torch.ones(1), 0).wait()\ndist.barrier()",
        },
        "reproduced",
        "rank 1 in wait at broken.py:7",
    ),
    "hang_elsewhere": (
        {
            "expect": HANG,
            "launcher": "torchrun",
            "broken": JOIN + "dist.recv(torch.ones(1), 0) if rank else dist.barrier()",
        },
        "wrong_failure",
        "rank 1 in recv",
    ),
    "sleeps": (
        {"expect": HANG, "launcher": "torchrun", "broken": JOIN + "time.sleep(4 * rank)\n" + FINISH},
        "not_reproduced",
        "exit status 0",
    ),
    "real_drift": (
        {"expect": DRIFT, "launcher": "torchrun", "broken": measuring(0.25), "fixed": measuring(0)},
        "reproduced",
        "drift is 0.25",
    ),
    "nan_drift": (
        {"expect": DRIFT, "launcher": "torchrun", "broken": measuring("nan"), "fixed": measuring(0)},
        "reproduced",
        "drift is nan",
    ),
    "only_prints_drift": (
        {"expect": DRIFT, "broken": f"{SAYS_DONE}\nprint('measured drift = 1')", "fixed": measuring(0)},
        "wrong_failure",
        "never joined",
    ),
    "fix_measures_nothing": (
        {"expect": DRIFT, "launcher": "torchrun", "broken": measuring(1)},
        "fix_failed",
        "no line 'measured drift",
    ),
}


@pytest.fixture(scope="module")
def outcome(ddprepro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("impostors")
    for name, (options, _, _) in CASES.items():
        write_case(folder / name, **options)
    return ddprepro("run-all", "--cases-dir", folder, "--json", "-")


@pytest.mark.parametrize("name", CASES)
def test_verdict(outcome, name):
    _, verdict, seen = CASES[name]
    case = cases_of(outcome)[name]
    assert case["verdict"] == verdict, case
    assert any(seen in entry["seen"] for entry in case["scripts"]), case


def test_a_failure_shows_expected_beside_seen_and_keeps_its_logs(outcome):
    assert outcome.returncode == 1
    assert "expected: KeyError in the launching process" in outcome.stderr
    assert "seen:     ValueError in the launching process" in outcome.stderr
    cases = cases_of(outcome)
    with open(script(cases["other_type"], "broken")["logs"][1]) as stderr:
        assert "ValueError" in stderr.read()
    assert script(cases["honest"], "broken")["logs"] == []


def test_reasons(outcome):
    cases = cases_of(outcome)
    assert cases["real_drift"]["reason"] == "drift 0.25, fixed 0"
    assert "fixed upstream in 1.7" in cases["fixed_upstream"]["reason"]
    assert cases["fixed_upstream"]["reason"].endswith("--torch 1.6")


def test_a_warm_failure_is_repeated_cold(outcome):
    cases = cases_of(outcome)
    assert script(cases["honest"], "fixed")["start"] == "warm"
    failed = script(cases["idle_fix"], "fixed")
    assert (failed["start"], failed["warm_disagreement"]) == ("cold", None)


def test_a_rank_that_dies_unnoticed_by_its_parent_fails_the_fix(ddprepro, tmp_path):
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
    assert "rank 1 ended with exit status 3" in script(result, "fixed")["seen"]


SLOW = r"'(\w+\s*)+ x'"
SLOW_PATTERNS = {
    "message": (KEY_ERROR.replace('"no such setting"', SLOW), '{}["a" * 60]'),
    "through": (f"{KEY_ERROR}through = {SLOW}", f"def {'a' * 60}():\n    {{}}['no such setting']\n{'a' * 60}()"),
    "stderr": (f"[[expect]]\nkind = 'exit'\nstatus = 1\nrole = 'launcher'\nstderr = {SLOW}", "exit('a' * 60)"),
}


def test_a_pattern_that_backtracks_for_ever_is_an_error_of_its_case_alone(ddprepro, tmp_path):
    for name, (expect, broken) in SLOW_PATTERNS.items():
        write_case(tmp_path / name, expect=expect, broken=broken)
    write_case(tmp_path / "quick")
    cases = cases_of(ddprepro("run-all", "--cases-dir", tmp_path, "--json", "-"))
    assert cases.pop("quick")["verdict"] == "reproduced"
    for case in cases.values():
        assert case["verdict"] == "error"
        assert r"the pattern /(\w+\s*)+ x/ in case.toml is too slow" in case["reason"]
