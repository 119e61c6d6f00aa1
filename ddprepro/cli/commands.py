"""The commands. Each command imports what it needs when it runs, so that --help and list answer at once."""

import atexit
import contextlib
import gc
import sys
from typing import Annotated

import typer

from ddprepro import __version__
from ddprepro.cli import browse, check, diagnose, env, run
from ddprepro.cli.printer import Printer
from ddprepro.errors import Interrupted, NodeLost, UsageError

app = typer.Typer(
    help="Reproduce PyTorch DDP failures and their fixes, and find out which one you have.",
    no_args_is_help=True,
    # Plain help is quick, and has no colour to force on in CI.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        Printer(sys.stdout).say(f"ddprepro {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


app.command("run")(run.run)
app.command("run-all")(run.run_all)
app.command("diagnose")(diagnose.diagnose)
app.command("check", context_settings={"allow_interspersed_args": False})(check.check)
app.command("matrix")(run.matrix)
app.command("merge")(run.merge)
app.command("list")(browse.list_cases)
app.command("explain")(browse.explain)
app.command("new")(browse.new)
app.command("env")(env.env)


def dispatch() -> None:
    # Most of a short command is importing, and most collections during imports, or at exit, find nothing.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    # typer builds the parser of every command that it knows, on each start.
    if named := [command for command in app.registered_commands if [command.name] == sys.argv[1:2]]:
        app.registered_commands = named
    try:
        app(prog_name="ddprepro")
    except (UsageError, NodeLost) as error:
        Printer(sys.stderr).say(f"ddprepro: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except Interrupted:
        Printer(sys.stderr).say("ddprepro: interrupted")
        sys.exit(130)
