"""A program that runs cells in a real Jupyter kernel: `python notebook.py PYTHON CELLS_AS_JSON NAME=VALUE`.

NAME=VALUE is an environment variable for the kernel. This file imports nothing from ddprepro, so that it also runs from
a checkout that is not installed.
"""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.provisioning.local_provisioner import LocalProvisioner
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

_MAX_STARTUP_SECONDS = 86400  # effectively no limit, because ddprepro enforces the script's time limit
_FORKED_KERNEL_VARIABLE = "DDPREPRO_FORKED_KERNEL"


class _EchoingClient(NotebookClient):
    """A notebook client that prints the output of cells immediately and keeps none of it in memory."""

    errors = 0

    def output(self, outs: Any, msg: dict[str, Any], display_id: str | None, cell_index: int) -> None:
        content = msg["content"]
        if msg["msg_type"] == "stream":
            print(content["text"], end="", file=sys.stdout if content["name"] == "stdout" else sys.stderr)
        elif msg["msg_type"] == "error":
            self.errors += 1
            print(*content["traceback"], sep="\n", file=sys.stderr)


class _ChildProcess:
    """The part of the Popen interface that a kernel provisioner uses, for a child process that already exists."""

    stdin = stdout = stderr = None
    returncode: int | None = None

    def __init__(self, pid: int) -> None:
        self.pid = pid

    def poll(self) -> int | None:
        if self.returncode is None and (status := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(status[1])
        return self.returncode

    wait = poll  # called only after the process has exited

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


class _ForkedKernelProvisioner(LocalProvisioner):
    """Starts the kernel in a warm start, where its process already exists and waits for its command on a pipe."""

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> Any:
        self.pid, pipe = map(int, kwargs["env"].pop(_FORKED_KERNEL_VARIABLE).split())
        with open(pipe, "w") as file:
            json.dump([cmd, kwargs["env"] | {"JPY_PARENT_PID": str(os.getpid())}], file)
        vars(self).update(process=_ChildProcess(self.pid), pgid=self.pid)
        return self.connection_info


class _TerminatingManager(AsyncKernelManager):
    """A kernel manager that sends SIGTERM to the kernel as soon as the cells have run.

    After a shutdown request, ipykernel waits for its children to exit. multiprocessing's resource tracker and the spawn
    fork server outlast that wait, so Jupyter would send the same signal 2.5 seconds later. SIGKILL would also kill the
    resource tracker, before it has removed the script's semaphores.
    """

    async def shutdown_kernel(self, now: bool = False, restart: bool = False) -> None:  # type: ignore[override]
        await self.signal_kernel(signal.SIGTERM)
        await super().shutdown_kernel(now, restart)


def _private_kernel(python: str, home: Path) -> AsyncKernelManager:
    """Return a manager for a kernel on the given interpreter, ignoring the kernels that the user has registered.

    The kernel does not capture the output of its child processes. They write directly to the logs, so it would appear
    twice.
    """
    arguments = ["-f", "{connection_file}", "--IPKernelApp.capture_fd_output=False", "--HistoryManager.enabled=False"]
    spec = {"argv": [python, "-m", "ipykernel_launcher", *arguments], "display_name": "ddprepro", "language": "python"}
    (home / "ddprepro").mkdir()
    (home / "ddprepro" / "kernel.json").write_text(json.dumps(spec))
    manager = _TerminatingManager(
        kernel_name="ddprepro",
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(home)]),
        transport="ipc",
        ip=str(home / "socket"),
        connection_file=str(home / "connection.json"),
    )
    if _FORKED_KERNEL_VARIABLE in os.environ:
        manager.provisioner = _ForkedKernelProvisioner(kernel_spec=manager.kernel_spec, parent=manager)
    return manager


def main(python: str, cells: list[str], variable: str) -> int:
    home = Path(tempfile.mkdtemp())
    name, _, value = variable.partition("=")
    os.environ.update({"IPYTHONDIR": str(home), name: value})
    v4: Any = nbformat.v4
    notebook = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in cells])
    client = _EchoingClient(notebook, km=_private_kernel(python, home), startup_timeout=_MAX_STARTUP_SECONDS)
    try:
        client.execute(cleanup_kc=True)
    except CellExecutionError:
        return 1
    except DeadKernelError:
        print("the kernel died", file=sys.stderr)
        return 1
    return int(client.errors > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]))
