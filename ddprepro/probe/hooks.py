"""Installs the probe in this process."""

import os

from . import events, failures, quick_imports, training, wrappers
from .patching import when_imported
from .protocol import CHECK_VARIABLE


def install() -> None:
    os.register_at_fork(after_in_child=events.announce_process)
    failures.install()
    training.install()
    wrappers.install()
    when_imported("torch._dynamo.trace_rules", lambda rules: rules.add(__package__))  # torch.compile skips us
    quick_imports.install(os.environ.get(quick_imports.VARIABLE, "").split())
    if os.environ.get(CHECK_VARIABLE):
        from . import checks

        checks.install()
    else:
        from . import learning

        learning.install()
        failures.watch_threads()
