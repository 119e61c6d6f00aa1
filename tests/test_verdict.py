"""Tests of verdicts with constructed evidence, which covers hardware and torch versions that the test machine lacks."""

import pytest

from ddprepro.catalog.selection import find_case
from ddprepro.evidence.model import Process, RaisedException, RankState
from ddprepro.evidence.rank_states import is_deadlock
from ddprepro.probe.protocol import Frame
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.launch.command_line import LaunchPlan, Rendezvous
from ddprepro.reproduce.launch.placement import missing_requirement
from ddprepro.reproduce.script_evidence import ScriptEvidence, ScriptOutput
from ddprepro.reproduce.verdicts.judge import judge_case, judge_script, skipped_result

pytestmark = pytest.mark.quick

IN_PLACE_ERROR = RaisedException(
    "RuntimeError",
    "modified by an inplace operation: [torch.FloatTensor [4]] is at version 4",
    [Frame("/site-packages/torch/_tensor.py", 1, "backward", "")],
    time=2.0,
)
SUCCESS = ScriptEvidence(
    "exit",
    0,
    processes=[Process("rank", rank, 2, "gloo", built_ddp=True, steps=3, returncode=0) for rank in range(2)],
    output=ScriptOutput(done_ranks=[0, 1]),
)


def evidence_of_errors(*raised):
    return ScriptEvidence(
        "exit", 1, processes=[Process("rank", rank, raised=[exception]) for rank, exception in enumerate(raised)]
    )


def plans_for(case_id, torch="2.11.0", gpus=0, ranks=2, exclusive=()):
    case = find_case(case_id)
    names = {str(index): "a GPU" for index in range(gpus)}
    interpreter = Interpreter(
        "python", "3.11.0", torch, ["gloo", "nccl"], names, "", ["torchvision"], False, [*exclusive]
    )
    return [LaunchPlan.for_script(case, script, interpreter, ranks) for script in case.scripts]


@pytest.mark.parametrize(
    ("torch", "evidence", "verdict", "reason"),
    [
        ("2.11.0+cu128", evidence_of_errors(IN_PLACE_ERROR), "reproduced", ""),
        ("2.11.0", SUCCESS, "not_reproduced", ""),
        ("2.12.0", SUCCESS, "unaffected", "ddprepro run gan_double_forward --torch 2.11"),
        ("2.12.0", evidence_of_errors(IN_PLACE_ERROR), "regressed", ""),
        ("2.12.0a0+abc", evidence_of_errors(IN_PLACE_ERROR), "reproduced", "torch 2.11"),
        ("2.12.0.dev20260101", SUCCESS, "unaffected", "torch 2.12"),
        ("2.13.0a0+abc", evidence_of_errors(IN_PLACE_ERROR), "regressed", ""),
        ("2.11.0a0+abc", SUCCESS, "not_reproduced", ""),
    ],
)
def test_the_verdict_depends_on_the_torch_version(torch, evidence, verdict, reason):
    judged = judge_script(plans_for("gan_double_forward", torch)[0], evidence)
    assert judged.verdict == verdict
    assert reason in judged.reason + judged.reason_suffix
    assert judged.fixed_upstream_in == ("2.12" if verdict == "unaffected" else None)


@pytest.mark.parametrize(
    ("earlier", "verdict"),
    [(("RuntimeError", "Connection closed by peer"), "reproduced"), (("ImportError", "no module"), "wrong_failure")],
)
def test_only_a_secondary_error_may_precede_the_declared_error(earlier, verdict):
    evidence = evidence_of_errors(RaisedException(*earlier, frames=[], time=1.0), IN_PLACE_ERROR)
    assert judge_script(plans_for("gan_double_forward")[0], evidence).verdict == verdict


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
def test_gpus_and_backend_of_a_case(case_id, gpus, visible, backend, tmp_path):
    plan = plans_for(case_id, gpus=gpus)[0]
    assert plan.variables(Rendezvous(1), tmp_path)["CUDA_VISIBLE_DEVICES"] == visible
    assert plan.placement.backend == backend
    assert plan.can_start_warm == (not visible)


@pytest.mark.parametrize(
    ("torch", "gpus", "ranks", "device"),
    [("1.8.1", 2, 2, "cpu"), ("1.8.1", 1, 2, "cuda"), ("1.8.1", 2, 1, "cuda"), ("1.9.0", 2, 2, "cuda")],
)
def test_torch_before_1_9_never_gets_several_gpus(torch, gpus, ranks, device):
    plan = plans_for("spectral_norm", torch, gpus, ranks)[0]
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
def test_strict_fails_only_for_missing_gpus(case_id, gpus, fails):
    judged = []
    for plan in plans_for(case_id, gpus=gpus):
        missing = missing_requirement(plan.case, plan.script, plan.interpreter, plan.placement)
        judged.append(skipped_result(plan, missing) if missing else judge_script(plan, SUCCESS))
    assert (judge_case(plan, judged, strict=True).strict_failure is not None) == fails
    assert judge_case(plan, judged, strict=False).strict_failure is None


