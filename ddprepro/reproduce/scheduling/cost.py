"""Rough run times, from the record alone, so that every machine orders and splits cases alike."""

from ddprepro.catalog.case import Case, Script


def script_cost(case: Case, script: Script, cold: bool) -> float:
    """In units of one process importing torch."""
    if script.launcher == "notebook":
        return 1 + 2 * len(script.cells or [""])
    if cold or case.record.cold or script.launcher == "torch.distributed.launch":
        return 3
    if script.launcher == "python":
        return 1 if script.is_broken else 2
    return 0.4 if script.is_broken and case.record.expect[0].kind == "hang" else 0.05


def case_cost(case: Case, cold: bool) -> float:
    return sum(script_cost(case, script, cold) for script in case.scripts)
