"""The command line's entry point. It imports nothing until Ctrl-C is taken care of."""


def main() -> None:
    try:
        from ddprepro.process.signals import exit_on_interrupt

        exit_on_interrupt()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    from ddprepro.cli.commands import dispatch

    dispatch()
