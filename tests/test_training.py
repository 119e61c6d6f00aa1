"""Tests that a fix must do real data-parallel training, and that every valid way to train is accepted."""

import contextlib
import importlib.metadata
import sys
import threading

import pytest
from builders import FINISH, JOIN, JOIN_ON_STAND_IN, write_case
from rule_tools import needs_stand_in

from ddprepro.catalog.case import load_case
from ddprepro.catalog.versions import in_range
from ddprepro.reproduce.execution import PeerNodes, ScriptLimits, execute_script
from ddprepro.reproduce.interpreters.inspection import inspect_interpreter
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.launch.warm_server import WarmServer
from ddprepro.reproduce.verdicts.judge import judge_script

PLAIN_MODEL = "torch.manual_seed(0)\nmodel = torch.nn.Linear(4, 2)\ntorch.manual_seed(1 + rank)\n"
DDP_MODEL = PLAIN_MODEL + "model = torch.nn.parallel.DistributedDataParallel(model)\n"
SGD = "torch.optim.SGD(model.parameters(), lr=0.1)"
BACKWARD = "loss = model(torch.randn(3, 4)).pow(2).mean(); loss.backward()"
BYPASS_DDP = BACKWARD.replace("model(", "model.module(")
BYPASS_DDP_SAME_DATA = BYPASS_DDP.replace("randn", "ones")
AVERAGE_GRADIENTS = "for p in model.parameters(): dist.all_reduce(p.grad); p.grad /= 2"
ALL_REDUCE_METRICS = "dist.all_reduce(torch.tensor([loss.item(), 3.0]))"
HEAD = "head = torch.nn.Linear(2, 1)\n"
HEAD_SGD = SGD.replace("model", "head") + "\n"
CRASH_THREAD = "import threading\nthread = threading.Thread(target={}.pop, args=[7])\nthread.start()\nthread.join()\n"


def training_script(*step, model=DDP_MODEL, optimizer=SGD, after_loop=""):
    body = ["optimizer.zero_grad()", *step, *([] if "step(" in "".join(step) else ["optimizer.step()"])]
    loop = "for step in range(4):\n" + "".join(f"    {line}\n" for line in body)
    return f"{JOIN}{model}optimizer = {optimizer}\n{loop}{after_loop}del model, optimizer\n{FINISH}"


