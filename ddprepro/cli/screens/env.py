"""The output of `ddprepro env`."""

import textwrap

from ddprepro.catalog.case import Case
from ddprepro.cli.printer import Printer
from ddprepro.process import machine
from ddprepro.reproduce.interpreters.environment_cache import stored_environments
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.launch.command_line import LaunchPlan
from ddprepro.reproduce.launch.placement import missing_requirement, place_ranks
from ddprepro.text import counted


def show_interpreter(printer: Printer, interpreter: Interpreter, cases: list[Case], ranks: int) -> None:
    """Print the interpreter's torch and GPUs, and which of the cases it can run with this number of ranks."""
    placement = place_ranks(interpreter, ranks)
    gpus = [f"{gpu}: {name}" for gpu, name in interpreter.gpus.items()] + [placement.gpu_problem]
    details = {
        "interpreter": f"{interpreter.executable} (Python {interpreter.python})",
        "torch": interpreter.torch,
        "backends": ", ".join(interpreter.backends),
        "GPUs": ", ".join(filter(None, gpus)),
        "machine": machine.describe_hardware(),
        f"--gpus {ranks}": f"{counted(ranks, 'rank')} on {placement.device} with {placement.backend}",
    }
    for name, value in details.items():
        printer.print((f"{name:13}", "bold"), value)

    skipped: dict[str, str] = {}
    for case in cases:
        for script in case.scripts:
            script_placement = LaunchPlan.for_script(case, script, interpreter, ranks).placement
            if script.is_essential and (missing := missing_requirement(case, script, interpreter, script_placement)):
                skipped.setdefault(case.id, missing.reason)
    runnable = [case.id for case in cases if case.id not in skipped]
    printer.print((f"\n{len(runnable)} of {counted(len(cases), 'case')} can run here", "bold"))
    printer.print(textwrap.fill(", ".join(runnable), printer.width or 120, initial_indent="  ", subsequent_indent="  "))
    for case_id, reason in skipped.items():
        printer.print(("  skipped ", "yellow"), f"{case_id}: {reason}")


def show_stored_environments(printer: Printer) -> None:
    environments = stored_environments()
    hint = " (remove one with --remove VERSION)" if environments else ": none"
    printer.print(("\nEnvironments built by --torch", "bold"), hint)
    for environment in environments:
        packages = f"  with {', '.join(environment.extras)}" if environment.extras else ""
        state = packages if environment.is_ready else "  unfinished"
        printer.print(f"  {environment.version:8} {environment.size() / 1e9:5.1f} GB  {environment.folder}{state}")
