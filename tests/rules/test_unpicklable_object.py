"""Tests of the rule unpicklable_object."""

import re
import sys

import pytest
from builders import JOBS
from rule_tools import LAUNCHER, assert_matches_example, at, broken, recording, rules_and_cases, run_and_get_finding

from ddprepro.probe.protocol import PicklingFailed, UncaughtException, UnpicklableObject

ERROR = UncaughtException(
    "TypeError", "cannot pickle '_thread.lock' object", [at(8), at(60, "/lib/python3.11/multiprocessing/reduction.py")]
)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("unpicklable", "case"),
    [
        (UnpicklableObject("args[0]", "lock", "lock", "no"), None),
        (UnpicklableObject("args[0]", "lock", "Queue", "no", holds="lock"), None),
        (UnpicklableObject("dataset.guard", "lock", "lock", "no", in_dataset=True), None),
        (UnpicklableObject("args[0]", "lock", "SummaryWriter", "no", holds="lock"), "summary_writer"),
        (UnpicklableObject("args[0]", "handle", "TextIOWrapper", "no"), None),
        (UnpicklableObject("dataset.file", "handle", "BufferedReader", "no", in_dataset=True), "dataset_handle_pickle"),
        (UnpicklableObject("args[0]", "other", "generator", "no"), None),
        (UnpicklableObject("args[0]", "nonleaf", "Tensor", "no"), "nonleaf_tensor_spawn"),
        (UnpicklableObject("self.model", "received_cuda", "Tensor", "no"), "cuda_tensor_workers"),
    ],
)
def test_the_case_depends_on_the_kind_of_object(unpicklable, case):
    events = (LAUNCHER, PicklingFailed("a rank", [unpicklable], True, at(8))), (LAUNCHER, ERROR)
    assert rules_and_cases(recording(*events, returncode=1)) == [("unpicklable_object", case)]


@pytest.mark.quick
def test_an_error_that_the_job_caught_is_not_reported():
    event = PicklingFailed("a rank", [UnpicklableObject("args[0]", "lock", "lock", "no")], True, None)
    assert rules_and_cases(recording((LAUNCHER, event))) == []


def test_real_job_that_sends_a_lock(tmp_path):
    source = "import multiprocessing, threading\nsettings = {'guard': threading.Lock()}\n"
    finding = run_and_get_finding(
        tmp_path, source + "multiprocessing.get_context('spawn').Process(args=(settings,)).start()", ranks=False
    )
    assert (finding.rule, finding.case, finding.location) == ("unpicklable_object", None, "train.py:3")
    assert "writer" not in repr(finding).lower()
    assert_matches_example(finding)


@pytest.mark.parametrize("case", ["dataset_handle_pickle", "nonleaf_tensor_spawn"])
def test_real_case(tmp_path, case):
    assert run_and_get_finding(tmp_path, broken(case), ranks=False).case == case


def test_every_unpicklable_object_is_named_by_its_path(check):
    result = check(sys.executable, JOBS / "unpicklable.py")
    messages = {finding["case"]: finding["message"] for finding in result.report["findings"]}
    key_terms = {
        "summary_writer": ["args[1]['tensorboard'] ", "SummaryWriter", "lock"],
        "spectral_norm": ["self.model.conv1 ", "parametrized"],
        "local_function_pickle": ["args[1]['schedule'] ", "<lambda>"],
    }
    assert messages.keys() == key_terms.keys()
    assert all(term in messages[case] for case, terms in key_terms.items() for term in terms), messages
    assert "dropped" not in result.stderr
    assert all(re.search(r"unpicklable.py:\d+$", finding["location"]) for finding in result.report["findings"])
    assert any("too many" in line for line in result.report["not_checked"])


def test_an_object_with_no_path_is_named_by_its_container(tmp_path):
    source = "import collections, multiprocessing as mp; counts = collections.defaultdict(lambda: 0)\n"
    finding = run_and_get_finding(
        tmp_path, source + "mp.get_context('spawn').Process(args=(counts,)).start()", ranks=False
    )
    assert all(term in finding.message for term in ("args[0] ", "defaultdict", "<lambda>"))
