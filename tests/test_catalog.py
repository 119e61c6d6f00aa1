"""Tests of the built-in cases: their files, their verdicts on the installed torch, and the docs generated from them."""

import ast
import re
import subprocess
from pathlib import Path

import pytest
from builders import ROOT, script

from ddprepro.catalog.case import load_case
from ddprepro.catalog.fix_diff import script_diff
from ddprepro.catalog.selection import all_cases, find_case
from ddprepro.catalog.versions import expectation_for
from ddprepro.diagnose import diagnose_sources
from ddprepro.diagnose.reading.open_logs import open_sources
from ddprepro.reproduce.results.stored_runs import measured_runs
from tools.generate_docs import generated_pages

CASES = all_cases()
HANG_CASE_IDS = {case.id for case in CASES if case.hang_calls}
TAG_FOR_EXPECTATION = {"error": "error", "exit": "error", "hang": "hang", "wrong_result": "silent"}
MAX_CHANGED_LINES = 12  # An alternative fix may change twice as many, because it may restructure the model.
TEMPLATE = load_case(ROOT / "ddprepro" / "catalog" / "template")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


@each_case
@pytest.mark.quick
def test_case_has_a_valid_record_page_and_scripts(case):
    assert load_case(case.folder, trusted=False) == case
    page = case.page()
    assert page.startswith(f"# {case.record.title}\n")
    headings = [heading for heading in re.findall(r"(?m)^## (.*)", page) if heading != "Tell them apart"]
    assert headings == ["Symptom", "Cause", "Fix", "Versions", "Sources"]
    assert case.record.sources
    assert all(source.url in page for source in case.record.sources if source.url)
    expected_tags = {TAG_FOR_EXPECTATION[expected.kind] for expected in case.record.expect}
    assert set(case.record.tags) & set(TAG_FOR_EXPECTATION.values()) == expected_tags
    files = {path.name for path in case.folder.iterdir()} - {"__pycache__"}
    assert files == {"case.toml", "README.md", *(case_script.path.name for case_script in case.scripts)}

    broken = case.scripts[0]
    assert broken.source().count("# FAULT") == 1
    for case_script in case.scripts:
        tree = ast.parse(case_script.source(), feature_version=(3, 8))
        assert "ddprepro" not in case_script.source()
        assert not any(isinstance(node, ast.Raise) for node in ast.walk(tree)), "the failure must come from a library"
        assert case_script.is_broken or case_script.does
        if case_script.name.startswith("fixed") and case_script.path != broken.path:
            changed = [line for line in script_diff(broken, case_script)[2:] if line[0] in "+-"]
            limit = MAX_CHANGED_LINES if case_script.is_essential else 2 * MAX_CHANGED_LINES
            assert 0 < len(changed) <= limit, case_script.name
            assert "# FIX" in case_script.source()


def function_sources(case_script):
    """Return the source of each top-level function of the script, by name."""
    source = case_script.source()
    definitions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    return {node.name: ast.get_source_segment(source, node) for node in definitions}


@pytest.mark.parametrize("case", [*CASES, TEMPLATE], ids=lambda case: case.id)
@pytest.mark.quick
def test_each_script_defines_setup_first_and_calls_the_template_cleanup_once(case):
    cleanup = function_sources(TEMPLATE.scripts[0])["cleanup"]
    for case_script in case.scripts:
        assert next(iter(function_sources(case_script))) == "setup"
        assert function_sources(case_script)["cleanup"] == cleanup
        rest = case_script.source().replace(cleanup, "")
        assert rest.count(" cleanup()\n") == 1
        assert "destroy_process_group" not in rest


@each_case
@pytest.mark.quick
def test_case_selects_a_gpu_or_gives_a_reason_for_using_the_cpu(case):
    assert bool(case.record.why_cpu) == (case.record.device == "cpu")
    for case_script in case.scripts:
        picks_a_gpu = all(word in function_sources(case_script)["setup"] for word in ('"nccl" if', "set_device"))
        assert picks_a_gpu == (case.record.device == "any")


