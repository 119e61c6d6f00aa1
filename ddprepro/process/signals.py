"""What Ctrl-C and SIGTERM do."""

import contextlib
import os
import signal
from collections.abc import Callable

from ddprepro.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hasattr(signal, "SIGHUP") else []))
# For a command that is to inherit them, as under nohup. Python has already ignored these two by itself.
IGNORED_AT_START = [
    number.value
    for number in signal.Signals
    if signal.getsignal(number) == signal.SIG_IGN and number.name not in ("SIGPIPE", "SIGXFSZ")
]


def ignore_interrupts() -> None:
    """For the clean-up and the reports, which a second Ctrl-C must not cut short."""
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)


def _on_interrupt(handler: Callable[[int, object], None]) -> None:
    for number in _SIGNALS:
        # Under nohup, SIGHUP is ignored on purpose.
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def exit_on_interrupt() -> None:
    """While there is nothing to clean up. An exception raised in an import may be swallowed, or become another."""

    def leave(*_: object) -> None:
        with contextlib.suppress(OSError):
            os.write(2, b"ddprepro: interrupted\n")
        os._exit(130)

    _on_interrupt(leave)


def raise_on_interrupt() -> None:
    def interrupt(number: int, _: object) -> None:
        ignore_interrupts()
        raise Interrupted(number)

    _on_interrupt(interrupt)


def stop_the_calling_shell() -> None:
    """After Ctrl-C, a shell leaves its loop or script only if its child died of SIGINT. It shows that as status 130."""
    if os.getsid(0) != os.getpid():  # or else no shell shares this terminal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
