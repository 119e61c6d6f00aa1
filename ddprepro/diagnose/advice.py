"""What to tell the user about a case, drawn from its page and its record."""

import re

from ddprepro.catalog.case import Case
from ddprepro.catalog.selection import reference
from ddprepro.diagnose.conclusion import hang_calls


def section(case: Case, heading: str) -> str:
    found = re.search(rf"^## {heading}\s*\n(.*?)(?=^## |\Z)", case.page(), re.MULTILINE | re.DOTALL)
    return re.sub(r"\[([^\]]+)\]\(\.\./[^)]+\)", r"\1", found[1].strip()) if found else ""


def fix(case: Case) -> str:
    return section(case, "Fix") or case.recommended_fix.does


def tell_apart(case: Case) -> str:
    if case.record.signature and case.record.signature.tell_apart:
        return " ".join(case.record.signature.tell_apart.split())
    calls = hang_calls(case)
    return f"The ranks wait in {' and '.join(calls)}." if calls else ""


def run_command(case: Case) -> str:
    return f"ddprepro run {reference(case)}"


def conditions(case: Case) -> str:
    """What the run needs in order to show the failure that a log can show."""
    requires = case.scripts[0].requires
    loud = [expected for expected in case.record.expect if expected.kind != "wrong_result"]
    needs = []
    if loud and all(expected.torch for expected in loud):
        needs.append(f"torch {' or '.join(expected.torch for expected in loud)}, which --torch VERSION installs")
    if loud and all(expected.python for expected in loud):
        needs.append(f"Python {' or '.join(expected.python for expected in loud)}")
    if requires.gpus:
        needs.append("a GPU" if requires.gpus == 1 else f"{requires.gpus} GPUs")
    if requires.cpu_build:
        needs.append("a CPU build of torch")
    return f"needs {' and '.join(needs)}" if needs else ""
