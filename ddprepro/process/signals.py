"""How ddprepro itself handles Ctrl-C, SIGTERM and SIGHUP."""

import contextlib
import os
import signal
from collections.abc import Callable

from ddprepro.errors import Interrupted

_INTERRUPT_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# The user's command must inherit the ignored signals, as under nohup. Python itself ignores SIGPIPE and SIGXFSZ.
IGNORED_AT_START = [
    signum.value
    for signum in signal.Signals
    if signal.getsignal(signum) == signal.SIG_IGN and signum.name not in ("SIGPIPE", "SIGXFSZ")
]


def ignore_interrupts() -> None:
    """Ignore further interrupts, so that a second Ctrl-C cannot stop the clean-up or the writing of reports."""
    for signum in _INTERRUPT_SIGNALS:
        signal.signal(signum, lambda *_: None)


def _set_interrupt_handler(handler: Callable[[int, object], None]) -> None:
    for signum in _INTERRUPT_SIGNALS:
        # Under nohup, SIGHUP is ignored on purpose.
        if signum.name != "SIGHUP" or signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, handler)


def exit_on_interrupt() -> None:
    """Make an interrupt exit the process at once. Use this only while there is nothing to clean up.

    It raises no exception, because an import that is in progress could swallow it or turn it into another one.
    """

    def exit_now(*_: object) -> None:
        with contextlib.suppress(OSError):
            os.write(2, b"ddprepro: interrupted\n")
        os._exit(130)

    _set_interrupt_handler(exit_now)


def raise_on_interrupt() -> None:
    """Make the first interrupt raise Interrupted, and ignore later ones."""

    def raise_interrupted(signum: int, _: object) -> None:
        ignore_interrupts()
        raise Interrupted(signum)

    _set_interrupt_handler(raise_interrupted)


def stop_the_calling_shell() -> None:
    """Kill this process with SIGINT, so that a shell's loop or script around it stops too.

    After Ctrl-C, a shell stops only if its child was killed by SIGINT. The shell shows that as exit status 130.
    """
    if os.getsid(0) != os.getpid():  # If this process leads the session, no shell shares its terminal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
