"""The commands. Each command imports what it needs when it runs, so that --help and list answer at once."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
from typing import Annotated, NoReturn

import typer

from ddprepro import __version__
from ddprepro.cli.printer import Printer
from ddprepro.errors import Interrupted, NodeLost, UsageError, system_errors_as_usage_errors

# Each one's module in this package, and its function there.
_COMMANDS = {
    "run": ("run", "run"),
    "run-all": ("run", "run_all"),
    "diagnose": ("diagnose", "diagnose"),
    "check": ("check", "check"),
    "attach": ("check", "attach"),
    "matrix": ("run", "matrix"),
    "bisect": ("bisect", "bisect"),
    "merge": ("run", "merge"),
    "list": ("browse", "list_cases"),
    "explain": ("browse", "explain"),
    "new": ("browse", "new"),
    "env": ("env", "env"),
}


def _show_version(asked: bool) -> None:
    if asked:
        Printer(sys.stdout).say(f"ddprepro {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def build_app(wanted: str = "") -> typer.Typer:
    """With only the wanted command, if it is one: typer builds the parser of every command that it knows."""
    app = typer.Typer(
        help="Reproduce PyTorch DDP failures and their fixes, and find out which one you have.",
        no_args_is_help=True,
        # Plain help is quick, and has no colour to force on in CI.
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module, function = _COMMANDS[name]
        command = getattr(importlib.import_module(f"ddprepro.cli.{module}"), function)
        # What follows the first word of a checked command is that command's own.
        app.command(name, context_settings={"allow_interspersed_args": name != "check"})(command)
    return app


def _exit_with(status: int, message: str) -> NoReturn:
    Printer.lossy_stderr().say(f"ddprepro: {message}".replace("\n", " "))
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, print a second error, and change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def dispatch() -> None:
    # Most of a short command is importing, and most collections during imports, or at exit, find nothing.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        with system_errors_as_usage_errors():
            build_app("".join(sys.argv[1:2]))(prog_name="ddprepro")
    except (UsageError, NodeLost) as error:
        _exit_with(2 if isinstance(error, UsageError) else 1, str(error))
    except Interrupted:
        _exit_with(130, "interrupted")
    except Exception:  # Python's own status would be 1, which means a finding
        import traceback

        for line in traceback.format_exc().splitlines():
            Printer.lossy_stderr().say(line)
        _exit_with(2, "internal error; please report it with the traceback above")
