"""Installs the probe in this process."""

import os
import sys

from . import (
    ddp_registry,
    dispatch_modes,
    event_log,
    import_without_gc,
    process_failures,
    torch_compile,
    training_events,
    work_waits,
)
from .patching import when_imported
from .protocol import CHECK_VARIABLE


def _keep_store_on_loopback(_: object) -> None:
    from . import store_on_loopback  # it imports socket and ctypes, which a process without torch need not pay for

    store_on_loopback.restrict(sys.modules["torch.distributed"].TCPStore)


def install() -> None:
    os.register_at_fork(after_in_child=event_log.announce_process)
    process_failures.install()
    training_events.install()
    ddp_registry.install()
    work_waits.install()
    when_imported("torch._dynamo.trace_rules", lambda rules: rules.add(__package__))  # torch.compile skips us
    when_imported("torch._dynamo", torch_compile.on_compiler_import)
    import_without_gc.install(os.environ.get(import_without_gc.VARIABLE, "").split())
    if os.environ.get(CHECK_VARIABLE):
        from . import observers

        when_imported("torch", dispatch_modes.on_torch_import)
        observers.install()
    else:
        from . import verify_training

        verify_training.install()
        when_imported("torch.distributed.distributed_c10d", _keep_store_on_loopback)
        process_failures.watch_threads()