INVALID_TRAINING = {
    "no_backward": (training_script("model(torch.randn(3, 4))"), "no gradient"),
    "made_up_gradients": (training_script("for p in model.parameters(): p.grad = p.detach() * 0 + 1"), "no gradient"),
    "cleared_gradients": (training_script(BACKWARD, "optimizer.zero_grad(set_to_none=True)"), "no gradient"),
    "no_learning_rate": (training_script(BACKWARD, optimizer=SGD.replace("0.1", "0.0")), "never changed"),
    "nan": (training_script(BACKWARD.replace("mean()", "mean() * float('nan')")), "NaN"),
    "bypasses_ddp": (training_script(BYPASS_DDP), "bypassed"),
    "bypasses_ddp_on_the_same_data": (training_script(BYPASS_DDP_SAME_DATA), "bypassed"),
    "bypasses_ddp_and_reduces_the_loss": (
        training_script(BYPASS_DDP_SAME_DATA, "dist.all_reduce(loss.detach())"),
        "bypassed",
    ),
    "bypasses_ddp_after_one_step": (
        training_script(f"if step: {BYPASS_DDP_SAME_DATA}", f"else: {BACKWARD}"),
        "bypassed",
    ),
    "bypasses_ddp_and_reduces_a_large_tensor": (
        training_script(BYPASS_DDP, "dist.all_reduce(torch.ones(99))"),
        "different weights",
    ),
    "bypasses_ddp_and_reduces_two_metrics": (training_script(BYPASS_DDP_SAME_DATA, ALL_REDUCE_METRICS), "bypassed"),
    "bypasses_ddp_and_edits_weights": (
        training_script(
            BYPASS_DDP, "dist.all_reduce(torch.ones(99))", "optimizer.step()", "model.module.bias.data.mul_(0.5)"
        ),
        "different weights",
    ),
    "zeroed_gradients_and_decay": (
        training_script(BACKWARD, "optimizer.zero_grad(set_to_none=False)", optimizer=SGD.replace("SGD", "AdamW")),
        "no gradient",
    ),
    "second_optimizer_without_backward": (
        training_script(BACKWARD, "optimizer.step()", "idle.step()", model=DDP_MODEL + HEAD + "idle = " + HEAD_SGD),
        "no gradient",
    ),
    "head_outside_the_wrapper": (
        training_script(
            BACKWARD.replace("model(", "head(model(").replace("4))", "4)))"),
            model=DDP_MODEL + HEAD,
            optimizer=SGD.replace("model.parameters()", "[*model.parameters(), *head.parameters()]"),
        ),
        "different weights",
    ),
    "never_syncs": (training_script(f"with model.no_sync(): {BACKWARD}"), "bypassed"),
    "no_ddp": (training_script(BACKWARD, model=PLAIN_MODEL), "FSDP"),
    "learning_rate_differs_by_rank": (
        training_script(BACKWARD, optimizer=SGD.replace("0.1", "0.1 + rank")),
        "different weights",
    ),
    "thread_crashes": (training_script(BACKWARD, after_loop=CRASH_THREAD), "thread crashed with KeyError in rank"),
    "thread_crashes_with_custom_excepthook": (
        training_script(BACKWARD, after_loop="import threading\nthreading.excepthook = id\n" + CRASH_THREAD),
        "thread crashed with KeyError in rank",
    ),
}
FLATTENED = (
    "flat = torch.cat([p.grad.flatten() for p in model.parameters()]); dist.all_reduce(flat, async_op=True).wait()",
    "for p, part in zip(model.parameters(), flat.split([8, 2])): p.grad = part.view_as(p) / 2",
)
FUNCTIONAL = "for p in model.parameters(): p.grad = funcol.all_reduce(p.grad, 'sum', dist.group.WORLD) / 2"
VALID_TRAINING = {
    "manual_all_reduce": training_script(BACKWARD, AVERAGE_GRADIENTS, model=PLAIN_MODEL),
    "manual_all_reduce_with_ddp": training_script(BYPASS_DDP, AVERAGE_GRADIENTS),
    "manual_all_reduce_flattened": training_script(BACKWARD, *FLATTENED, model=PLAIN_MODEL),
    "manual_all_reduce_functional": training_script(
        BACKWARD, FUNCTIONAL, model=PLAIN_MODEL + "import torch.distributed._functional_collectives as funcol\n"
    ),
    "each_rank_steps_a_part": training_script(
        "model.zero_grad()",
        BACKWARD,
        AVERAGE_GRADIENTS,
        "optimizer.step()",
        "for owner, p in enumerate(model.parameters()): dist.broadcast(p.data, owner)",
        model=PLAIN_MODEL.replace("Linear(4, 2)", "Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))"),
        optimizer=SGD.replace("model", "model[rank]"),
    ),
    "a_step_before_wrapping": training_script(
        BACKWARD,
        model=f"{PLAIN_MODEL}{BACKWARD}\n{SGD}.step()\nmodel = torch.nn.parallel.DistributedDataParallel(model)\n",
    ),
    "accumulating": training_script(f"with model.no_sync(): {BACKWARD}", BACKWARD),
    "closure": training_script(
        "def closure():",
        "    optimizer.zero_grad(); loss = model(torch.ones(4)).pow(2).sum(); loss.backward(); return loss",
        "optimizer.step(closure)",
        optimizer="torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)",
    ),
    "zero": training_script(
        BACKWARD,
        model=DDP_MODEL + "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n",
        optimizer="Zero(model.parameters(), torch.optim.Adam, lr=0.1)",
    ),
    "local_sgd": training_script(
        f"with model.no_sync(): {BACKWARD}",
        "optimizer.step()",
        "for p in model.parameters() if step == 1 else (): dist.all_reduce(p.data); p.data /= 2",
    ),
    "one_process_group_per_rank": training_script(
        BACKWARD,
        model=PLAIN_MODEL + "group = [dist.new_group([r]) for r in range(2)][rank]\n"
        "model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)\n",
    ),
    "master_weights": training_script(
        "model.zero_grad()",
        BACKWARD,
        "for p, m in zip(model.parameters(), masters): m.grad = p.grad.double()",
        "optimizer.step()",
        "for p, m in zip(model.parameters(), masters): p.data.copy_(m)",
        model=DDP_MODEL + "masters = [p.detach().double() for p in model.parameters()]\n",
        optimizer="torch.optim.SGD(masters, lr=0.1)",
    ),
    "compiled": training_script(BACKWARD, model=DDP_MODEL + "model = torch.compile(model, backend='eager')\n"),
    "thread_exits": training_script(BACKWARD, after_loop=CRASH_THREAD.replace("{}.pop", "sys.exit")),
}
if in_range(importlib.metadata.version("torch"), ">=2.8"):
    # With one output, the second rank's FSDP shards are empty.
    for name, outputs in (("fsdp2", "2"), ("fsdp2_with_an_empty_shard", "1")):
        VALID_TRAINING[name] = training_script(
            BACKWARD,
            model=PLAIN_MODEL.replace("4, 2", f"4, {outputs}") + "from torch.distributed import device_mesh, fsdp\n"
            "fsdp.fully_shard(model, mesh=device_mesh.init_device_mesh('cpu', (2,)))\n",
        )
    VALID_TRAINING["replicate"] = training_script(
        BACKWARD, model=PLAIN_MODEL + "from torch.distributed._composable import replicate\nreplicate(model)\n"
    )
    VALID_TRAINING["fsdp1"] = training_script(
        BACKWARD,
        model=PLAIN_MODEL + "from torch.distributed import fsdp\n"
        "model = fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'), use_orig_params=True)\n",
    )


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """Yield a function that runs a fix once with a warm start and judges it.

    `run` would repeat each failure with a cold start, which is much slower. test_impostors.py covers that.
    """
    folder, interpreter = tmp_path_factory.mktemp("training"), inspect_interpreter(sys.executable, [])

    def run_and_judge(name, fixed, top=""):
        case = load_case(write_case(folder / name, fixed=fixed, top=top))
        plan = LaunchPlan.for_script(case, case.scripts[1], interpreter, ranks=2)
        limits = ScriptLimits(timeout=180, deadlock_after=10, stop=threading.Event())
        return judge_script(plan, execute_script(plan, folder / "logs" / name, limits, PeerNodes(), server))

    with contextlib.closing(WarmServer(sys.executable, [])) as server:
        yield run_and_judge


