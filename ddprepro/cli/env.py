"""The env command, which describes the Python interpreter and manages the environments that --torch builds."""

import sys
from typing import Annotated

import typer

from ddprepro.cli import options
from ddprepro.cli.printer import Printer
from ddprepro.errors import require_linux
from ddprepro.process.signals import raise_on_interrupt


def env(
    python: options.Python = None,
    gpus: options.Gpus = 2,
    cases_dir: options.CasesDir = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="VERSION", help="Remove the environment that --torch built, or 'all'.")
    ] = None,
) -> None:
    """Show the torch version, the GPUs, and which cases can run here.

    Also list the environments that --torch has built.
    """
    require_linux()
    from ddprepro.catalog.selection import all_cases
    from ddprepro.cli.screens.env import show_interpreter, show_stored_environments
    from ddprepro.process.machine import require_supported_world_size
    from ddprepro.reproduce.interpreters.environment_cache import environments_to_remove
    from ddprepro.reproduce.interpreters.inspection import TorchUnavailable, inspect_interpreter, locate_python

    require_supported_world_size(gpus)
    raise_on_interrupt()
    printer = Printer(sys.stdout)
    if remove:
        for environment in environments_to_remove(remove):
            environment.remove()
            printer.print(f"Removed {environment.folder}")
        printer.print("uv still has the downloaded packages in its cache. To free that space, run: uv cache clean")
        return
    cases = all_cases(cases_dir)
    try:
        show_interpreter(printer, inspect_interpreter(locate_python(python), cases), cases, gpus)
    except TorchUnavailable as error:
        if python:
            raise
        printer.print(str(error))  # this is normal if ddprepro was installed without torch
    show_stored_environments(printer)
