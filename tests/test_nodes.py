"""Tests of multi-node runs. Each of two nodes is a network namespace, and a veth pair connects them."""

import json
import os
import shutil
import subprocess

import pytest
from builders import CLI, JOBS, JOIN, TORCHRUN, started, wait_until, write_case

from ddprepro import api

WRITE_MANY_EVENTS = """\
if rank:
    with open(os.path.join(os.environ["DDPREPRO_EVIDENCE"], "events"), "a") as events:
        events.write('{"event": "padding", "pid": 0}\\n' * 500_000)
"""


@pytest.fixture(scope="module")
def namespaces():
    names = [f"ddprepro-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("making network namespaces needs root and iproute2")
    try:
        steps = [f"netns add {names[1]}", f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for index, name in enumerate(names):
            steps += [f"-n {name} addr add 10.77.0.{index + 1}/24 dev cable", f"-n {name} link set cable up"]
            steps += [f"-n {name} link set lo up"]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.fixture
def node(namespaces):
    def start(rank, *arguments):
        flags = ["--gpus=1", "--nnodes=2", f"--node-rank={rank}", "--rdzv-endpoint=10.77.0.1:29400"]
        return started(["ip", "netns", "exec", namespaces[rank], *CLI, "run", *flags, *arguments])

    return start


def test_a_hang_is_explained_from_the_recordings_of_two_nodes(namespaces, tmp_path):
    def check(rank):
        torchrun = [*TORCHRUN[:3], "--nnodes=2", f"--node-rank={rank}", "--master-addr=10.77.0.1"]
        command = [*CLI, "check", "--stall=8", f"--record={rank}", "--", *torchrun, JOBS / "late_hang.py", 20]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
        return started(["ip", "netns", "exec", namespaces[rank], *command], cwd=tmp_path, env=variables)

    with check(0) as first, check(1) as second:
        for harness in first, second:
            assert any(" in all_reduce at " in line or " in barrier at " in line for line in harness.stderr)
        first.terminate()
        summaries = [first.communicate()[1], second.communicate()[1]]
    assert not any("no findings" in summary for summary in summaries)
    assert "missing: rank 1" in summaries[0]
    (finding,) = api.check_recordings([tmp_path / "0", tmp_path / "1"]).findings
    assert (finding.case, finding.location) == ("rank0_only_collective", f"{JOBS}/late_hang.py:18")


def test_an_error_a_hang_and_a_silent_failure_across_nodes(node):
    expected = {
        "unused_parameters": "reproduced",
        "uneven_inputs": "reproduced",
        "bypass_wrapper": "reproduced",
        "spectral_norm": "skipped",
    }
    with node(0, *expected, "--json", "-") as first, node(1, *expected) as second:
        (report, output), _ = first.communicate(), second.communicate()
    assert (first.returncode, second.returncode) == (0, 0), output
    report = json.loads(report)
    cases = {case["id"]: case for case in report["cases"]}
    assert {name: case["verdict"] for name, case in cases.items()} == expected
    assert (report["environment"]["world_size"], report["environment"]["nodes"]) == (2, 2)
    assert [wait["call"] for wait in cases["uneven_inputs"]["scripts"][0]["waits"]] == ["barrier", "backward"]
    assert "one node" in cases["spectral_norm"]["reason"]


def test_no_node_kills_a_hang_until_every_node_has_read_its_evidence(node, tmp_path):
    broken = JOIN + WRITE_MANY_EVENTS + "dist.recv(torch.ones(1), 0) if rank else dist.barrier()"
    expect = '[[expect]]\nkind = "hang"\ncalls = ["barrier", "recv"]\n[scripts.fixed.requires]\nmin_ranks = 9'
    case = write_case(tmp_path / "late", broken=broken, expect=expect, launcher="torchrun")
    with node(0, case, "--json", "-") as first, node(1, case) as second:
        (report, output), _ = first.communicate(), second.communicate()
    assert json.loads(report)["cases"][0]["scripts"][0]["outcome"] == "failed_as_declared", output


@pytest.mark.parametrize("killed", [0, 1])
def test_losing_a_node_stops_the_other_node(node, tmp_path, killed):
    broken = JOIN + f"dist.barrier()\nopen({str(tmp_path / 'running')!r}, 'w')\ntime.sleep(600)"
    case = write_case(tmp_path / "long", broken=broken, launcher="torchrun")
    with node(0, case) as first, node(1, case) as second:
        wait_until((tmp_path / "running").exists)
        (first, second)[killed].kill()
        survivor = (second, first)[killed]
        output, _ = survivor.communicate(timeout=120)
    assert survivor.returncode == 1
    assert f"lost node {killed}" in output


@pytest.mark.parametrize("present", [0, 1])
def test_a_node_that_never_joins_is_named(node, present):
    with node(present, "unused_parameters", "--rdzv-timeout=2") as alone:
        _, stderr = alone.communicate(timeout=120)
    assert alone.returncode == 1
    assert f"node {1 - present} did not join" in stderr


def test_nodes_that_differ_refuse_to_start(node):
    with node(0, "unused_parameters") as first, node(1, "uneven_inputs") as second:
        stderr = [process.communicate(timeout=120)[1] for process in (first, second)]
    assert (first.returncode, second.returncode) == (2, 2)
    assert all("differ in cases" in text for text in stderr)
