"""Installs the probe in this process."""

import os
import sys

from . import compiling, events, failures, modes, quick_imports, training, work_waits, wrappers
from .patching import when_imported
from .protocol import CHECK_VARIABLE


def _keep_store_on_loopback(_: object) -> None:
    from . import loopback  # it imports socket and ctypes, which a process without torch need not pay for

    loopback.restrict(sys.modules["torch.distributed"].TCPStore)


def install() -> None:
    os.register_at_fork(after_in_child=events.announce_process)
    failures.install()
    training.install()
    wrappers.install()
    work_waits.install()
    when_imported("torch._dynamo.trace_rules", lambda rules: rules.add(__package__))  # torch.compile skips us
    when_imported("torch._dynamo", compiling.on_compiler_import)
    quick_imports.install(os.environ.get(quick_imports.VARIABLE, "").split())
    if os.environ.get(CHECK_VARIABLE):
        from . import checks

        when_imported("torch", modes.on_torch_import)
        checks.install()
    else:
        from . import learning

        learning.install()
        when_imported("torch.distributed.distributed_c10d", _keep_store_on_loopback)
        failures.watch_threads()
