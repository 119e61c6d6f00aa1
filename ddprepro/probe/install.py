"""Installs the probe in this process."""

import os
from typing import Any

from . import (
    ddp_registry,
    event_log,
    hide_from_compile,
    hide_from_modes,
    import_without_gc,
    patch_table,
    process_failures,
    stack_snapshots,
    training_events,
    work_waits,
)
from .callbacks import install_observers
from .error_topics import Topic
from .probe_state import probe_state
from .protocol import CHECK_OF_A_CASE, CHECK_VARIABLE, PLAN_VARIABLE, SOURCE_LOG_VARIABLE
from .wrapping import when_imported


def _after_fork() -> None:
    probe_state.reset()
    event_log.announce_process()


def _keep_store_on_loopback(_: Any) -> None:
    from . import store_on_loopback  # It imports socket and ctypes, which a process without torch does not need.

    store_on_loopback.restrict(patch_table.TCP_STORE.get())


def _connect_to_compiler(_: Any) -> None:
    hide_from_compile.connect(patch_table.TRACER_STATE.get(), patch_table.SKIP_CODE.get())
    if not patch_table.TRACER_INIT.wrapped:
        hide_from_compile.expect_tracing()


def _hide_from_torch_compile() -> None:
    skip_package = patch_table.SKIP_PACKAGE
    for symbol in (patch_table.TRACER_STATE, patch_table.SKIP_CODE, skip_package):
        symbol.require(hide_from_compile.__name__)
    when_imported(skip_package.module, lambda _: skip_package.get() and skip_package.get()(__package__))
    patch_table.TRACER_INIT.observe(before=hide_from_compile.expect_tracing)
    when_imported("torch._dynamo", _connect_to_compiler)


def _hide_from_dispatch_modes() -> None:
    symbols = (patch_table.DISABLE_TORCH_FUNCTION, patch_table.DISPATCH_MODE_COUNT, patch_table.DISABLE_DISPATCH_MODES)
    for symbol in symbols:
        symbol.require(hide_from_modes.__name__)
    when_imported("torch", lambda _: hide_from_modes.connect(*(symbol.get() for symbol in symbols)))


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    install_observers(
        (process_failures, Topic.EXCEPTIONS),
        (training_events, Topic.TRAINING_EVENTS),
        (ddp_registry, Topic.DDP_CONSTRUCTION),
        (stack_snapshots, Topic.STACKS),
        (work_waits, Topic.STACKS),
        (hide_from_compile, Topic.COMPILED_CODE),
        (hide_from_modes, Topic.DISPATCH_MODES),
    )
    _hide_from_torch_compile()
    import_without_gc.install(os.environ.get(import_without_gc.VARIABLE, "").split())
    if os.environ.get(CHECK_VARIABLE) in (None, "", CHECK_OF_A_CASE):
        from . import verify_training

        install_observers((verify_training, Topic.OTHER))
        when_imported(patch_table.TCP_STORE.module, _keep_store_on_loopback)
        process_failures.observe_threads()
    if os.environ.get(CHECK_VARIABLE):  # It comes last, because the step limit's callback may never return.
        from . import observers

        _hide_from_dispatch_modes()
        observers.install()
        if os.environ.get(PLAN_VARIABLE):
            from .replay import install as replay

            replay.install()
        if os.environ.get(SOURCE_LOG_VARIABLE):
            from .reduction import source_log

            source_log.install()
