"""The env command."""

from typing import Annotated

import typer

from ddprepro.cli import options as o
from ddprepro.errors import require_linux
from ddprepro.supervise.signals import raise_on_interrupt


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
    from ddprepro.environment.interpreter import NoTorch, inspect_interpreter, locate_python
    from ddprepro.environment.machine import check_ranks
    from ddprepro.report.console import open_console, say
    from ddprepro.report.overview import show_interpreter, show_stored_environments
    from ddprepro.torch_envs.store import environments_to_remove

    check_ranks(gpus)
    raise_on_interrupt()
    if remove:
        for environment in environments_to_remove(remove):
            environment.remove()
            print(f"Removed {environment.folder}")
        print("uv keeps its downloads, which share disk space with environments, until 'uv cache clean'.")
        return
    cases = all_cases(cases_dir)
    try:
        show_interpreter(inspect_interpreter(locate_python(python), cases), cases, gpus)
    except NoTorch as absent:
        if python:
            raise
        say(open_console(), str(absent))  # as after installing the harness alone
    show_stored_environments()
