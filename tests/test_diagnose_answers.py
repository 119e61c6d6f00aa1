"""Tests that the answer of diagnose is short, and gives only the cause and the fix that the log supports."""

import statistics

import pytest
from test_diagnose import traceback
from test_diagnose_facts import THIS_PROCESS, out_of_memory
from test_diagnose_timeline import DEEPSPEED, PORT, diagnosed, screen

from ddprepro.catalog.selection import all_catalog_items
from ddprepro.cli.screens.diagnosis import diagnosis_lines
from ddprepro.diagnose.report import as_json_data

pytestmark = pytest.mark.quick


def test_a_typical_answer_has_about_twelve_lines():
    logs = [item.record.signature.must_match[0] for item in all_catalog_items() if item.record.signature]
    answers = ["\n".join(text for text, _ in diagnosis_lines(diagnosed(log))) for log in logs]
    lengths = [len(answer.splitlines()) for answer in answers]
    assert statistics.median(lengths) <= 12 and max(lengths) <= 24
    assert not any(line.lstrip().startswith(("1. ", "2. ")) for answer in answers for line in answer.splitlines())


@pytest.mark.parametrize(
    ("log", "shown", "hidden"),
    [
        (out_of_memory(THIS_PROCESS.format(39.4), 28, 10.5), "expandable_segments", "smaller batch"),
        (out_of_memory(THIS_PROCESS.format(39.4), 38, 0.5), "smaller batch", "expandable_segments"),
        (out_of_memory(THIS_PROCESS.format(9.5), 8, 0.5), "CUDA_VISIBLE_DEVICES", "smaller batch"),
        ("Received 1 death signal, shutting down workers", "tmux", "time limit"),
        ("slurmstepd: error: *** JOB 4 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***", "more time", "tmux"),
    ],
)
def test_only_the_causes_that_the_log_leaves_are_shown(log, shown, hidden):
    for answer in (screen(log), as_json_data(diagnosed(log))["matches"][0]["fix"]):
        assert shown in answer and hidden not in answer


def test_a_cause_that_the_log_does_not_show_is_not_stated_as_a_fact():
    assert "Usual cause (the log does not confirm it)" in screen("RuntimeError: CUDA error: out of memory")
    undecided = screen("Received 15 death signal, shutting down workers")
    assert "does not show which" in undecided and "Fix:" not in undecided


def test_the_fix_fits_the_launcher():
    assert "torchrun" in screen(PORT)
    assert "torchrun" not in screen(DEEPSPEED + PORT) and "--master_port" in screen(DEEPSPEED + PORT)


def test_a_message_that_is_cut_off_leads_with_one_cause_and_only_names_the_other():
    answer = screen(traceback("AttributeError: 'DistributedDataParallel' object has no").rstrip())
    assert answer.startswith("ddp_attribute (possible)") and "model.module" in answer
    assert "also matches torch_version_mismatch" in answer and "undefined symbol" not in answer
