"""--resumed finds the step that a job resumes from, and each part that its checkpoint loses."""

import pytest
from builders import FORKED, JOBS, job, location_of, shell_command
from rule_tools import needs_fsdp2

SCRIPT = JOBS / "resumable.py"
DISTRIBUTED_CHECKPOINT = """\
import sys, torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
dist.init_process_group("gloo")
torch.manual_seed(0)
data, model = torch.randn(200, 8), torch.nn.Linear(8, 4)
dist.fsdp.fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.Adam(model.parameters())
state = {"step": 0, "position": 100 * dist.get_rank()}
if "resume" in sys.argv:
    state["model"], state["optimizer"] = get_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id="saved")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
while state["step"] < 8:
    optimizer.zero_grad()
    model(data[state["position"] :][:4]).square().mean().backward()
    optimizer.step()
    state.update(step=state["step"] + 1, position=state["position"] + 4)
    if state["step"] == 3:
        state["model"], state["optimizer"] = get_state_dict(model, optimizer)
        dcp.save(state, checkpoint_id="saved")
"""


@pytest.fixture
def resume(compare, tmp_path):
    def run(*words, both=()):
        second = shell_command(*FORKED, SCRIPT, "resume", *both, *words)
        result = compare(*FORKED, SCRIPT, *both, flags=["--resumed", second])
        assert list(tmp_path.iterdir()) == []
        return result

    return run


def test_a_complete_checkpoint_is_the_same_although_later_ones_overwrite_it(resume):
    result = resume()
    assert (result.report["result"], result.report["steps"], result.report["not_compared"]) == ("same", 5, [])
    assert list(result.advice) == ["random_state_not_restored"]


def test_the_first_run_goes_on_to_the_checkpoint_that_the_second_command_names(resume):
    result = resume("step_9.pt", "lose_scheduler", both=["numbered"])
    assert (result.difference["step"], result.difference["what"], result.rules) == (
        11,
        "settings",
        ["scheduler_not_restored"],
    )


@pytest.mark.parametrize(
    ("fault", "what", "rule"),
    [
        ("lose_optimizer_on_rank_1", "optimizer_state", "optimizer_state_not_restored"),
        ("lose_average", "weights", "weights_not_restored"),
        ("stale", "weights", "weights_not_restored"),
    ],
)
def test_lost_state_is_found_at_the_first_step(resume, fault, what, rule):
    result = resume(both=[fault])
    assert (result.difference["step"], result.difference["what"], result.rules) == (4, what, [rule])
    assert result.difference["location"] == location_of(SCRIPT, "the load")
    assert result.difference["names"][0] == ("average.0.weight" if fault == "lose_average" else "0.weight")


def test_repeated_batches_are_found_despite_random_augmentation(resume):
    result = resume("lose_position")
    assert (result.difference["step"], result.difference["what"], result.rules) == (
        4,
        "inputs",
        ["data_position_not_restored"],
    )


@needs_fsdp2
def test_a_distributed_checkpoint_that_keeps_only_one_rank_s_position(compare, tmp_path):
    """To load the optimizer's state, torch takes a step of its own, which is not the job's first step."""
    command = [*FORKED, job(tmp_path, DISTRIBUTED_CHECKPOINT)]
    result = compare(*command, flags=["--resumed", shell_command(*command, "resume")])
    assert (result.difference["step"], result.rules) == (4, ["data_position_not_restored", "checkpoint_drops_state"]), (
        result.stderr
    )
