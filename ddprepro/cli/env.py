"""The env command."""

import sys
from typing import Annotated

import typer

from ddprepro.cli import options as o
from ddprepro.cli.printer import Printer
from ddprepro.errors import require_linux
from ddprepro.process.signals import raise_on_interrupt


def env(
    python: o.Python = None,
    gpus: o.Gpus = 2,
    cases_dir: o.CasesDir = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="VERSION", help="Remove environments that --torch built; or 'all'.")
    ] = None,
) -> None:
    """Show the interpreter, its GPUs, which cases can run, and the environments built."""
    require_linux()
    from ddprepro.catalog.selection import all_cases
    from ddprepro.cli.screens.overview import show_interpreter, show_stored_environments
    from ddprepro.process.machine import check_ranks
    from ddprepro.reproduce.interpreters.inspection import NoTorch, inspect_interpreter, locate_python
    from ddprepro.reproduce.interpreters.store import environments_to_remove

    check_ranks(gpus)
    raise_on_interrupt()
    printer = Printer(sys.stdout)
    if remove:
        for environment in environments_to_remove(remove):
            environment.remove()
            printer.say(f"Removed {environment.folder}")
        printer.say("uv keeps its downloads, which share disk space with environments, until 'uv cache clean'.")
        return
    cases = all_cases(cases_dir)
    try:
        show_interpreter(printer, inspect_interpreter(locate_python(python), cases), cases, gpus)
    except NoTorch as absent:
        if python:
            raise
        printer.say(str(absent))  # as after installing the harness alone
    show_stored_environments(printer)
