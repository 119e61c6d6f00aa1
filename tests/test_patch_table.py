"""The probe's table of patches fits the installed torch, and a target that is missing is reported as not checked."""

import json
import re
import shutil
import sys
from collections import Counter

import pytest
from builders import FORKED, JOB_PYTHON, JOBS, ROOT, job
from rule_tools import PRELUDE

from ddprepro.probe import callbacks, patch_table
from ddprepro.probe.error_topics import Topic
from ddprepro.probe.probe_state import ProbeState

PROBE = ROOT / "ddprepro" / "probe"
TRAINS = PRELUDE + "for inputs in DataLoader(data[rank::2], 8):\n    step(inputs)\n"


def test_every_row_resolves_on_the_installed_torch(check):
    result = check(JOB_PYTHON, JOBS / "resolve_patches.py")
    targets = json.loads(result.stdout.splitlines()[-1])
    assert [name for name, found in targets.items() if not found] == []
    assert len(targets) > 60
    assert not [line for line in result.report["not_checked"] if " has no " in line]
    methods = Counter(target for operation in patch_table.COLLECTIVES for target in targets[operation])
    assert max(methods.values()) == 1
    assert not [name for name in methods if "__reduce" in name]
    assert "Optimizer.step" not in targets["SCHEDULER_STEP"] and "ReduceLROnPlateau.step" in targets["SCHEDULER_STEP"]


@pytest.mark.parametrize(
    ("old", "new", "unchecked_rules"),
    [
        ('"rebuild_cuda_tensor"', '"renamed_function"', {"parameters_shared"}),
        ('"_cuda_init", is_required=_has_cuda', '"renamed_function"', {"parameters_shared"}),
        ('Patch("torch.serialization"', 'Patch("torch.moved_module"', {"same_file_written"}),
        ('_MultiProcessingDataLoaderIter._get_data"', '_RenamedClass._get_data"', {"deadlock", "stalled"}),
    ],
    ids=["function", "native_function", "module", "name_in_stacks"],
)
def test_a_missing_target_makes_its_rules_not_checked(ddprepro, tmp_path, old, new, unchecked_rules):
    """A copy of ddprepro names a target that this torch lacks, as if a new torch had moved it."""
    shutil.copytree(ROOT / "ddprepro", tmp_path / "ddprepro")
    (tmp_path / "cases").symlink_to(ROOT / "cases")
    table = tmp_path / "ddprepro" / "probe" / "patch_table.py"
    table.write_text(table.read_text().replace(old, new))
    result = ddprepro("check", "--json=-", "--", *FORKED, job(tmp_path, TRAINS), cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (report["returncode"], report["findings"]) == (0, [])
    assert unchecked_rules <= set(report["unchecked_rules"])
    assert "parameters_differ" not in report["unchecked_rules"]
    missing_name = re.search(r"[Rr]enamed\w+|moved_module", new)[0]
    assert sum(missing_name in line for line in report["not_checked"]) == 1


def test_a_function_with_several_observers_is_wrapped_once(check, tmp_path):
    source = """\
import torch
function, wrappers = torch.optim.Optimizer.load_state_dict, 0
while "ddprepro" in function.__code__.co_filename:
    function, wrappers = function.__wrapped__, wrappers + 1
print(wrappers)
"""
    assert check(JOB_PYTHON, job(tmp_path, source)).stdout == "1\n"


@pytest.mark.quick
def test_every_row_is_used_and_no_observer_wraps_a_function_itself():
    sources = {path: path.read_text() for path in PROBE.rglob("*.py") if path.name != "patch_table.py"}
    used = set(re.findall(r"patch_table\.(\w+)", "".join(sources.values())))
    assert {name for name in vars(patch_table) if re.match("[A-Z][A-Z0-9_]+$", name)} <= used
    observers = [text for path, text in sources.items() if "observers" in path.parts]
    assert not [text for text in observers if re.search(r"\b(wrap|setattr|Patch)\(", text)]


@pytest.mark.quick
def test_every_observer_with_a_callback_is_installed_with_a_topic():
    table = (PROBE / "observers" / "__init__.py").read_text()
    modules = [path.stem for path in (PROBE / "observers").rglob("[!_]*.py") if "\ndef install(" in path.read_text()]
    assert [name for name in modules if f"({name}, Topic." not in table] == []


@pytest.mark.quick
def test_callbacks_run_in_the_order_of_their_observers_even_if_one_removes_itself(monkeypatch):
    monkeypatch.setattr(callbacks, "_observers", {})
    callbacks.install_observers((sys, Topic.OTHER), (json, Topic.OTHER))
    event, calls = callbacks.Callbacks(), []

    def first():
        calls.append("first")
        event.remove(first)

    def second():
        calls.append("second")

    first.__module__, second.__module__ = "sys", "json"
    event.add(second)
    event.add(first)
    event.notify()
    event.notify()
    assert calls == ["first", "second", "second"]


@pytest.mark.quick
def test_a_reset_gives_fresh_state_and_frees_none_of_the_parent_s():
    class Section:
        count = 0

        def __init__(self):
            self.items = []

    state, tensor = ProbeState(), object()
    section, container = state.section(Section), state.container(dict)
    section.count = 3
    section.items.append(tensor)
    container["key"] = tensor
    references = sys.getrefcount(tensor)
    state.reset()
    assert (section.count, section.items, container) == (0, [], {})
    assert sys.getrefcount(tensor) == references


def test_a_forked_rank_s_epoch_is_recorded_if_its_parent_created_the_iterator(check, tmp_path):
    source = f"""\
import runpy, sys, torch
torch.batches = iter(torch.utils.data.DataLoader(torch.randn(64, 4), 8))
sys.argv = {[str(FORKED[-1]), str(tmp_path / "rank.py")]}
runpy.run_path(sys.argv[0], run_name="__main__")
"""
    (tmp_path / "rank.py").write_text(PRELUDE + "for inputs in torch.batches:\n    step(inputs)\n")
    check(JOB_PYTHON, job(tmp_path, source), flags=["--record", "recording"])
    assert (tmp_path / "recording" / "events.jsonl").read_text().count('"training_pass"') == 2


def test_the_probe_does_not_keep_a_record_of_every_model_that_the_job_has_freed(check, tmp_path):
    source = """\
for _ in range(8):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step(data[rank::2])
del model, optimizer
import gc
gc.collect()
print(sum(type(value).__name__ == "TrainedModel" for value in gc.get_objects()), flush=True)
"""
    counts = re.findall(r"\d", check(*FORKED, job(tmp_path, PRELUDE + source)).stdout)
    assert counts == ["4", "4"]  # The inputs of the first four models are recorded, and those records stay.
