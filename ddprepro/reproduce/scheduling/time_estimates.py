"""Estimates how long scripts take.

The estimates depend only on case.toml, so that every machine orders the cases and splits them into CI shards in the
same way.
"""

from ddprepro.catalog.case import Case, Script


def _script_cost(case: Case, script: Script, cold: bool) -> float:
    """Estimate the run time of a script, in units of the time that one process takes to import torch."""
    cells = script.cells or [""]
    if cold or case.record.cold or script.launcher == "torch.distributed.launch" or "{python}" in "".join(cells):
        return 1 + 2 * len(cells) if script.launcher == "notebook" else 3
    if script.launcher != "torchrun":
        return 0.5 if script.launcher == "notebook" else 0.15
    return 0.4 if script.is_broken and case.record.expect[0].kind == "hang" else 0.05


def case_cost(case: Case, cold: bool) -> float:
    return sum(_script_cost(case, script, cold) for script in case.scripts)
