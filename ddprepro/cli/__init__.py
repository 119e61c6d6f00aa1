"""The entry point of the command line."""


def main() -> None:
    """Install the Ctrl-C handler before anything else is imported, so that an early Ctrl-C prints no traceback."""
    try:
        from ddprepro.process.signals import exit_on_interrupt

        exit_on_interrupt()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    from ddprepro.cli.commands import dispatch

    dispatch()
