"""Tests of the record of where each case has been run. The GPU reports here are invented, and stay in tmp_path."""

import json

import pytest
from builders import write_case

from ddprepro.catalog.case import load_case
from ddprepro.catalog.selection import find_case
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.results import stored_runs
from ddprepro.reproduce.results.model import CaseResult, Environment, RunReport, ScriptResult
from ddprepro.reproduce.results.stored_runs import HardwareSetup
from tools import generate_docs, gpu_report
from tools.generate_docs import generated_pages, store_measurements

pytestmark = pytest.mark.quick

CASE = find_case("ddp_attribute")


def report(gpus, ranks, verdict="reproduced", broken_start="cold"):
    placement = {"device": "cuda" if gpus else "cpu", "backend": "nccl" if gpus >= ranks else "gloo"}
    scripts = [
        ScriptResult(name=name, outcome="succeeded", seen="/home/me/secret", start=start)
        for name, start in (("broken", broken_start), ("fixed", "cold"))
    ]
    return RunReport(
        command="ddprepro run '--json=/home/me/a b.json' --gpus 2 --log-dir /home/me",
        environment=Environment(
            python="3.12.1", torch="2.11.0+cu130", world_size=ranks, gpus=["X"] * gpus, **placement
        ),
        cases=[CaseResult(id=CASE.id, verdict=verdict, reason="", seconds=1, scripts=scripts, **placement)],
    )


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_runs, "MEASUREMENTS_FILE", tmp_path / "measured.json")
    stored_runs.measured_runs.cache_clear()

    def add(name, run):
        (tmp_path / name).write_text(json.dumps(run.model_dump(mode="json", by_alias=True)))
        store_measurements([str(tmp_path / name)])
        return stored_runs.MEASUREMENTS_FILE.read_text()

    yield add
    stored_runs.measured_runs.cache_clear()


def test_a_newer_report_replaces_only_the_results_for_its_hardware_setup(store):
    store("cpu.json", report(0, 2))
    store("old.json", report(1, 2, "wrong_failure"))
    assert stored_runs.describe_stored_runs(CASE, HardwareSetup.SHARED_GPU) == "failed, on torch 2.11.0"
    store("shared.json", report(1, 2))
    stored = store("alone.json", report(1, 1, "skipped", broken_start=None))
    assert sorted(case.verdict for run in stored_runs.measured_runs() for case in run.cases) == [
        "reproduced",
        "reproduced",
        "skipped",
    ]
    assert "/home/me" not in stored
    pages = {path.name: text for path, text in generated_pages().items()}
    assert (
        "| ddp_attribute | run | run, on torch 2.11.0 | fix only, on torch 2.11.0 | never run |"
        in pages["where-run.md"]
    )
    assert "| ddp_attribute | reproduced |\n" in pages["matrix.md"]


def test_a_failure_on_an_untested_hardware_setup_gets_a_warning(store, tmp_path):
    def warning(run, case=CASE):
        return stored_runs.untested_setup_warning(case, run.cases[0], run.environment)

    store("shared.json", report(1, 2))
    assert HardwareSetup.NCCL.value in warning(report(2, 2, "fix_failed"))
    assert warning(report(2, 2)) == warning(report(1, 2, "fix_failed")) == ""
    assert warning(report(2, 2, "fix_failed"), load_case(write_case(tmp_path / CASE.id))) == ""


@pytest.mark.parametrize(
    ("gpus", "exclusive", "runs"),
    [
        ("3", "", [(1, ["3"]), (2, ["3"])]),
        ("345", "", [(1, ["3"]), (2, ["3"]), (2, ["3", "4"])]),
        ("34", "34", [(1, ["3"]), (2, ["3", "4"])]),
    ],
)
def test_gpu_report_runs_what_the_gpus_allow(gpus, exclusive, runs):
    interpreter = Interpreter("python", "3.12.1", "2.11.0", [], dict.fromkeys(gpus, "X"), "", [], False, [*exclusive])
    assert list(gpu_report.settings(interpreter).values()) == runs


def test_gpu_report_runs_the_forum_cases_first_and_then_the_trials():
    interpreter = Interpreter("python", "3.12.1", "2.11.0", [], {"0": "X"}, "", [], False, [])
    cases = [find_case("ddp_attribute"), find_case("spectral_norm")]
    first_words = [task.name.split()[0] for task in gpu_report.plan_tasks(interpreter, cases, [])]
    assert list(dict.fromkeys(first_words)) == ["spectral_norm", "check", "attach", "compare", "ddp_attribute"]


def test_gpu_report_stops_at_its_time_limit_and_then_continues(tmp_path):
    ran = []
    tasks = [
        gpu_report.Task(name, lambda _, name=name: (ran.append(name) or name == "a b", "")) for name in ("a b", "c")
    ]
    assert gpu_report.run_tasks(tasks[:1], tmp_path, 1, 60) == [True]
    assert gpu_report.run_tasks(tasks, tmp_path, 1, -1) == [True, None]
    assert (gpu_report.run_tasks(tasks, tmp_path, 1, 60), ran) == ([True, False], ["a b", "c"])


def test_a_trial_is_shown_as_passed_only_with_its_expected_answer(monkeypatch, tmp_path):
    monkeypatch.setattr(generate_docs, "TRIALS_FILE", tmp_path / "trials.json")
    generate_docs.store_trial("X", "check amp", "no findings")
    generate_docs.store_trial("X", "check late_nan", "no findings")
    page = next(text for path, text in generated_pages().items() if path.name == "where-run.md")
    cells = {row.split(" | ")[0]: row.split(" | ")[-1] for row in page.splitlines()}
    shown = [cells[f"| check {words}"] for words in ("amp", "late_nan", "fsdp")]
    assert shown == ["as expected |", "failed: no findings |", "never run |"]