DUPLICATE_GPU_ERROR = RaisedException("DistBackendError", "Duplicate GPU detected : rank 0 and rank 1", [], 1.0)
WRONG_GPU_ERROR = RaisedException("RuntimeError", "Expected tensor on cuda:1 but found tensor on cuda:0", [], 1.0)


@pytest.mark.parametrize(
    ("torch", "gpus", "ranks", "declared"),
    [
        ("2.14.1", 2, 2, DUPLICATE_GPU_ERROR),
        ("2.16.0", 1, 2, DUPLICATE_GPU_ERROR),
        ("2.16.0", 2, 3, DUPLICATE_GPU_ERROR),
        ("2.15.0", 2, 2, WRONG_GPU_ERROR),
    ],
)
def test_an_expectation_may_differ_by_backend(torch, gpus, ranks, declared):
    broken = plans_for("duplicate_gpu", torch, gpus, ranks)[0]
    for raised in (DUPLICATE_GPU_ERROR, WRONG_GPU_ERROR):
        assert judge_script(broken, evidence_of_errors(raised)).verdict == (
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
def test_an_exclusive_gpu_is_never_shared(case_id, gpus, backend, skipped):
    plan = plans_for(case_id, gpus=gpus, exclusive="01")[0]
    assert (plan.placement.backend, bool(plan.placement.gpus)) == (backend, backend == "nccl")
    missing = missing_requirement(plan.case, plan.script, plan.interpreter, plan.placement)
    assert bool(missing) == skipped
    assert not missing or "exclusive-process" in missing.reason


def test_on_one_gpu_the_duplicate_gpu_error_is_shown_although_its_fix_cannot_run():
    broken, fixed = plans_for("duplicate_gpu", gpus=1)
    assert missing_requirement(broken.case, broken.script, broken.interpreter, broken.placement) is None
    missing = missing_requirement(fixed.case, fixed.script, fixed.interpreter, fixed.placement)
    scripts = [judge_script(broken, evidence_of_errors(DUPLICATE_GPU_ERROR)), skipped_result(fixed, missing)]
    result = judge_case(broken, scripts, strict=False)
    assert (result.verdict, result.scripts[0].outcome) == ("skipped", "failed_as_declared")
    assert "failed as expected" in result.reason and "a GPU for each rank" in result.reason


def test_a_fix_may_start_fewer_ranks():
    broken, _, fix = plans_for("invalid_device_ordinal", gpus=2)
    assert (broken.placement.gpus, broken.placement.world_size) == (["0"], 2)
    assert (fix.placement.gpus, fix.placement.world_size, fix.placement.backend) == (["0"], 1, "nccl")


def test_a_failing_fix_fails_a_skipped_case():
    broken, fixed = plans_for("cuda_tensor_workers")
    missing = missing_requirement(broken.case, broken.script, broken.interpreter, broken.placement)
    judged = [skipped_result(broken, missing), judge_script(fixed, evidence_of_errors(IN_PLACE_ERROR))]
    assert judge_case(fixed, judged, strict=False).verdict == "fix_failed"


def test_a_deadlock_needs_every_rank_blocked_in_a_distributed_call():
    def state(rank, call="barrier", still_for=5.0):
        return RankState(rank, call, Frame("a.py", 1, "main", ""), still_for, alone_for=5.0, world_size=2)

    assert is_deadlock([state(0), state(1, "backward")], 2)
    assert not is_deadlock([state(0)], 2)
    assert not is_deadlock([state(0), state(0)], 2)
    assert not is_deadlock([state(0), state(1, call=None)], 2)
    assert not is_deadlock([state(0), state(1, "backward", still_for=0.0)], 2)


def test_a_hang_after_an_error_is_not_the_declared_hang_and_shows_the_error():
    waits = [
        RankState(rank, call, Frame("a.py", 1, "main", ""), 5.0) for rank, call in enumerate(["barrier", "backward"])
    ]
    broken = plans_for("uneven_inputs")[0]
    assert judge_script(broken, ScriptEvidence("deadlock", None, waits=waits)).verdict == "reproduced"
    judged = judge_script(
        broken, ScriptEvidence("deadlock", None, waits=waits, processes=evidence_of_errors(IN_PLACE_ERROR).processes)
    )
    assert judged.verdict == "wrong_failure"
    assert (judged.result.exception.type, judged.result.exception.rank) == ("RuntimeError", 0)
    assert "RuntimeError" in judged.result.seen
