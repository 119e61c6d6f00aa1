"""Registers the commands, runs the requested one, and turns errors into exit statuses.

Each command imports what it needs only when it runs, so that --help and list start quickly.
"""

import atexit
import contextlib
import gc
import importlib
import os
import sys
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from ddprepro import __version__
from ddprepro.cli.printer import Printer
from ddprepro.errors import Interrupted, NodeLost, UsageError, system_errors_as_usage_errors

_SECTIONS = {  # the headings of --help, with the module in this package and the function in it for each command
    "Reproduce a known failure": {
        "run": ("run", "run"),
        "run-all": ("run", "run_all"),
        "list": ("catalog", "list_cases"),
        "explain": ("catalog", "explain"),
        "env": ("env", "env"),
    },
    "Find out what is wrong with your job": {
        "diagnose": ("diagnose", "diagnose"),
        "check": ("check", "check"),
        "attach": ("check", "attach"),
        "compare": ("compare", "compare"),
    },
    "Make a case, and keep it in CI": {
        "reduce": ("reduce", "reduce"),
        "new": ("catalog", "new"),
        "merge": ("run", "merge"),
    },
    "Upgrade torch": {
        "matrix": ("run", "matrix"),
        "bisect": ("bisect", "bisect"),
    },
}
_COMMANDS = {name: place for section in _SECTIONS.values() for name, place in section.items()}


class _GroupWithSections(TyperGroup):
    """Lists the commands under headings, each with the whole first paragraph of its description."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, _COMMANDS))
        for heading, names in _SECTIONS.items():
            with formatter.section(heading):
                summaries = ((name, (self.commands[name].help or "").partition("\n\n")[0]) for name in names)
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries])


def _show_version(is_requested: bool) -> None:
    if is_requested:
        Printer(sys.stdout).print(f"ddprepro {__version__}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that come before the name of a command."""


def build_app(requested: str = "") -> typer.Typer:
    """Return the typer app. If `requested` names a command, register only that one, since each parser takes time."""
    app = typer.Typer(
        help="Reproduce PyTorch DDP failures and their fixes, and diagnose your own job.",
        cls=_GroupWithSections,
        no_args_is_help=True,
        rich_markup_mode=None,  # plain help is faster, and has no colours that CI could force on
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_global_options)
    for name in [requested] if requested in _COMMANDS else _COMMANDS:
        module, function = _COMMANDS[name]
        command = getattr(importlib.import_module(f"ddprepro.cli.{module}"), function)
        # In `check`, `compare` and `reduce`, every word after the start of the user's command belongs to that command.
        app.command(name, context_settings={"allow_interspersed_args": name not in ("check", "compare", "reduce")})(
            command
        )
    return app


def _exit_with(status: int, message: str) -> NoReturn:
    Printer.lossy_stderr().print(f"ddprepro: {message}".replace("\n", " "))
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, print a second error, and change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def dispatch() -> None:
    """Run the command that sys.argv names.

    Garbage collection is reduced, because a short command mostly imports modules, and collecting then finds little.
    """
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
    except Exception:  # Python would exit with status 1, which ddprepro uses for a finding
        import traceback

        for line in traceback.format_exc().splitlines():
            Printer.lossy_stderr().print(line)
        _exit_with(2, "internal error; please report it with the traceback above")
