"""A fix must really train, in whichever sound way."""

import contextlib
import importlib.metadata
import sys
import threading

import pytest
from builders import FINISH, JOIN, write_case

from ddprepro.catalog.case import load_case
from ddprepro.catalog.versions import in_range
from ddprepro.reproduce.execution import Limits, Peers, execute
from ddprepro.reproduce.interpreters.inspection import inspect_interpreter
from ddprepro.reproduce.launch.plan import Plan
from ddprepro.reproduce.launch.warm import WarmServer
from ddprepro.reproduce.verdicts.judge import judge_script

PLAIN = "torch.manual_seed(0)\nmodel = torch.nn.Linear(4, 2)\ntorch.manual_seed(1 + rank)\n"
WRAPPED = PLAIN + "model = torch.nn.parallel.DistributedDataParallel(model)\n"
SGD = "torch.optim.SGD(model.parameters(), lr=0.1)"
BACKWARD = "loss = model(torch.randn(3, 4)).pow(2).mean(); loss.backward()"
ROUND = BACKWARD.replace("model(", "model.module(")
ROUND_ON_SAME_DATA = ROUND.replace("randn", "ones")
AVERAGE = "for p in model.parameters(): dist.all_reduce(p.grad); p.grad /= 2"
LOGS_TWO = "dist.all_reduce(torch.tensor([loss.item(), 3.0]))"
HEAD = "head = torch.nn.Linear(2, 1)\n"
HEAD_SGD = SGD.replace("model", "head") + "\n"
DIES = "import threading\nthread = threading.Thread(target={}.pop, args=[7])\nthread.start()\nthread.join()\n"


def training(*step, model=WRAPPED, optimizer=SGD, then=""):
    body = ["optimizer.zero_grad()", *step, *([] if "step(" in "".join(step) else ["optimizer.step()"])]
    loop = "for step in range(4):\n" + "".join(f"    {line}\n" for line in body)
    return f"{JOIN}{model}optimizer = {optimizer}\n{loop}{then}del model, optimizer\n{FINISH}"


