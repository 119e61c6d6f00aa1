"""On one host, no socket of a case can be reached from the network."""

import os
import subprocess
import sys

import pytest
from builders import FINISH, JOIN, TRAIN, can_run, cases_of, write_case

from ddprepro.process.environment_variables import with_probe

LISTS_LISTENERS = """\
import psutil
port = int(os.environ["MASTER_PORT"])
found = {one.laddr.ip for one in psutil.net_connections() if one.status == "LISTEN" and one.laddr.port == port}
assert found == {"127.0.0.1"}, found
"""


@pytest.mark.parametrize("top", ["", "cold = true"], ids=["warm", "cold"])
def test_the_store_of_a_run_listens_on_loopback_only(ddprepro, tmp_path, top):
    alone = 'import os\nos.environ.update(RANK="0", WORLD_SIZE="1")\n'
    broken = alone + JOIN + LISTS_LISTENERS + '{}["no such setting"]'
    expect = '[[expect]]\nkind = "error"\ntype = "KeyError"\nmessage = "no such setting"\nrole = "rank"'
    folder = write_case(tmp_path / "case", broken, JOIN + LISTS_LISTENERS + TRAIN + FINISH, expect, top=top)
    result = ddprepro("run", folder, "--json", "-")
    assert [case["verdict"] for case in cases_of(result).values()] == ["reproduced"], result.stdout


# The test has a network of its own, with two interfaces that a second namespace keeps apart.
NETWORK = """\
ip link set lo up && ip link add near type veth peer name far && ip addr add 10.9.9.1/24 dev near && ip link set near up
"""
REACHES = """\
import ctypes, os, socket, subprocess, torch.distributed as dist
def reaches(address):
    with socket.socket() as client:
        client.settimeout(2)
        return client.connect_ex((address, store.port)) == 0
store = dist.TCPStore("10.9.9.1", 0, 1, True, wait_for_workers=False)
print(reaches("127.0.0.1"))
holder = subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; read _"], stdin=-1, stdout=-1)
holder.stdout.readline()
subprocess.run(["ip", "link", "set", "far", "netns", str(holder.pid)], check=True)
assert ctypes.CDLL(None).setns(os.open(f"/proc/{holder.pid}/ns/net", os.O_RDONLY), 0) == 0
subprocess.run("ip addr add 10.9.9.2/24 dev far && ip link set far up", shell=True, check=True)
print(reaches("10.9.9.1"))
"""


@pytest.mark.skipif(not can_run(f"unshare -n sh -c '{NETWORK}'"), reason="needs the right to make a network")
@pytest.mark.parametrize(("is_one_host", "reached"), [("1", "False"), ("", "True")])
def test_a_store_that_takes_no_socket_is_filtered(tmp_path, is_one_host, reached):
    variables = with_probe(dict(os.environ)) | {"DDPREPRO_EVIDENCE": str(tmp_path), "DDPREPRO_LOOPBACK": is_one_host}
    command = ["unshare", "-n", "sh", "-c", NETWORK + 'exec "$@"', "sh", sys.executable, "-c", REACHES]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.stdout.split() == ["True", reached], result.stderr
