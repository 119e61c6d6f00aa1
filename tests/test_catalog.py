"""The catalog: its form, its verdicts on the installed torch, and the docs made from it."""

import ast
import re
import subprocess
from pathlib import Path

import pytest
from builders import ROOT, script

from ddprepro.catalog.case import load_case
from ddprepro.catalog.selection import all_cases, find_case
from ddprepro.catalog.versions import expectation_for
from ddprepro.cli.screens.page import diff
from ddprepro.diagnose import diagnose_sources
from ddprepro.diagnose.reading.sources import open_sources
from ddprepro.reproduce.results.history import measured_runs
from tools.generate_docs import generated_pages

CASES = all_cases()
HANGS = {case.id for case in CASES if case.hang_calls}
KIND_TAGS = {"error": "error", "exit": "error", "hang": "hang", "wrong_result": "silent"}
MAX_CHANGED_LINES = 12  # twice as many for an alternative fix, which may restructure the model
TEMPLATE = load_case(ROOT / "ddprepro" / "catalog" / "template")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


@each_case
@pytest.mark.quick
def test_lint(case):
    assert load_case(case.folder, trusted=False) == case
    page = case.page()
    assert page.startswith(f"# {case.record.title}\n")
    headings = [heading for heading in re.findall(r"(?m)^## (.*)", page) if heading != "Tell them apart"]
    assert headings == ["Symptom", "Cause", "Fix", "Versions", "Sources"]
    assert case.record.sources
    assert all(source.url in page for source in case.record.sources if source.url)
    assert {KIND_TAGS[expected.kind] for expected in case.record.expect} == set(case.record.tags) & {
        *KIND_TAGS.values()
    }
    files = {path.name for path in case.folder.iterdir()} - {"__pycache__"}
    assert files == {"case.toml", "README.md", *(one.path.name for one in case.scripts)}

    broken = case.scripts[0]
    assert broken.source().count("# FAULT") == 1
    for one in case.scripts:
        tree = ast.parse(one.source(), feature_version=(3, 8))
        assert "ddprepro" not in one.source()
        assert not any(isinstance(node, ast.Raise) for node in ast.walk(tree)), "the failure must come from a library"
        assert one.is_broken or one.does
        if one.name.startswith("fixed") and one.path != broken.path:
            changed = [line for line in diff(broken, one)[2:] if line[0] in "+-"]
            assert 0 < len(changed) <= MAX_CHANGED_LINES * (1 if one.is_essential else 2), one.name
            assert "# FIX" in one.source()


def functions(one):
    source = one.source()
    found = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    return {node.name: ast.get_source_segment(source, node) for node in found}


@pytest.mark.parametrize("case", [*CASES, TEMPLATE], ids=lambda case: case.id)
@pytest.mark.quick
def test_each_script_is_setup_then_the_work_then_the_one_cleanup(case):
    cleanup = functions(TEMPLATE.scripts[0])["cleanup"]
    for one in case.scripts:
        assert next(iter(functions(one))) == "setup"
        assert functions(one)["cleanup"] == cleanup
        rest = one.source().replace(cleanup, "")
        assert rest.count(" cleanup()\n") == 1
        assert "destroy_process_group" not in rest


@each_case
@pytest.mark.quick
def test_a_case_uses_gpus_or_says_why_not(case):
    assert bool(case.record.why_cpu) == (case.record.device == "cpu")
    for one in case.scripts:
        picks_a_gpu = all(word in functions(one)["setup"] for word in ('"nccl" if', "set_device"))
        assert picks_a_gpu == (case.record.device == "any")


@pytest.mark.quick
def test_the_cases_about_the_wrapper_gradients_and_checkpoints_use_gpus():
    about = [case for case in CASES if {"model", "gradients", "checkpoint"} & set(case.record.tags)]
    on_cpu = {case.id for case in about if case.record.device == "cpu"}
    assert on_cpu == {
        "async_save_race",
        "debug_detail_crash",
        "rank0_validation",
        "shared_model_args",
        "sync_batchnorm_cpu",
    }
    assert sum(case.record.device == "any" for case in CASES) >= 22


@each_case
@pytest.mark.quick
def test_a_page_leaves_what_was_run_to_the_reports_and_advises_nothing_harmful(case):
    text = case.page() + (case.folder / "case.toml").read_text()
    assert not re.search(r"Seen on|(was|were) (not )?run\b(?! as)|not been run|DEBUG=DETAIL", text)


@each_case
@pytest.mark.quick
def test_a_case_that_torch_has_fixed_is_tagged_upstream(case):
    if all("<" in expected.torch for expected in case.record.expect):
        assert "upstream" in case.record.tags


@pytest.mark.quick
def test_checkpoint_race_s_fix_is_the_barrier_alone():
    def code(one):
        return [line.partition("  #")[0].strip() for line in one.source().splitlines()]

    broken, fixed = map(code, find_case("checkpoint_race").scripts)
    fixed.remove("dist.barrier()")
    assert fixed == broken


@each_case
def test_verdict_on_the_installed_torch(catalog_run, case):
    environment = catalog_run["environment"]
    (result,) = (result for result in catalog_run["cases"] if result["id"] == case.id)
    broken = case.scripts[0]
    if result["verdict"] == "skipped":
        assert broken.requires.gpus or broken.requires.cpu_build or broken.shm_size, result["reason"]
    else:
        affected = expectation_for(case.record, environment["torch"], environment["python"], environment["backend"])
        assert result["verdict"] == ("reproduced" if affected else "unaffected"), result
    assert not any(one["warm_disagreement"] for one in result["scripts"]), result


def test_diagnose_of_real_output_names_its_case_first_and_a_success_matches_nothing(catalog_run):
    wrong, failures = [], 0
    for case in catalog_run["cases"]:
        for one in case["scripts"]:
            failed = one["outcome"] == "failed_as_declared" and one["returncode"] and case["id"] not in HANGS
            logs = [log for log in one["logs"] if Path(log).stat().st_size]
            if failed or (one["outcome"] == "succeeded" and logs):
                first = [match.case.id for match in diagnose_sources(open_sources(logs), CASES).matches[:1]]
                failures += bool(failed)
                if first != ([case["id"]] if failed else []):
                    wrong.append((case["id"], one["name"], first))
    assert wrong == []
    assert failures >= 20


def test_the_cuda_case_runs_its_fix_on_any_machine(catalog_run):
    (result,) = (result for result in catalog_run["cases"] if result["id"] == "cuda_tensor_workers")
    assert script(result, "fixed")["outcome"] == "succeeded"


@pytest.mark.parametrize("case_id", ["spectral_norm", "ddp_attribute", "notebook_function"])
def test_the_command_shown_repeats_the_failure(catalog_run, case_id, tmp_path):
    (result,) = (result for result in catalog_run["cases"] if result["id"] == case_id)
    broken = script(result, "broken")
    by_hand = subprocess.run(["bash", "-c", broken["command"]], cwd=tmp_path, capture_output=True, text=True)
    assert broken["exception"]["message"][:20] in by_hand.stdout + by_hand.stderr


@pytest.mark.quick
def test_generated_docs_are_current():
    for path, text in generated_pages().items():
        assert path.read_text() == text, "run: make docs"


@pytest.mark.quick
def test_the_measured_matrix_covers_every_case_and_has_no_failing_cell():
    runs = measured_runs()
    assert not any(run.failed for run in runs)
    assert {result.id for run in runs for result in run.cases} == {case.id for case in CASES}


@pytest.mark.quick
def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("cases/**/README.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page}: {target}"
