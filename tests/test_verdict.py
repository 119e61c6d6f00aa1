"""The verdict as a pure function, for settings that this machine does not have."""

import pytest

from ddprepro.catalog.selection import find_case
from ddprepro.evidence.model import Process, RaisedException, RankState
from ddprepro.evidence.rank_states import is_deadlock
from ddprepro.probe.protocol import Frame
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.launch.placement import missing_requirement
from ddprepro.reproduce.launch.plan import Plan, Rendezvous
from ddprepro.reproduce.script_evidence import Output, ScriptEvidence
from ddprepro.reproduce.verdicts.judge import judge_case, judge_script, not_run

pytestmark = pytest.mark.quick

IN_PLACE = RaisedException(
    "RuntimeError",
    "modified by an inplace operation: [torch.FloatTensor [4]] is at version 4",
    [Frame("/site-packages/torch/_tensor.py", 1, "backward", "")],
    time=2.0,
)
SUCCESS = ScriptEvidence(
    "exit",
    0,
    processes=[Process("rank", rank, 2, "gloo", built_ddp=True, steps=3, returncode=0) for rank in range(2)],
    output=Output(done_ranks=[0, 1]),
)


def failing(*raised):
    return ScriptEvidence("exit", 1, processes=[Process("rank", rank, raised=[one]) for rank, one in enumerate(raised)])


def plans(case_id, torch="2.11.0", gpus=0, ranks=2, exclusive=()):
    case = find_case(case_id)
    names = {str(index): "a GPU" for index in range(gpus)}
    interpreter = Interpreter(
        "python", "3.11.0", torch, ["gloo", "nccl"], names, "", ["torchvision"], False, [*exclusive]
    )
    return [Plan.of(case, script, interpreter, ranks) for script in case.scripts]


@pytest.mark.parametrize(
    ("torch", "evidence", "verdict", "reason"),
    [
        ("2.11.0+cu128", failing(IN_PLACE), "reproduced", "as declared"),
        ("2.11.0", SUCCESS, "not_reproduced", ""),
        (
            "2.12.0",
            SUCCESS,
            "unaffected",
            "fixed upstream in 2.12; see it fail: ddprepro run gan_double_forward --torch 2.11",
        ),
        ("2.12.0", failing(IN_PLACE), "regressed", ""),
        ("2.12.0a0+abc", failing(IN_PLACE), "reproduced", "behaves as torch 2.11"),
        ("2.12.0.dev20260101", SUCCESS, "unaffected", "behaves as torch 2.12"),
        ("2.13.0a0+abc", failing(IN_PLACE), "regressed", ""),
        ("2.11.0a0+abc", SUCCESS, "not_reproduced", ""),
    ],
)
def test_versions(torch, evidence, verdict, reason):
    judged = judge_script(plans("gan_double_forward", torch)[0], evidence)
    assert judged.verdict == verdict
    assert reason in judged.reason + judged.remark


@pytest.mark.parametrize(
    ("earlier", "verdict"),
    [(("RuntimeError", "Connection closed by peer"), "reproduced"), (("ImportError", "no module"), "wrong_failure")],
)
def test_only_an_after_effect_may_precede_the_declared_error(earlier, verdict):
    evidence = failing(RaisedException(*earlier, frames=[], time=1.0), IN_PLACE)
    assert judge_script(plans("gan_double_forward")[0], evidence).verdict == verdict


@pytest.mark.parametrize(
    ("case_id", "gpus", "visible", "backend"),
    [
        ("spectral_norm", 4, "0,1", "nccl"),
        ("spectral_norm", 1, "0", "gloo"),
        ("spectral_norm", 0, "", "gloo"),
        ("unused_parameters", 2, "0,1", "nccl"),
        ("uneven_inputs", 4, "", "gloo"),
    ],
)
def test_placement(case_id, gpus, visible, backend, tmp_path):
    plan = plans(case_id, gpus=gpus)[0]
    assert plan.variables(Rendezvous(1), tmp_path)["CUDA_VISIBLE_DEVICES"] == visible
    assert plan.placement.backend == backend
    assert plan.can_start_warm == (not visible)


@pytest.mark.parametrize(
    ("torch", "gpus", "ranks", "device"),
    [("1.8.1", 2, 2, "cpu"), ("1.8.1", 1, 2, "cuda"), ("1.8.1", 2, 1, "cuda"), ("1.9.0", 2, 2, "cuda")],
)
def test_an_old_torch_is_never_shown_several_gpus(torch, gpus, ranks, device):
    plan = plans("spectral_norm", torch, gpus, ranks)[0]
    assert plan.placement.device == device
    strict_failure = judge_case(plan, [judge_script(plan, SUCCESS)], strict=True).strict_failure
    assert bool(strict_failure) == (device == "cpu" or gpus < ranks)