IMPOSTORS = {
    "no_backward": (training("model(torch.randn(3, 4))"), "never had a gradient"),
    "made_up_gradients": (training("for p in model.parameters(): p.grad = p.detach() * 0 + 1"), "from a backward"),
    "cleared_gradients": (training(BACKWARD, "optimizer.zero_grad(set_to_none=True)"), "never had a gradient"),
    "no_learning_rate": (training(BACKWARD, optimizer=SGD.replace("0.1", "0.0")), "never changed a weight"),
    "nan": (training(BACKWARD.replace("mean()", "mean() * float('nan')")), "NaN"),
    "round_the_wrapper": (training(ROUND), "without a forward through DDP"),
    "round_it_on_the_same_data": (training(ROUND_ON_SAME_DATA), "without a forward through DDP"),
    "round_it_and_logging": (training(ROUND_ON_SAME_DATA, "dist.all_reduce(loss.detach())"), "without a forward"),
    "round_it_after_one_step": (training(f"if step: {ROUND_ON_SAME_DATA}", f"else: {BACKWARD}"), "without a forward"),
    "round_it_and_gathering": (training(ROUND, "dist.all_reduce(torch.ones(99))"), "different weights"),
    "round_it_and_logging_two": (training(ROUND_ON_SAME_DATA, LOGS_TWO), "without a forward"),
    "round_it_and_clamping": (
        training(ROUND, "dist.all_reduce(torch.ones(99))", "optimizer.step()", "model.module.bias.data.mul_(0.5)"),
        "different weights",
    ),
    "zeroed_gradients_and_decay": (
        training(BACKWARD, "optimizer.zero_grad(set_to_none=False)", optimizer=SGD.replace("SGD", "AdamW")),
        "never had a gradient",
    ),
    "second_optimizer_without_backward": (
        training(BACKWARD, "optimizer.step()", "idle.step()", model=WRAPPED + HEAD + "idle = " + HEAD_SGD),
        "never had a gradient",
    ),
    "head_outside_the_wrapper": (
        training(
            BACKWARD.replace("model(", "head(model(").replace("4))", "4)))"),
            model=WRAPPED + HEAD,
            optimizer=SGD.replace("model.parameters()", "[*model.parameters(), *head.parameters()]"),
        ),
        "different weights",
    ),
    "never_syncs": (training(f"with model.no_sync(): {BACKWARD}"), "without a forward through DDP"),
    "alone": (training(BACKWARD, model=PLAIN), "never built a DistributedDataParallel or used FSDP"),
    "own_learning_rate": (training(BACKWARD, optimizer=SGD.replace("0.1", "0.1 + rank")), "different weights"),
    "thread_dies": (training(BACKWARD, then=DIES), "a thread died of KeyError in rank"),
    "thread_dies_quietly": (
        training(BACKWARD, then="import threading\nthreading.excepthook = id\n" + DIES),
        "a thread died of KeyError in rank",
    ),
}
FLATTENED = (
    "flat = torch.cat([p.grad.flatten() for p in model.parameters()]); dist.all_reduce(flat, async_op=True).wait()",
    "for p, part in zip(model.parameters(), flat.split([8, 2])): p.grad = part.view_as(p) / 2",
)
FUNCTIONAL = "for p in model.parameters(): p.grad = funcol.all_reduce(p.grad, 'sum', dist.group.WORLD) / 2"
SOUND = {
    "by_hand": training(BACKWARD, AVERAGE, model=PLAIN),
    "by_hand_beside_a_wrapper": training(ROUND, AVERAGE),
    "by_hand_flattened": training(BACKWARD, *FLATTENED, model=PLAIN),
    "by_hand_functional": training(
        BACKWARD, FUNCTIONAL, model=PLAIN + "import torch.distributed._functional_collectives as funcol\n"
    ),
    "each_rank_steps_a_part": training(
        "model.zero_grad()",
        BACKWARD,
        AVERAGE,
        "optimizer.step()",
        "for owner, p in enumerate(model.parameters()): dist.broadcast(p.data, owner)",
        model=PLAIN.replace("Linear(4, 2)", "Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))"),
        optimizer=SGD.replace("model", "model[rank]"),
    ),
    "a_step_before_wrapping": training(
        BACKWARD, model=f"{PLAIN}{BACKWARD}\n{SGD}.step()\nmodel = torch.nn.parallel.DistributedDataParallel(model)\n"
    ),
    "accumulating": training(f"with model.no_sync(): {BACKWARD}", BACKWARD),
    "closure": training(
        "def closure():",
        "    optimizer.zero_grad(); loss = model(torch.ones(4)).pow(2).sum(); loss.backward(); return loss",
        "optimizer.step(closure)",
        optimizer="torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)",
    ),
    "zero": training(
        BACKWARD,
        model=WRAPPED + "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n",
        optimizer="Zero(model.parameters(), torch.optim.Adam, lr=0.1)",
    ),
    "local_sgd": training(
        f"with model.no_sync(): {BACKWARD}",
        "optimizer.step()",
        "for p in model.parameters() if step == 1 else (): dist.all_reduce(p.data); p.data /= 2",
    ),
    "a_group_each": training(
        BACKWARD,
        model=PLAIN + "own = [dist.new_group([r]) for r in range(2)][rank]\n"
        "model = torch.nn.parallel.DistributedDataParallel(model, process_group=own)\n",
    ),
    "master_weights": training(
        "model.zero_grad()",
        BACKWARD,
        "for p, m in zip(model.parameters(), masters): m.grad = p.grad.double()",
        "optimizer.step()",
        "for p, m in zip(model.parameters(), masters): p.data.copy_(m)",
        model=WRAPPED + "masters = [p.detach().double() for p in model.parameters()]\n",
        optimizer="torch.optim.SGD(masters, lr=0.1)",
    ),
    "compiled": training(BACKWARD, model=WRAPPED + "model = torch.compile(model, backend='eager')\n"),
    "thread_exits": training(BACKWARD, then=DIES.replace("{}.pop", "sys.exit")),
}
if in_range(importlib.metadata.version("torch"), ">=2.8"):
    # With one output, the second rank's shards are empty.
    for name, outputs in (("fsdp2", "2"), ("fsdp2_with_an_empty_shard", "1")):
        SOUND[name] = training(
            BACKWARD,
            model=PLAIN.replace("4, 2", f"4, {outputs}") + "from torch.distributed import device_mesh, fsdp\n"
            "fsdp.fully_shard(model, mesh=device_mesh.init_device_mesh('cpu', (2,)))\n",
        )
    SOUND["replicate"] = training(
        BACKWARD, model=PLAIN + "from torch.distributed._composable import replicate\nreplicate(model)\n"
    )
    SOUND["fsdp1"] = training(
        BACKWARD,
        model=PLAIN + "from torch.distributed import fsdp\n"
        "model = fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'), use_orig_params=True)\n",
    )


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """One warm run of a fix. `run` would repeat each failure cold, at many times the cost; test_impostors has that."""
    folder, interpreter = tmp_path_factory.mktemp("training"), inspect_interpreter(sys.executable, [])

    def judged(name, fixed, top=""):
        case = load_case(write_case(folder / name, fixed=fixed, top=top))
        plan = Plan.of(case, case.scripts[1], interpreter, ranks=2)
        limits = Limits(timeout=180, deadlock_after=10, stop=threading.Event())
        return judge_script(plan, execute(plan, folder / "logs" / name, limits, Peers(), server))

    with contextlib.closing(WarmServer(sys.executable, [])) as server:
        yield judged


@pytest.mark.parametrize("name", IMPOSTORS)
def test_a_fix_that_only_looks_like_training_fails(judge, name):
    source, seen = IMPOSTORS[name]
    fixed = judge(name, source)
    assert (fixed.verdict, fixed.result.returncode) == ("fix_failed", 0), fixed
    assert seen in fixed.result.seen


@pytest.mark.parametrize("name", SOUND)
def test_sound_training_passes(judge, name):
    fixed = judge(name, SOUND[name]).result
    assert fixed.outcome == "succeeded", fixed


def test_a_record_can_spare_its_fix_the_training(judge):
    assert judge("need_not_train", JOIN + FINISH, top="trains = false").result.outcome == "succeeded"