@pytest.mark.parametrize("name", INVALID_TRAINING)
def test_a_fix_that_only_looks_like_training_fails(judge, name):
    source, key_term = INVALID_TRAINING[name]
    fixed = judge(name, source)
    assert (fixed.verdict, fixed.result.returncode) == ("fix_failed", 0), fixed
    assert key_term in fixed.result.seen


@pytest.mark.parametrize("name", VALID_TRAINING)
def test_valid_training_passes(judge, name):
    fixed = judge(name, VALID_TRAINING[name]).result
    assert fixed.outcome == "succeeded", fixed


@needs_stand_in
@pytest.mark.parametrize("name", [*INVALID_TRAINING, "local_sgd", "master_weights"])
def test_the_verdict_is_the_same_on_the_stand_in_device(judge, name):
    source, key_term = INVALID_TRAINING.get(name) or (VALID_TRAINING[name], "")
    fixed = judge(f"{name}_on_a_device", source.replace(JOIN, JOIN_ON_STAND_IN))
    assert (fixed.verdict, fixed.result.returncode) == ("fix_failed" if key_term else None, 0), fixed
    assert key_term in fixed.result.seen


def test_a_case_with_trains_false_need_not_train(judge):
    assert judge("need_not_train", JOIN + FINISH, top="trains = false").result.outcome == "succeeded"