@pytest.mark.parametrize(
    ("case_id", "gpus", "fails"),
    [
        ("spectral_norm", 2, False),
        ("spectral_norm", 1, True),
        ("cuda_tensor_workers", 0, True),
        ("uneven_inputs", 0, False),
        ("nccl_not_built", 2, False),
    ],
)
def test_strict(case_id, gpus, fails):
    judged = []
    for plan in plans(case_id, gpus=gpus):
        missing = missing_requirement(plan.case, plan.script, plan.interpreter, plan.placement)
        judged.append(not_run(plan, missing) if missing else judge_script(plan, SUCCESS))
    assert (judge_case(plan, judged, strict=True).strict_failure is not None) == fails
    assert judge_case(plan, judged, strict=False).strict_failure is None


DUPLICATE = RaisedException("DistBackendError", "Duplicate GPU detected : rank 0 and rank 1", [], 1.0)
WRONG_GPU = RaisedException("RuntimeError", "Expected tensor on cuda:1 but found tensor on cuda:0", [], 1.0)


@pytest.mark.parametrize(
    ("torch", "gpus", "ranks", "declared"),
    [
        ("2.14.1", 2, 2, DUPLICATE),
        ("2.16.0", 1, 2, DUPLICATE),
        ("2.16.0", 2, 3, DUPLICATE),
        ("2.15.0", 2, 2, WRONG_GPU),
    ],
)
def test_an_expectation_may_differ_by_backend(torch, gpus, ranks, declared):
    broken = plans("duplicate_gpu", torch, gpus, ranks)[0]
    for raised in (DUPLICATE, WRONG_GPU):
        assert judge_script(broken, failing(raised)).verdict == (
            "reproduced" if raised is declared else "wrong_failure"
        )


@pytest.mark.parametrize(
    ("case_id", "gpus", "backend", "skipped"),
    [
        ("spectral_norm", 2, "nccl", False),
        ("spectral_norm", 1, "gloo", False),
        ("cuda_tensor_workers", 2, "nccl", True),
        ("duplicate_gpu", 2, "nccl", True),
        ("invalid_device_ordinal", 2, "gloo", True),
    ],
)
def test_no_two_processes_meet_on_an_exclusive_gpu(case_id, gpus, backend, skipped):
    plan = plans(case_id, gpus=gpus, exclusive="01")[0]
    assert (plan.placement.backend, bool(plan.placement.gpus)) == (backend, backend == "nccl")
    missing = missing_requirement(plan.case, plan.script, plan.interpreter, plan.placement)
    assert bool(missing) == skipped
    assert not missing or "exclusive-process" in missing.reason


def test_a_fix_may_start_fewer_ranks():
    broken, _, fix = plans("invalid_device_ordinal", gpus=2)
    assert (broken.placement.gpus, broken.placement.world_size) == (["0"], 2)
    assert (fix.placement.gpus, fix.placement.world_size, fix.placement.backend) == (["0"], 1, "nccl")


def test_a_failing_fix_fails_a_skipped_case():
    broken, fixed = plans("cuda_tensor_workers")
    missing = missing_requirement(broken.case, broken.script, broken.interpreter, broken.placement)
    judged = [not_run(broken, missing), judge_script(fixed, failing(IN_PLACE))]
    assert judge_case(fixed, judged, strict=False).verdict == "fix_failed"


def test_a_deadlock_needs_every_rank_motionless_in_a_call():
    def wait(rank, call="barrier", still_for=5.0):
        return RankState(rank, call, Frame("a.py", 1, "main", ""), still_for, alone_for=5.0, world_size=2)

    assert is_deadlock([wait(0), wait(1, "backward")], 2)
    assert not is_deadlock([wait(0)], 2)
    assert not is_deadlock([wait(0), wait(0)], 2)
    assert not is_deadlock([wait(0), wait(1, call=None)], 2)
    assert not is_deadlock([wait(0), wait(1, "backward", still_for=0.0)], 2)


def test_a_hang_after_an_error_is_not_the_declared_hang_and_shows_the_error():
    waits = [
        RankState(rank, call, Frame("a.py", 1, "main", ""), 5.0) for rank, call in enumerate(["barrier", "backward"])
    ]
    broken = plans("uneven_inputs")[0]
    assert judge_script(broken, ScriptEvidence("deadlock", None, waits=waits)).verdict == "reproduced"
    judged = judge_script(broken, ScriptEvidence("deadlock", None, waits=waits, processes=failing(IN_PLACE).processes))
    assert judged.verdict == "wrong_failure"
    assert "after RuntimeError in rank 0" in judged.result.seen
