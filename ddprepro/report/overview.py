"""What `env` shows."""

import textwrap

from ddprepro.catalog.case import Case
from ddprepro.environment import machine
from ddprepro.environment.interpreter import Interpreter
from ddprepro.environment.placement import missing_requirement, place
from ddprepro.launch.plan import Plan
from ddprepro.report.console import open_console, say
from ddprepro.text import counted
from ddprepro.torch_envs.store import stored_environments


def show_interpreter(interpreter: Interpreter, cases: list[Case], ranks: int) -> None:
    console = open_console()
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
        say(console, (f"{name:13}", "bold"), fact)

    skipped: dict[str, str] = {}
    for case in cases:
        for script in case.scripts:
            where = Plan.of(case, script, interpreter, ranks).placement
            if script.is_essential and (missing := missing_requirement(case, script, interpreter, where)):
                skipped.setdefault(case.id, missing.reason)
    runnable = [case.id for case in cases if case.id not in skipped]
    say(console, (f"\n{len(runnable)} of {counted(len(cases), 'case')} can run here", "bold"))
    say(console, textwrap.fill(", ".join(runnable), console.width, initial_indent="  ", subsequent_indent="  "))
    for case_id, reason in skipped.items():
        say(console, ("  skipped ", "yellow"), f"{case_id}: {reason}")


def show_stored_environments() -> None:
    console = open_console()
    environments = stored_environments()
    hint = " (remove one with --remove VERSION)" if environments else ": none"
    say(console, ("\nEnvironments built by --torch", "bold"), hint)
    for environment in environments:
        state = "" if environment.is_ready else "  unfinished"
        say(console, f"  {environment.version:8} {environment.size() / 1e9:5.1f} GB  {environment.folder}{state}")
