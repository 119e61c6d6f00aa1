"""`check` on sharded jobs: correct ones have no finding and keep their weights, and the older rules still apply."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from builders import FORKED, JOB_PYTHON, JOBS
from rule_tools import (
    SHARDED_JOB,
    broken,
    internal_errors,
    line_of,
    needs_meshes,
    needs_torch,
    ranks_in,
    run_and_get_finding,
    sharded_report,
)

from ddprepro.check.rules import find_rule

pytestmark = needs_meshes
RULES = "parameters_differ", "hyperparameters_differ", "same_samples", "model_parallel_inputs_differ"
# By the number of ranks and the variant: those of RULES that cannot run, and a word that a reason must have.
CORRECT = {
    (2, "fsdp+dropout+save"): ({"parameters_differ"}, "FSDP2"),
    (2, "hsdp"): (set(), "FSDP2"),
    (2, "tp+dropout+broadcast+save"): ({"same_samples"}, "tensor parallelism"),
    (2, "tp+sequence"): ({"same_samples", "model_parallel_inputs_differ"}, "Replicate()"),
    (2, "pipeline+augment+save+flat"): (
        {"parameters_differ", "hyperparameters_differ", "same_samples"},
        "pipeline stage",
    ),
    (2, "fsdp1"): ({"parameters_differ"}, "FSDP1"),
    (2, "zero3"): ({"parameters_differ"}, "DeepSpeed"),
    (4, "hsdp+dropout+save"): (set(), "FSDP2"),
    (4, "tp+save"): (set(), "FSDP2 and tensor parallelism"),
    (4, "pipeline+broadcast"): (
        {"parameters_differ", "model_parallel_inputs_differ"},
        "FSDP2 and pipeline parallelism",
    ),
}


def can_run_here(variant):
    """Under `make test-check`, the jobs' interpreter may lack DeepSpeed."""
    return not variant.startswith("zero") or sys.executable == JOB_PYTHON


def final_weights(output):
    return sorted(re.findall(r"(\S+) on rank (\d): weights (\d+)", output))


@pytest.fixture(scope="module")
def weights_without_check(tmp_path_factory):
    results = {}
    for ranks in (2, 4):
        command = [
            *FORKED,
            JOBS / "sharded.py",
            *(variant for count, variant in CORRECT if count == ranks and can_run_here(variant)),
        ]
        variables = os.environ | {"FORKED_RANKS": str(ranks)}
        results[ranks] = final_weights(
            subprocess.check_output(command, cwd=tmp_path_factory.mktemp("plain"), env=variables, text=True)
        )
    return results


@pytest.mark.parametrize(("ranks", "variant"), [key for key in CORRECT if can_run_here(key[1])])
def test_a_correct_job_has_no_finding_true_reasons_and_the_same_weights(check, weights_without_check, ranks, variant):
    command = [*FORKED, JOBS / "sharded.py", variant]
    result = check(*command, env={"FORKED_RANKS": str(ranks)})
    report, (unchecked, word) = result.report, CORRECT[ranks, variant]
    assert (report["findings"], report["advice"], report["returncode"]) == ([], [], 0), result.stderr
    assert internal_errors(report["not_checked"]) == []
    assert set(report["unchecked_rules"]) & set(RULES) == unchecked
    assert any(word in reason for reason in report["not_checked"])
    assert f"{find_rule('non_finite').checks} (up to step 6)" in report["checked"]
    weights = final_weights(result.stdout)
    assert len(weights) == ranks and weights == [entry for entry in weights_without_check[ranks] if entry[0] == variant]
    if variant.startswith("zero"):
        assert report["compare_command"] is None
    else:
        words = shlex.split(report["compare_command"])
        assert words[words.index("--") + 1 :] == list(map(str, command))
        assert ("--against" in words) == variant.startswith(("tp", "pipeline"))
        assert report["compare_command"] in result.stderr


@pytest.mark.parametrize(
    ("ranks", "variant", "rule", "line", "named_ranks"),
    [
        (4, "hsdp+edit", "state_differs_before_step", "optimizer.step()", {1, 3}),
        (4, "tp+same_shard", "same_samples", "in enumerate(", {0, 2}),
        (2, "tp+dropout+own_rng", "parameters_differ", "optimizer.step()", {0, 1}),
        (2, "fsdp1+lr", "hyperparameters_differ", "optimizer = ", {0, 1}),
        (2, "zero2+lr+same_shard", "hyperparameters_differ same_samples", "optimizer = ", {0, 1}),
        (2, "fsdp1+rank0_save", "collective_skipped", "torch.save(", {0, 1}),
    ],
)
def test_the_older_rules_apply(tmp_path, ranks, variant, rule, line, named_ranks):
    if not can_run_here(variant):
        pytest.skip("needs DeepSpeed")
    findings = sharded_report(tmp_path, ranks, variant).findings
    assert [finding.rule for finding in findings] == rule.split()
    assert (findings[0].location, ranks_in(findings[0])) == (line_of(line, SHARDED_JOB), named_ranks)
    assert "model.module" not in findings[0].fix


@pytest.mark.parametrize(
    "case",
    [
        "fsdp_state_dict_on_rank0",
        "fsdp_branch_per_rank",
        pytest.param("fsdp_output_edited_in_place", marks=needs_torch("2.13", "torch gives no warning")),
    ],
)
def test_a_failure_under_fsdp2_gets_its_case(tmp_path, case):
    assert run_and_get_finding(tmp_path, broken(case)).case == case


@pytest.mark.parametrize(
    ("edit", "case"),
    [
        ({}, "tp_head_count"),
        # The same error comes from a wrong size, in a job that imports tensor parallelism but does not use it.
        ({"    parallelize_module(": "    # (", "8, num_heads * head_dim)": "8, num_heads * head_dim // 2)"}, None),
        # The job uses tensor parallelism on 2 ranks, but the shape is 3 times too large.
        ({"length, self.num_heads,": "length, self.num_heads + 2,"}, None),
    ],
)
def test_a_wrong_view_is_blamed_on_tensor_parallelism_only_if_it_explains_the_shape(tmp_path, edit, case):
    source = broken("tp_head_count")
    for old, new in edit.items():
        source = source.replace(old, new)
    finding = run_and_get_finding(tmp_path, source)
    assert "is invalid for input of size" in finding.message
    assert finding.case == case
