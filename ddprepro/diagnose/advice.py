"""What to tell the user about a case or an entry, drawn from its page and its record."""

import re

from ddprepro.catalog.case import Case
from ddprepro.catalog.page import section
from ddprepro.catalog.selection import CatalogItem, reference


def cause(known: CatalogItem) -> str:
    return section(known.page(), "Cause")


def tell_apart(known: CatalogItem) -> str:
    if known.record.signature and known.record.signature.tell_apart:
        return " ".join(known.record.signature.tell_apart.split())
    if isinstance(known, Case) and known.hang_calls:
        return f"The ranks wait in {' and '.join(known.hang_calls)}."
    return " ".join(section(known.page(), "Tell them apart").split())


def command(known: CatalogItem) -> str:
    return f"ddprepro {'run' if isinstance(known, Case) else 'explain'} {reference(known)}"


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


def has_several_causes(known: CatalogItem) -> bool:
    """Then even a certain match leaves something to find out."""
    return bool(section(known.page(), "Tell them apart"))


def numbered_causes(known: CatalogItem) -> list[str]:
    return [" ".join(item.split()) for item in re.findall(r"(?m)^\d+\. .*(?:\n +.*)*", cause(known))]