@pytest.mark.quick
def test_cases_about_models_gradients_and_checkpoints_use_gpus():
    tagged_cases = [case for case in CASES if {"model", "gradients", "checkpoint"} & set(case.record.tags)]
    on_cpu = {case.id for case in tagged_cases if case.record.device == "cpu"}
    assert on_cpu == {
        "async_save_race",
        "debug_detail_crash",
        "fsdp_state_dict_on_rank0",
        "rank0_validation",
        "shared_model_args",
        "sync_batchnorm_cpu",
    }
    assert sum(case.record.device == "any" for case in CASES) >= 22


@each_case
@pytest.mark.quick
def test_page_does_not_report_runs_or_recommend_the_detail_debug_level(case):
    """The generated docs say where a case has been run. The DETAIL level can crash a job: see debug_detail_crash."""
    text = case.page() + (case.folder / "case.toml").read_text()
    assert not re.search(r"Seen on|(was|were) (not )?run\b(?! as)|not been run|DEBUG=DETAIL", text)


@each_case
@pytest.mark.quick
def test_case_that_torch_has_fixed_is_tagged_upstream(case):
    if all("<" in expected.torch for expected in case.record.expect):
        assert "upstream" in case.record.tags


@pytest.mark.quick
def test_fix_of_checkpoint_race_adds_only_a_barrier():
    def code_lines(case_script):
        return [line.partition("  #")[0].strip() for line in case_script.source().splitlines()]

    broken, fixed = map(code_lines, find_case("checkpoint_race").scripts)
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
    assert not any(run["warm_disagreement"] for run in result["scripts"]), result


def test_diagnose_ranks_the_right_case_first_for_a_failure_and_matches_nothing_for_a_success(catalog_run):
    misdiagnosed = []
    failure_count = 0
    for case in catalog_run["cases"]:
        for run in case["scripts"]:
            failed = run["outcome"] == "failed_as_declared" and run["returncode"] and case["id"] not in HANG_CASE_IDS
            logs = [log for log in run["logs"] if Path(log).stat().st_size]
            if failed or (run["outcome"] == "succeeded" and logs):
                best_match = [match.case.id for match in diagnose_sources(open_sources(logs), CASES).matches[:1]]
                failure_count += bool(failed)
                if best_match != ([case["id"]] if failed else []):
                    misdiagnosed.append((case["id"], run["name"], best_match))
    assert misdiagnosed == []
    assert failure_count >= 20


def test_fix_of_a_cuda_only_case_runs_on_any_machine(catalog_run):
    (result,) = (result for result in catalog_run["cases"] if result["id"] == "cuda_tensor_workers")
    assert script(result, "fixed")["outcome"] == "succeeded"


@pytest.mark.parametrize("case_id", ["spectral_norm", "ddp_attribute", "notebook_function"])
def test_reported_command_reproduces_the_failure(catalog_run, case_id, tmp_path):
    (result,) = (result for result in catalog_run["cases"] if result["id"] == case_id)
    broken = script(result, "broken")
    rerun = subprocess.run(["bash", "-c", broken["command"]], cwd=tmp_path, capture_output=True, text=True)
    assert broken["exception"]["message"][:20] in rerun.stdout + rerun.stderr


@pytest.mark.quick
def test_generated_docs_are_current():
    for path, text in generated_pages().items():
        assert path.read_text() == text, "run: make docs"


@pytest.mark.quick
def test_measured_matrix_covers_every_case_and_has_no_failing_cell():
    runs = measured_runs()
    assert not any(run.failed for run in runs)
    assert {result.id for run in runs for result in run.cases} == {case.id for case in CASES}


def anchors_in(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.quick
def test_links_between_pages_point_to_existing_files_and_headings():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("cases/**/README.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page}: {target}"
            assert not anchor or anchor in anchors_in(linked), f"{page}: {target}#{anchor}"
