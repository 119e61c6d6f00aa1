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
    ("culprit", "case"),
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
def test_a_case_is_named_only_for_its_own_kind_of_object(culprit, case):
    events = (LAUNCHER, PicklingFailed("a rank", [culprit], True, at(8))), (LAUNCHER, ERROR)
    assert rules_and_cases(recording(*events, returncode=1)) == [("unpicklable_object", case)]


@pytest.mark.quick
def test_an_error_that_the_job_caught_is_no_finding():
    assert (
        rules_and_cases(
            recording(
                (LAUNCHER, PicklingFailed("a rank", [UnpicklableObject("args[0]", "lock", "lock", "no")], True, None))
            )
        )
        == []
    )


def test_a_real_job_with_a_bare_lock(tmp_path):
    source = "import multiprocessing, threading\nsettings = {'guard': threading.Lock()}\n"
    finding = run_and_get_finding(
        tmp_path, source + "multiprocessing.get_context('spawn').Process(args=(settings,)).start()", ranks=False
    )
    assert finding.case is None
    assert "writer" not in repr(finding).lower()
    assert_matches_example(finding)


@pytest.mark.parametrize("case", ["dataset_handle_pickle", "nonleaf_tensor_spawn"])
def test_a_real_case(tmp_path, case):
    assert run_and_get_finding(tmp_path, broken(case), ranks=False).case == case


def test_paths_to_every_object(check):
    result = check(sys.executable, JOBS / "unpicklable.py")
    messages = {finding["case"]: finding["message"].partition(", so")[0] for finding in result.report["findings"]}
    assert messages == {
        "summary_writer": "args[1]['tensorboard'] is a SummaryWriter, which holds a lock",
        "spectral_norm": "self.model.conv1 is parametrized",
        "local_function_pickle": "args[1]['schedule'] is <lambda>, which has no importable name",
    }
    assert "dropped" not in result.stderr
    assert all(re.search(r"unpicklable.py:\d+$", finding["location"]) for finding in result.report["findings"])
    assert any("too many" in line for line in result.report["not_checked"])


def test_an_object_with_no_path_is_named_by_its_holder(tmp_path):
    source = "import collections, multiprocessing as mp; counts = collections.defaultdict(lambda: 0)\n"
    finding = run_and_get_finding(
        tmp_path, source + "mp.get_context('spawn').Process(args=(counts,)).start()", ranks=False
    )
    assert finding.message.startswith("args[0] is a defaultdict, which holds <lambda>")
