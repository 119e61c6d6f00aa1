"""What `env` shows."""

import textwrap

from ddprepro.catalog.case import Case
from ddprepro.cli.printer import Printer
from ddprepro.process import machine
from ddprepro.reproduce.interpreters.inspection import Interpreter
from ddprepro.reproduce.interpreters.store import stored_environments
from ddprepro.reproduce.launch.placement import missing_requirement, place
from ddprepro.reproduce.launch.plan import Plan
from ddprepro.text import counted


def show_interpreter(printer: Printer, interpreter: Interpreter, cases: list[Case], ranks: int) -> None:
    placement = place(interpreter, ranks)
    gpus = [f"{gpu}: {name}" for gpu, name in interpreter.gpus.items()] + [placement.gpu_problem]
    facts = {
        "interpreter": f"{interpreter.executable} (Python {interpreter.python})",
        "torch": interpreter.torch,
        "backends": ", ".join(interpreter.backends),
        "GPUs": ", ".join(filter(None, gpus)),
        "machine": machine.hardware(),
        f"--gpus {ranks}": f"{counted(ranks, 'rank')} on {placement.device} with {placement.backend}",
    }
    for name, fact in facts.items():
        printer.say((f"{name:13}", "bold"), fact)

    skipped: dict[str, str] = {}
    for case in cases:
        for script in case.scripts:
            where = Plan.of(case, script, interpreter, ranks).placement
            if script.is_essential and (missing := missing_requirement(case, script, interpreter, where)):
                skipped.setdefault(case.id, missing.reason)
    runnable = [case.id for case in cases if case.id not in skipped]
    printer.say((f"\n{len(runnable)} of {counted(len(cases), 'case')} can run here", "bold"))
    printer.say(textwrap.fill(", ".join(runnable), printer.width or 120, initial_indent="  ", subsequent_indent="  "))
    for case_id, reason in skipped.items():
        printer.say(("  skipped ", "yellow"), f"{case_id}: {reason}")


def show_stored_environments(printer: Printer) -> None:
    environments = stored_environments()
    hint = " (remove one with --remove VERSION)" if environments else ": none"
    printer.say(("\nEnvironments built by --torch", "bold"), hint)
    for environment in environments:
        added = f"  with {', '.join(environment.extras)}" if environment.extras else ""
        state = added if environment.is_ready else "  unfinished"
        printer.say(f"  {environment.version:8} {environment.size() / 1e9:5.1f} GB  {environment.folder}{state}")
